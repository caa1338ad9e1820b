//! Noticing what Burn's own calls do to a quantized layer.
//!
//! Burn puts a parameter's reparameterization back after any mapper, whatever that did to the
//! parameter, and `Param::map` drops it. Neither tells the reparameterization.

use std::{
    cell::Cell,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
};

use burn::{
    module::{Module, ModuleMapper, Param, ParamId, Reparameterization},
    tensor::{DType, Device, Tensor},
};

use super::{LayerKind, LayerState, Parts, Recipe, matrix::matrix_shape, placeholder::are_decoded};
use crate::{ops::Base, quantizer::with_autodiff};

/// A weight may be read this often, as for a look at it, before its layer's first `qforward`.
const FREE_READS: u32 = 3;
const HAS_QFORWARD: u32 = u32::MAX;
const PROBE: &str = "probe";

#[derive(Debug, Clone, Default)]
pub(crate) struct Watch {
    pub name: Arc<str>,
    id: Option<ParamId>,
    /// How often Burn has moved the placeholder to another device.
    pub moves: u32,
    /// What is left of the parts if floats have replaced the packed weight, once that was asked.
    replaced: Arc<OnceLock<Option<Parts>>>,
    /// Whether a training pass has read the weight since the last mapper.
    is_training: Arc<AtomicBool>,
    stock_reads: Arc<AtomicU32>,
}

thread_local! {
    /// Is set when a watched parameter is loaded, to the recipe of its state.
    static LOADED: Cell<Option<Weak<Recipe>>> = const { Cell::new(None) };
}

/// A copy of the parameter that has loaded a small tensor whose sides are 1, 2 and so on, and the
/// recipe that it was watched for. A lazy one stays lazy.
fn trial_load<const D: usize>(
    param: &Param<Tensor<D>>,
) -> (Param<Tensor<D>>, Option<Weak<Recipe>>) {
    let shape = std::array::from_fn::<_, D, _>(|axis| axis + 1);
    LOADED.take();
    let loaded =
        param.clone().transform_for_load(Tensor::empty(shape, &param.lazy_device()), param.id);
    (loaded, LOADED.take())
}

/// Whether the weight of a `Linear` has `LinearLayout::Col`. A lazy one stays lazy.
pub(crate) fn saves_transposed<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    trial_load(param).0.base().dims()[0] != 1
}

/// The recipe that last gave the parameter a state, even if it has lost that.
pub(super) fn last_recipe<const D: usize>(param: &Param<Tensor<D>>) -> Option<Arc<Recipe>> {
    trial_load(param).1?.upgrade()
}

impl LayerState {
    /// Starts to watch the parameter that this state is about to be attached to.
    pub(super) fn watch<const D: usize>(
        &mut self,
        name: &str,
        param: Param<Tensor<D>>,
    ) -> Param<Tensor<D>> {
        self.watch = Watch { name: name.into(), id: Some(param.id), ..Watch::default() };
        let (_, _, mapper) = trial_load(&param).0.consume();
        let recipe = self.recipe.as_ref().map(Arc::downgrade).unwrap_or_default();
        param.load_mapper(move |values| {
            let values = mapper.on_load(values);
            LOADED.set(Some(recipe.clone()));
            values
        })
    }

    /// The same state with other parts, or after its parameter may have changed.
    pub(super) fn with_parts(&self, parts: Parts) -> Self {
        let watch = Watch { replaced: Arc::default(), ..self.watch.clone() };
        Self { role: self.role, recipe: self.recipe.clone(), parts, watch }
    }

    /// The parts that hold for a parameter with this tensor. Floats that a record or a mapper has
    /// put in the place of a packed weight win over it.
    ///
    /// # Panics
    ///
    /// If they were computed from a placeholder that cannot be read.
    pub(super) fn parts_for<const D: usize>(&self, base: &Tensor<D>) -> &Parts {
        let Some(weight) = &self.parts.packed else { return &self.parts };
        let Watch { name, replaced, .. } = &self.watch;
        let replaced = replaced.get().unwrap_or_else(|| {
            let placeholders = &weight.site.placeholders;
            // A recipe's steps pack a weight some time before its floats are dropped.
            let is_packed = placeholders.is_empty()
                || match placeholders.inspect(base) {
                    Base::Placeholder => true,
                    Base::Values => {
                        let shape = matrix_shape(&base.dims(), self.role.swapped);
                        shape == weight.matrix.dims()
                            && are_decoded(base, weight, base.dims(), self.role.swapped)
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

    pub(super) fn note_qforward(&self) {
        self.watch.stock_reads.store(HAS_QFORWARD, Relaxed);
    }

    /// # Panics
    ///
    /// If the layer has activation quantizers, and is evidently called by a stock `forward`.
    pub(super) fn note_read<const D: usize>(&self, base: &Tensor<D>) {
        let Watch { name, is_training, stock_reads, .. } = &self.watch;
        is_training.fetch_or(self.parts.packed.is_none() && base.is_autodiff(), Relaxed);
        let mut quantizers = self.parts.input.iter().chain(&self.parts.output);
        if quantizers.any(|quantizer| !quantizer.is_calibrating) {
            let reads = stock_reads.fetch_update(Relaxed, Relaxed, |reads| reads.checked_add(1));
            assert!(
                !reads.is_ok_and(|reads| reads >= FREE_READS),
                "weight `{name}`: the recipe quantizes its layer's activations, but a stock `forward` \
                 cannot; call the layer by `qforward`, or leave it out of `inputs` and `outputs`"
            );
        }
    }

    /// Shows a mapper a parameter of no consequence, to see whether it is one of Burn's that would
    /// leave this layer out.
    ///
    /// # Panics
    ///
    /// For `apply_lora`, `apply_qlora` and `quantize_weights`.
    pub(super) fn check_mapper(&self, mapper: &mut impl ModuleMapper) {
        let Watch { name, id, is_training, .. } = &self.watch;
        // A loader would miss the probe in its record, and L-BFGS counts on the parameters' order.
        let is_known = LOADED.take().is_some() | is_training.swap(false, Relaxed);
        let device = self.parts.packed.as_ref().map(|weight| weight.matrix.device());
        let device = device.or_else(|| self.parts.devices().pop()).filter(|_| !is_known);
        let (Some(device), Some(id)) = (device.map(with_autodiff), *id) else { return };

        mapper.enter_module(PROBE, PROBE);
        let vector = mapper.map_float(probe(ParamId::new(), [256], &device));
        mapper.exit_module(PROBE, PROBE);
        let is_frozen =
            !vector.is_initialized() && device.is_autodiff() && !vector.is_require_grad();
        assert!(
            !matches!(vector.dtype(), DType::QFloat(_)),
            "weight `{name}` is quantized already, so Burn's `quantize_weights` cannot take it; give \
             every layer its scheme in one `Recipe` for `quantize`, or `materialize` the model first"
        );
        // LoRA freezes all else. Its group goes by the weight's own name and id.
        if is_frozen && self.role.kind != LayerKind::Conv {
            mapper.exit_module(Self::NAME, "Reparameterization");
            let matrix = mapper.map_float(probe(id, [1, 1], &device));
            mapper.enter_module(Self::NAME, "Reparameterization");
            assert!(
                matrix.adapter().is_none(),
                "weight `{name}` is quantized, so Burn's `apply_lora` cannot give it an adapter; call \
                 `add_adapters` on a packed model, or leave the weight out of the LoRA's group"
            );
        }
    }
}

fn probe<const D: usize>(id: ParamId, shape: [usize; D], device: &Device) -> Param<Tensor<D>> {
    let init = move |device: &Device, trains| Tensor::ones(shape, device).set_require_grad(trains);
    Param::uninitialized(id, init, device.clone(), true, shape.into())
}
