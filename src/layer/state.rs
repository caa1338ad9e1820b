//! Everything that this crate attaches to a layer. It is one reparameterization of the layer's
//! weight, because Burn allows a parameter only one.

use std::{
    collections::HashMap,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use burn::{
    module::{
        Devices, LoraAdapter, Module, ModuleMapper, ModuleVisitor, Param, ParamId,
        Reparameterization, Reparameterizer,
    },
    tensor::{Device, Tensor},
};
use cubequant::{Granularity, Layout};

use super::{fake_quant_weight::FakeQuantWeight, packed_weight::PackedWeight};
use crate::{
    ActivationQuant, Error, LayerKind, Recipe, Result,
    burn_shims::{
        load_probe, lora_scale,
        mapper_probe::{MapperProbe, TrainingStep},
        placeholder::Base,
        state_access,
        tied::Tied,
    },
    quantizer::{Quantizer, with_autodiff},
    recipe::WeightRole,
};

/// A weight may be read this often, as to print it, before its layer's first `qforward`.
const FREE_READS: u32 = 3;
const HAS_QFORWARD: u32 = u32::MAX;

#[derive(Debug, Clone)]
pub(crate) struct LayerState {
    pub role: WeightRole,
    /// The recipe that made it, which is saved with the model.
    pub recipe: Option<Arc<Recipe>>,
    pub parts: Parts,
    pub watch: Watch,
}

/// A weight is fake-quantized, packed, or neither. Only one that is or was packed has an adapter.
#[derive(Module, Debug, Default)]
pub(crate) struct Parts {
    /// Burn's records hold these names, so they cannot change.
    pub faked: Option<FakeQuantWeight>,
    pub packed: Option<PackedWeight>,
    pub lora: Option<LoraAdapter>,
    pub input: Option<Tied<Quantizer>>,
    pub output: Option<Tied<Quantizer>>,
}

/// What a state has noticed of Burn's own calls on its parameter.
#[derive(Debug, Clone, Default)]
pub(crate) struct Watch {
    name: Arc<str>,
    id: Option<ParamId>,
    /// How often Burn has moved the placeholder to another device.
    pub moves: u32,
    /// Caches [`LayerState::parts_for`]: the parts that remain if floats replaced the packed weight.
    replaced: Arc<OnceLock<Option<Parts>>>,
    training_step: TrainingStep,
    stock_reads: Arc<AtomicU32>,
}

impl Parts {
    /// Such as `uint4-g32, LoRA of rank 4, input int8`.
    pub fn summary(&self) -> String {
        let weight = match (&self.packed, &self.faked) {
            (Some(packed), _) => packed.matrix.layout().scheme().to_string(),
            (_, Some(fake_quant)) => format!("fake-quant {}", fake_quant.scheme()),
            _ => "floats".into(),
        };
        let details = [
            self.lora.as_ref().map(|lora| format!(", LoRA of rank {}", lora.a.lazy_shape()[1])),
            self.input.as_ref().map(|input| format!(", input {}", input.scheme())),
            self.output.as_ref().map(|output| format!(", output {}", output.scheme())),
        ];
        weight + &details.into_iter().flatten().collect::<String>()
    }

    /// What remains once floats have replaced the packed weight.
    pub fn unpacked(&self) -> Result<Self> {
        if self.input.is_some()
            && self.packed.as_ref().is_some_and(|packed| !packed.takes_plain_inputs())
        {
            let expected = "a packed weight, as its input's quantizer follows a transform";
            return Err(Error::setting("a layer", expected, "floats in its place".into()));
        }
        Ok(Self { packed: None, ..self.clone() })
    }
}

impl LayerState {
    pub fn new(role: WeightRole, recipe: Option<Arc<Recipe>>, parts: Parts) -> Self {
        Self { role, recipe, parts, watch: Watch::default() }
    }

    /// The same state with other parts, or after its parameter may have changed.
    pub fn with_parts(&self, parts: Parts) -> Self {
        let watch = Watch { replaced: Arc::default(), ..self.watch.clone() };
        Self { role: self.role, recipe: self.recipe.clone(), parts, watch }
    }

    /// The parts that apply to a parameter whose own tensor is `base`. If a record or a mapper has
    /// replaced a packed weight's placeholder with other floats, those floats are the weight.
    ///
    /// # Panics
    ///
    /// If they were computed from a placeholder that cannot be read.
    pub fn parts_for<const D: usize>(&self, base: &Tensor<D>) -> &Parts {
        let Some(weight) = &self.parts.packed else { return &self.parts };
        let Watch { name, replaced, .. } = &self.watch;
        let replaced = replaced.get().unwrap_or_else(|| {
            let placeholders = &weight.registered.placeholders;
            // A recipe's steps pack a weight some time before its floats are dropped.
            let is_packed = placeholders.is_empty()
                || match placeholders.inspect(base) {
                    Base::Placeholder => true,
                    Base::Values => {
                        self.role.matrix_shape(&base.dims()) == weight.matrix.dims()
                            && weight.decodes_to(base, base.dims(), self.role.swapped)
                    }
                    Base::Unreadable(reason) => panic!("a mapper has changed `{name}`: {reason}"),
                };
            let unpacked = || {
                self.parts.unpacked().unwrap_or_else(|error| panic!("{}", error.of_weight(name)))
            };
            let parts = (!is_packed).then(unpacked);
            replaced.get_or_init(|| parts)
        });
        replaced.as_ref().unwrap_or(&self.parts)
    }

    pub fn note_qforward(&self) {
        self.watch.stock_reads.store(HAS_QFORWARD, Relaxed);
    }

    /// # Panics
    ///
    /// If the layer has activation quantizers, and is evidently called by a stock `forward`.
    fn note_read<const D: usize>(&self, base: &Tensor<D>) {
        let Watch { name, training_step, stock_reads, .. } = &self.watch;
        if self.parts.packed.is_none() && base.is_autodiff() {
            training_step.note_forward();
        }
        let mut quantizers = self.parts.input.iter().chain(&self.parts.output);
        if quantizers.any(|quantizer| !quantizer.is_calibrating) {
            let reads = stock_reads.fetch_update(Relaxed, Relaxed, |reads| reads.checked_add(1));
            assert!(
                !reads.is_ok_and(|reads| reads >= FREE_READS),
                "weight `{name}`: the recipe quantizes its layer's activations, but a stock `forward` \
                 cannot; call the layer, or the module of Burn's that holds it, by `qforward`, or \
                 leave it out of `inputs` and `outputs`"
            );
        }
    }

    fn check_mapper(&self, mapper: &mut impl ModuleMapper) {
        let Watch { name, id, training_step, .. } = &self.watch;
        // A loader would miss the probe in its record, and L-BFGS counts on the parameters' order.
        let is_known = load_probe::has_just_loaded() | training_step.take_is_due();
        let device = self.parts.packed.as_ref().map(|weight| weight.matrix.device());
        let device = device.or_else(|| self.parts.devices().pop()).filter(|_| !is_known);
        if let (Some(device), Some(id)) = (device.map(with_autodiff), *id) {
            let takes_lora = !matches!(self.role.kind, LayerKind::Conv | LayerKind::Experts);
            MapperProbe { name, id, device, state_name: Self::NAME, takes_lora }.check(mapper);
        }
    }

    /// Burn has just moved the parameter's own tensor to `device`.
    fn moved(mut self, device: &Device, parts: fn(Parts, &Device) -> Parts) -> Self {
        let plain = device.clone().without_autodiff();
        if let Some(weight) =
            self.parts.packed.as_ref().filter(|packed| packed.matrix.device() != plain)
        {
            self.watch.moves += 1;
            weight.registered.placeholders.note_move(&plain, self.watch.moves);
        }
        self.with_parts(parts(self.parts.clone(), device))
    }
}

impl Reparameterization for LayerState {
    const NAME: &'static str = "quantized";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        self.note_read(&base);
        // An adapter's product has its inputs first, as a `Linear` has.
        let turned =
            |values: Tensor<D>| if self.role.swapped { values } else { values.transpose() };
        match self.parts_for(&base) {
            Parts { packed: Some(packed), lora: Some(adapter), .. } => {
                turned(packed.adapted(adapter, base))
            }
            Parts { packed: Some(packed), .. } => packed.decoded(base, self.role.swapped),
            Parts { lora: Some(adapter), .. } => turned(adapter.apply(turned(base))),
            Parts { faked: Some(faked), .. } => faked
                .apply(base, self.role.swapped)
                .unwrap_or_else(|error| panic!("prepared {}", error.of_weight(&self.watch.name))),
            _ => base,
        }
    }
}

impl Module for LayerState {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.watch.training_step.note_visit();
        state_access::show(self, visitor);
        self.parts.visit(visitor);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        self.check_mapper(mapper);
        let mut parts = self.parts.clone().map(mapper);
        parts.lora = parts.lora.map(lora_scale::from_ids);
        let mut state = state_access::offer(self.with_parts(parts), mapper);
        let parts = std::mem::take(&mut state.parts);
        state.with_parts(parts)
    }

    fn to_device(self, device: &Device) -> Self {
        self.moved(device, Parts::to_device)
    }

    fn fork(self, device: &Device) -> Self {
        self.moved(device, Parts::fork)
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }

    fn train(self) -> Self {
        self.with_parts(self.parts.clone().train())
    }

    fn valid(&self) -> Self {
        self.with_parts(self.parts.valid())
    }

    fn materialize(self) -> Self {
        self
    }
}

/// A state for each of some weights, by name. Making them changes no model yet.
pub(crate) struct LayerStates(pub HashMap<String, LayerState>);

impl LayerStates {
    pub fn attach<M: Module>(self, model: M) -> M {
        model.apply_reparameterization(self)
    }
}

impl Reparameterizer for LayerStates {
    type Reparam = LayerState;

    fn reparameterize<const D: usize>(
        &mut self,
        name: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<LayerState>) {
        let Some(mut state) = self.0.remove(name) else { return (param, None) };
        let param = if state.parts.faked.is_some() { load_probe::loadable(param) } else { param };
        state.parts.lora = state.parts.lora.map(lora_scale::into_ids);
        // A parameter on its own has no path.
        let name = if name.is_empty() { "weight" } else { name };
        state.watch = Watch { name: name.into(), id: Some(param.id), ..Watch::default() };
        let recipe: Weak<Recipe> = state.recipe.as_ref().map(Arc::downgrade).unwrap_or_default();
        (load_probe::tagged(param, recipe), Some(state))
    }
}

/// A quantizer for the input or the output of a stock layer.
pub(crate) fn activation_quantizer(
    settings: ActivationQuant,
    device: &Device,
) -> Result<Tied<Quantizer>> {
    if settings.is_static() && *settings.scheme.granularity() != Granularity::Tensor {
        let expected = "a scheme with one scale";
        return Err(Error::setting(
            "observed or learned activations",
            expected,
            format!("`{}`", settings.scheme),
        ));
    }
    Layout::new(&settings.scheme, &[1, 1])?;
    Quantizer::new(settings, &[1, 1], device)
}
