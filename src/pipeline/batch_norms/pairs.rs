//! Finding the layer that each batch norm follows, by running the model.
//!
//! A layer's outputs are multiplied by negative powers of two, and the norm is made to undo that.
//! Floats do both exactly. So the model's output stays the same only if nothing but that norm reads
//! the layer, and nothing such as an activation lies between them.

use std::collections::HashMap;

use burn::{
    module::{Module, ModuleVisitor, Param, ParamId},
    tensor::{DType, Tensor},
};

use crate::{
    Calibration, Error, LayerKind, Result,
    algorithms::{total, upload},
    layer::{FloatParam, float_params, leaf_like},
    pipeline::calibration::updates::{Change, changed},
};

/// How far a true pair may move the output, as a share of how far its layer alone does.
const MOST_CHANGE: f64 = 1e-3;

/// A `BatchNorm`'s values, in `f32`.
pub(crate) struct Norm {
    pub name: String,
    pub gamma_id: ParamId,
    pub gamma: Tensor<1>,
    pub beta: Tensor<1>,
    pub mean: Tensor<1>,
    pub variance: Tensor<1>,
}

impl Norm {
    pub const FIELDS: [&str; 4] = ["gamma", "beta", "running_mean", "running_var"];

    /// The names of its parameters, in the order of [`Self::FIELDS`].
    pub fn names(&self) -> [String; 4] {
        Self::FIELDS.map(|field| sibling(&self.name, field))
    }
}

fn sibling(module: &str, field: &str) -> String {
    if module.is_empty() { field.into() } else { format!("{module}.{field}") }
}

/// The name that a weight's bias would have.
pub(crate) fn bias_name(weight: &str) -> Option<String> {
    let (module, field) = weight.rsplit_once('.').unwrap_or(("", weight));
    (field == "weight").then(|| sibling(module, "bias"))
}

/// A model's parameters of one axis.
#[derive(Default)]
pub(crate) struct Vectors {
    path: Vec<(String, String)>,
    values: HashMap<String, Tensor<1>>,
    /// The name of each batch norm, and the id of its `gamma`.
    norms: Vec<(String, ParamId)>,
}

impl Vectors {
    pub fn of(model: &impl Module) -> Self {
        let mut vectors = Self::default();
        model.visit(&mut vectors);
        vectors
    }

    pub fn norms(&self) -> Vec<Norm> {
        let norm = |(name, gamma_id): &(String, ParamId)| {
            let fields = Norm::FIELDS.map(|field| self.values.get(&sibling(name, field)).cloned());
            let [Some(gamma), Some(beta), Some(mean), Some(variance)] = fields else { return None };
            Some(Norm { name: name.clone(), gamma_id: *gamma_id, gamma, beta, mean, variance })
        };
        self.norms.iter().filter_map(norm).collect()
    }
}

impl ModuleVisitor for Vectors {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.path.push((name.into(), container.into()));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let Some((field, container)) = self.path.last().filter(|_| D == 1) else { return };
        let fields = Vec::from_iter(self.path.iter().map(|(field, _)| &field[..]));
        if (&field[..], &container[..]) == ("gamma", "Struct:BatchNorm") {
            self.norms.push((fields[..fields.len() - 1].join("."), param.id));
        }
        let values = param.val().without_autodiff().dequantize().cast(DType::F32);
        self.values.insert(fields.join("."), values.flatten(0, D - 1));
    }
}

pub(crate) enum Update {
    /// Multiplies along an axis.
    Scale(usize, Tensor<1>),
    Set(Tensor<1>),
}

impl Change for Update {
    fn apply<const D: usize>(self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|old| {
            let values = match self {
                Self::Set(values) => values.reshape(old.dims()),
                Self::Scale(axis, factors) => {
                    let mut shape = [1; D];
                    shape[axis] = factors.dims()[0];
                    old.clone().without_autodiff().cast(DType::F32) * factors.reshape(shape)
                }
            };
            leaf_like(values, &old)
        })
    }
}

/// The layer that a norm follows.
pub(crate) struct Producer {
    pub weight: String,
    /// The weight's axis that runs over the outputs.
    pub axis: usize,
    pub bias: Option<(String, Tensor<1>)>,
}

impl Producer {
    fn scaled(&self, factors: &Tensor<1>) -> HashMap<String, Update> {
        let bias = self.bias.iter().map(|(name, _)| (name.clone(), 0));
        let axes = bias.chain([(self.weight.clone(), self.axis)]);
        axes.map(|(name, axis)| (name, Update::Scale(axis, factors.clone()))).collect()
    }
}

/// `‖after - before‖ / ‖before‖`.
pub(super) fn change(before: &Tensor<2>, after: Tensor<2>) -> Result<f64> {
    if before.dims() != after.dims() {
        return Ok(f64::INFINITY);
    }
    let moved = total((after - before.clone()).square())?;
    Ok(if moved == 0.0 { 0.0 } else { (moved / total(before.clone().square())?).sqrt() })
}

/// Tries changes to a float model on the first batch.
pub(crate) struct Trials<'a, M> {
    model: &'a M,
    data: &'a Calibration<'a, M>,
    output: Tensor<2>,
    vectors: Vectors,
}

impl<'a, M: Module> Trials<'a, M> {
    pub fn new(model: &'a M, data: &'a Calibration<'a, M>) -> Result<Self> {
        let output = data.run.output(model, 0)?;
        if !total(output.clone())?.is_finite() {
            return Err(Error::NonFiniteActivations);
        }
        Ok(Self { model, data, output, vectors: Vectors::of(model) })
    }

    fn change(&self, updates: HashMap<String, Update>) -> Result<f64> {
        // `valid` also parts a norm's statistics from those of its clones.
        change(&self.output, self.data.run.output(&changed(self.model.valid(), updates), 0)?)
    }

    /// The layer before each of `norms`, if there is one. `params` has the model's roles.
    pub fn producers(
        &self,
        norms: &[Norm],
        params: &[FloatParam],
    ) -> Result<Vec<Option<Producer>>> {
        let mut stage = self.data.progress.stage("batch norms", norms.len());
        let mut found = Vec::<Option<Producer>>::new();
        for norm in norms {
            let [gamma, ..] = norm.names();
            let place = params.iter().position(|param| param.name == gamma).unwrap_or(0);
            // A layer is usually declared just before its norm.
            let nearest_first = params[..place].iter().rev().chain(&params[place..]);
            let is_free =
                |layer: &Producer| found.iter().flatten().all(|taken| taken.weight != layer.weight);
            let mut trials = nearest_first
                .filter_map(|param| self.candidate(param, norm))
                .filter(is_free)
                .map(|layer| Ok(self.follows(norm, &layer)?.then_some(layer)));
            let producer: Option<Result<_>> = trials.find_map(Result::transpose);
            found.push(producer.transpose()?);
            stage.advance();
        }
        Ok(found)
    }

    fn candidate(&self, param: &FloatParam, norm: &Norm) -> Option<Producer> {
        let role =
            param.role.filter(|role| matches!(role.kind, LayerKind::Linear | LayerKind::Conv));
        let (axis, channels) = (usize::from(role?.swapped), norm.gamma.dims());
        let bias = bias_name(&param.name).and_then(|name| {
            let values = self.vectors.values.get(&name).filter(|bias| bias.dims() == channels)?;
            Some((name, values.clone()))
        });
        let fits = [param.shape[axis]] == channels
            && param.device.clone().without_autodiff() == norm.gamma.device();
        fits.then(|| Producer { weight: param.name.clone(), axis, bias })
    }

    fn follows(&self, norm: &Norm, layer: &Producer) -> Result<bool> {
        // In no pattern, so that a shuffle of the channels shows.
        let factor =
            |channel: u32| -[0.25, 0.5, 1.0, 2.0][channel.wrapping_mul(0x9e37_79b9) as usize >> 30];
        let channels = norm.gamma.dims();
        let factors =
            upload((0..channels[0] as u32).map(factor).collect(), channels, &norm.gamma.device());
        let ([gamma, _, mean, _], mut undone) = (norm.names(), layer.scaled(&factors));
        undone.insert(gamma, Update::Scale(0, factors.clone().recip()));
        undone.insert(mean, Update::Scale(0, factors.clone()));
        let moved = self.change(undone)?;
        // A layer that the batch does not reach moves nothing either way.
        Ok(moved < MOST_CHANGE && moved < MOST_CHANGE * self.change(layer.scaled(&factors))?)
    }

    /// Whether the layer's bias can add what the norm does. It cannot across zero padding.
    pub fn takes_shift(&self, norm: &Norm, layer: &Producer) -> Result<bool> {
        let Some((name, bias)) = layer.bias.clone() else { return Ok(false) };
        let ([_, _, mean, _], shift) = (norm.names(), norm.variance.clone().sqrt());
        let shifted = || (name.clone(), Update::Set(bias.clone() + shift.clone()));
        let undone = (mean, Update::Set(norm.mean.clone() + shift.clone()));
        let moved = self.change([shifted(), undone].into())?;
        Ok(moved < MOST_CHANGE * self.change([shifted()].into())?)
    }
}

/// Each norm that `other` has with other statistics, and the layer before it in `float`.
pub(crate) fn changed_pairs<M: Module>(
    float: &M,
    other: &M,
    data: &Calibration<'_, M>,
) -> Result<Vec<(Norm, Producer)>> {
    let (others, mut norms) = (Vectors::of(other), Vec::new());
    for norm in Vectors::of(float).norms() {
        let [.., variance] = norm.names();
        let Some(other) = others.values.get(&variance) else { continue };
        if change(&norm.variance.clone().unsqueeze(), other.clone().unsqueeze())? != 0.0 {
            norms.push(norm);
        }
    }
    if norms.is_empty() {
        return Ok(Vec::new());
    }
    let producers = Trials::new(float, data)?.producers(&norms, &float_params(other))?;
    Ok(norms.into_iter().zip(producers).filter_map(|(norm, layer)| Some((norm, layer?))).collect())
}
