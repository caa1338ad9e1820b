//! Choosing each weight's scheme by its measured error and its real size.

mod costs;
mod schemes;

use burn::{module::Module, tensor::Tensor};
use cubequant::{Layout, Mapping, Scheme};

use self::costs::{Measured, Rounding};
pub(crate) use self::schemes::{GROUPS, ggml_schemes, usual_schemes};
use super::{
    calibration::{
        gradients::for_sensitivities,
        job::{Job, Sensitivity},
        rounding::round,
        transforms::{fold_scales, rotate, scaled_at_run_time},
    },
    plan::{Goal, Plan},
};
use crate::{
    Calibration, Error, LayerKind, Recipe, Result, Step,
    algorithms::{
        allocate::{allocate, smallest},
        check_finite, dense,
        transform::Transform,
    },
    layer::{as_rows, declared_params},
    ops::check,
};

/// A limit on size or on error, from which schemes are chosen.
///
/// ```
/// use burn::{nn::transformer::TransformerEncoderConfig, prelude::*};
/// use burn_cubequant::{Budget, prelude::*};
///
/// let model = TransformerEncoderConfig::new(64, 256, 4, 2).init(&Device::flex());
/// let recipe = Budget::bits(3.5).recipe(&model, &Recipe::new("uint4-g32".parse()?), None)?;
/// let (_, report) = model.quantize(&recipe)?;
/// assert!(report.bits_per_weight() <= 3.5);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct Budget {
    limit: Limit,
    schemes: Schemes,
}

#[derive(Debug, Clone, PartialEq)]
enum Schemes {
    Usual,
    Among(Vec<Scheme>),
    Ggml,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Limit {
    Bits(f64),
    Bytes(usize),
    Error(f64),
}

#[derive(Default)]
struct Size {
    bytes: usize,
    weights: usize,
}

impl Budget {
    /// At most this many bits a weight, in the mean that [`Report::bits_per_weight`](crate::Report::bits_per_weight) gives.
    pub fn bits(bits: f64) -> Self {
        Self { limit: Limit::Bits(bits), schemes: Schemes::Usual }
    }

    /// At most this many bytes for the whole model, as [`Report::bytes`](crate::Report::bytes) counts them.
    pub fn bytes(bytes: usize) -> Self {
        Self { limit: Limit::Bytes(bytes), schemes: Schemes::Usual }
    }

    /// For each weight, the smallest scheme that leaves `‖decoded - original‖ / ‖original‖` at most
    /// this when it rounds to nearest. With calibration, each value counts by its sensitivity, and
    /// the recipe's steps count too.
    pub fn error(error: f64) -> Self {
        Self { limit: Limit::Error(error), schemes: Schemes::Usual }
    }

    /// The schemes to choose from. The default is `uintB-gN` for 2 to 6 and 8 bits, in groups of
    /// 32, 64 and 128, and `uintB-channel`. Where a recipe rotates every weight and then runs GPTQ,
    /// groups do not earn their bits, and the default is the last alone. Where it has
    /// [`Step::Hqq`], each has offsets for that to move.
    pub fn among(self, schemes: impl IntoIterator<Item = Scheme>) -> Self {
        Self { schemes: Schemes::Among(schemes.into_iter().collect()), ..self }
    }

    /// Chooses among ggml's types, so that a GGUF file holds the result. Each weight has the choice
    /// of those whose blocks divide its inputs, and gets `f16` if none do.
    ///
    /// ```
    /// use burn::prelude::*;
    ///
    /// // No block of 256 divides these rows.
    /// let weight = Tensor::<2>::ones([8, 96], &Device::flex());
    /// let scheme = burn_cubequant::Budget::bits(4.5).for_gguf().scheme(weight)?;
    /// assert!(["q4_0", "iq4_nl"].contains(&&scheme.to_string()[..]));
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    pub fn for_gguf(self) -> Self {
        Self { schemes: Schemes::Ggml, ..self }
    }

    /// The scheme for one tensor, as a matrix whose rows run along its last axis.
    ///
    /// # Errors
    ///
    /// [`Error::Budget`] if no scheme is within the limit, [`Error::Empty`], [`Error::NonFinite`],
    /// and those of [`QuantizeTensor`](crate::QuantizeTensor).
    pub fn scheme<const D: usize>(&self, tensor: Tensor<D>) -> Result<Scheme> {
        let shape = tensor.dims();
        let schemes = self.schemes(shape[D - 1], &GROUPS, Mapping::Affine)?;
        if shape.contains(&0) {
            return Err(Error::Empty { shape: shape.to_vec() });
        }
        check::layout(&tensor, &Scheme::f16())?;
        let matrix = dense(as_rows(tensor, D - 1));
        check_finite(matrix.clone())?;
        let spare =
            self.spare(&[matrix.dims()], std::slice::from_ref(&schemes), Size::default())?;
        let rounding =
            Rounding { weight: matrix, transform: &Transform::default(), clip_search: None };
        let measured = rounding.measure(None, &schemes)?;
        Ok(schemes[self.choose(vec![measured], spare, |_, error| error)?[0]].clone())
    }

    /// `base` with a rule for each weight that it quantizes, whatever scheme it has for that. Its
    /// steps are kept, and so are the layers that it skips or gives 16-bit floats. Without
    /// `calibration`, so are those that its default spares.
    ///
    /// With `calibration`, each squared error is weighted by its Fisher information: how much it
    /// moves the model's output. That chooses far better than plain squared errors. Steps that use
    /// data help some layers far more than others, so they are tried once, at the schemes of
    /// `base`.
    ///
    /// # Errors
    ///
    /// [`Error::Budget`] if no choice is within the limit, and those of
    /// [`quantize_calibrated`](crate::QuantizeModule::quantize_calibrated).
    ///
    /// # Panics
    ///
    /// Where that would.
    pub fn recipe<M: Module>(
        &self,
        model: &M,
        base: &Recipe,
        calibration: Option<&Calibration<'_, M>>,
    ) -> Result<Recipe> {
        let plan = Plan::new(&declared_params(model, base), Goal::Pack(base))?;
        Step::check_all(&base.steps)?;
        let trial = base.with_steps(base.steps.iter().filter_map(for_trial).collect());
        let mut job = Job::new(model.clone(), &trial, &plan, calibration)?;
        if calibration.is_none() {
            // Spared layers have ordinary errors, and only data shows how much more those cost.
            job.layers.retain(|layer| plan.report.weights[layer.row].spared.is_none());
        }
        rotate(&mut job)?;
        let is_even = job.recipe.gptq().is_some()
            && job.layers.iter().all(|layer| layer.transform.rotation.is_some());
        let mapping = if base.hqq().is_some() { Mapping::Offset } else { Mapping::Affine };
        let groups: &[_] = if is_even { &[] } else { &GROUPS };
        let schemes = job.layers.iter().map(|layer| {
            let schemes = self.schemes(layer.inputs(), groups, mapping)?;
            Ok(Vec::from_iter(schemes.iter().map(Scheme::for_weights)))
        });
        let schemes = schemes.collect::<Result<Vec<_>>>()?;
        let shapes = Vec::from_iter(
            job.layers.iter().map(|layer| [layer.layout.shape()[0], layer.inputs()]),
        );
        let mut others = plan.report.clone();
        job.layers.iter().for_each(|layer| {
            (others.weights[layer.row].bytes, others.weights[layer.row].parameters) = (0, 0)
        });
        let counted = others.weights.iter().filter(|row| row.scheme.is_some());
        let mut fixed = counted.fold(Size::default(), |sum, row| Size {
            bytes: sum.bytes + row.bytes,
            weights: sum.weights + row.parameters,
        });
        if let Limit::Bytes(_) = self.limit {
            fixed.bytes = others.bytes();
        }
        let scaled = scaled_at_run_time(&job)?;
        fixed.bytes += scaled.into_iter().map(|at| 4 * job.layers[at].inputs()).sum::<usize>();
        let spare = self.spare(&shapes, &schemes, fixed)?;

        if calibration.is_some() && trial.steps.iter().any(Step::needs_data) {
            fold_scales(&mut job)?;
            round(&mut job)?;
        }
        let clip_search = base.importance().or(base.mse()).filter(|_| calibration.is_some());
        let (mut measured, mut stage) = (Vec::new(), job.progress.stage("schemes", shapes.len()));
        let mut visit = |at: usize, sensitivity: Option<Sensitivity>| {
            let layer = &job.layers[at];
            let (weight, transform) = (job.weight(layer), &layer.transform);
            // This search weights all inputs alike, which is right only after a rotation.
            let clip_search = clip_search.filter(|_| transform.rotation.is_some());
            let rounding = Rounding { weight, transform, clip_search };
            let result = match sensitivity {
                Some(sensitivity) => {
                    rounding.measure_relative_to(layer.scheme(), &sensitivity, &schemes[at])
                }
                None => rounding.measure(None, &schemes[at]),
            };
            measured.push(result.map_err(|error| error.of_weight(layer.name()))?);
            stage.advance();
            Ok(())
        };
        match calibration {
            Some(_) => for_sensitivities(&job, |at, sensitivity| visit(at, Some(sensitivity)))?,
            None => (0..shapes.len()).try_for_each(|at| visit(at, None))?,
        }
        let chosen =
            self.choose(measured, spare, |at, error| error.of_weight(job.layers[at].name()))?;
        let mut rows = plan.report.weights;
        for ((layer, schemes), at) in job.layers.iter().zip(&schemes).zip(chosen) {
            rows[layer.row].scheme = Some(schemes[at].clone());
        }
        let names = rows
            .iter()
            .flat_map(|row| [&row.name].into_iter().chain(&row.tied).map(move |name| (name, row)));
        let mut names = Vec::from_iter(names);
        // A name as a pattern also matches longer names that contain it, so their rules come later.
        names.sort_by_key(|(name, _)| name.split('.').count());
        Ok(names.into_iter().fold(base.clone(), |recipe, (name, row)| match &row.scheme {
            scheme if is_given(&recipe, name, row.kind, scheme) => recipe,
            Some(scheme) => recipe.with(&name[..], scheme.literally()),
            None => recipe.skip(&name[..]),
        }))
    }

    /// The choices for a weight with this many inputs.
    fn schemes(&self, inputs: usize, groups: &[usize], mapping: Mapping) -> Result<Vec<Scheme>> {
        if let Limit::Bits(limit) | Limit::Error(limit) = self.limit
            && !(0.0..f64::INFINITY).contains(&limit)
        {
            return Err(Error::setting("a budget", "a finite number from 0 up", limit.to_string()));
        }
        match &self.schemes {
            Schemes::Among(schemes) if schemes.is_empty() => {
                Err(Error::setting("a budget", "schemes to choose from", "none".into()))
            }
            Schemes::Among(schemes) => Ok(schemes.clone()),
            Schemes::Usual => usual_schemes(groups, mapping),
            Schemes::Ggml => ggml_schemes(inputs),
        }
    }

    /// The bytes that are left when each matrix has its smallest scheme. `fixed` has the other
    /// bytes and weights that count.
    fn spare(&self, shapes: &[[usize; 2]], schemes: &[Vec<Scheme>], fixed: Size) -> Result<usize> {
        let Size { bytes: mut least, mut weights } = fixed;
        for (shape, schemes) in shapes.iter().zip(schemes) {
            let sizes = schemes.iter().map(|scheme| Ok(Layout::new(scheme, shape)?.bytes()));
            least += sizes.collect::<Result<Vec<_>>>()?.into_iter().min().unwrap_or(0);
            weights += shape[0] * shape[1];
        }
        let (bytes, limit, least_shown) = match self.limit {
            Limit::Error(_) => return Ok(0),
            Limit::Bytes(bytes) => (bytes, format!("{bytes} bytes"), least.to_string()),
            Limit::Bits(bits) => (
                (bits * weights as f64 / 8.0) as usize,
                format!("{bits} bits a weight"),
                format!("{:.3}", 8.0 * least as f64 / weights as f64),
            ),
        };
        bytes.checked_sub(least).ok_or(Error::Budget { limit, least: least_shown })
    }

    /// The index of each weight's scheme. `name` says which weight an error is about.
    fn choose(
        &self,
        measured: Vec<Measured>,
        spare: usize,
        name: impl Fn(usize, Error) -> Error,
    ) -> Result<Vec<usize>> {
        let Limit::Error(limit) = self.limit else {
            return Ok(allocate(
                &Vec::from_iter(measured.into_iter().map(|weight| weight.offers)),
                spare,
            ));
        };
        let pick = |(at, Measured { offers, whole }): (usize, Measured)| {
            smallest(&offers, |offer| offer.cost <= limit * limit * whole).ok_or_else(|| {
                let least = offers.iter().fold(f64::INFINITY, |least, offer| least.min(offer.cost));
                let least = format!("{:.2e}", (least / whole).sqrt());
                name(at, Error::Budget { limit: format!("an error of {limit}"), least })
            })
        };
        measured.into_iter().enumerate().map(pick).collect()
    }
}

/// Whether a recipe is sure to give a weight this scheme.
fn is_given(recipe: &Recipe, name: &str, kind: LayerKind, scheme: &Option<Scheme>) -> bool {
    let by_default = || (!recipe.spares()).then(|| recipe.default_scheme());
    recipe.rule_for(name, kind).or_else(by_default).as_ref() == Some(scheme)
}

/// The form of a step for the trial run, if its gain shows in each layer's own error.
fn for_trial(step: &Step) -> Option<Step> {
    match step {
        // A correction moves a weight away from its floats on purpose.
        Step::Gptq(gptq) => Some(Step::Gptq(gptq.clone().correction(0.0))),
        Step::Hqq(_) | Step::LearnedRounding(_) | Step::Distill(_) => None,
        _ => Some(step.clone()),
    }
}
