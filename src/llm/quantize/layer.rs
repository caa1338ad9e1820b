//! One weight, with the Hessians of the model's KL divergence on its two sides.
//!
//! Each token gives an input `x` and a gradient `g` of the output. The divergence is taken to grow
//! as `tr(Eᵀ · O · E · I)` for an error `E`, where `I` sums `|g|² x xᵀ`, and `O` sums `|x|² g gᵀ` and
//! has a trace of 1. Without gradients, `I` is GPTQ's Hessian and there is no `O`.

use burn::tensor::{Device, Tensor};
use cubequant::{Layout, Packed, Scheme};

use crate::{
    ClipSearch, Gptq, PackedTensor, QuantizeTensor, Result, Scales,
    algorithms::{
        download,
        factor::Factor,
        gptq, search, select_rows,
        statistics::{Damping, Needs, Statistics},
        total,
        transform::Transform,
        upload,
    },
    ops::check::is_host,
};

/// Both are heavy, because what one text never excites, another does. Light damping gains
/// nothing on like text, and loses half as much again on source code.
const INPUT_DAMPING: Damping = Damping { of_itself: 0.01, for_few: 0.5, of_median: 0.5 };
const OUTPUT_DAMPING: Damping = Damping { of_itself: 1.0, for_few: 1.0, of_median: 0.0 };
/// The most rows that make up for each other's errors. The host's work grows with it.
const LARGEST_GROUP: usize = 1024;
/// Heads of any usual size stay within a group of rows.
const GROUP_MULTIPLE: usize = 128;
/// A large weight is rounded in pieces of about this many values. A device would wait for the launches
/// of small ones.
const HOST_PIECE: usize = 1 << 22;
const DEVICE_PIECE: usize = 1 << 26;
/// The rows by which a budget judges each scheme.
const SAMPLED_ROWS: usize = 32;

pub(super) struct Layer {
    /// In the file.
    pub name: String,
    /// With a row for each output, of each expert if it has those.
    pub weight: Tensor<2>,
    pub inputs: Statistics,
    /// One for each group of rows, or none.
    pub outputs: Vec<Statistics>,
}

pub(super) fn empty_hessian(size: usize, device: &Device) -> Statistics {
    Statistics::new(size, Needs { hessian: true, ..Needs::default() }, device)
}

/// The size of each group of rows but the last.
pub(super) fn group_size(rows: usize) -> usize {
    rows.div_ceil(rows.div_ceil(LARGEST_GROUP)).next_multiple_of(GROUP_MULTIPLE)
}

/// The Hessians were damped before any scaling.
fn undamped() -> Gptq {
    Gptq::default().damping(0.0)
}

impl Layer {
    pub fn new(
        name: String,
        weight: Tensor<2>,
        inputs: Statistics,
        outputs: Vec<Statistics>,
    ) -> Result<Self> {
        for sums in outputs.iter().chain([&inputs]) {
            sums.check_finite().map_err(|error| error.of_tensor(&name))?;
        }
        let outputs = outputs.into_iter().map(|sums| sums.damped(OUTPUT_DAMPING));
        let outputs = outputs.collect::<Result<_>>()?;
        Ok(Self { name, weight, inputs: inputs.damped(INPUT_DAMPING)?, outputs })
    }

    /// Makes it the layer for inputs that have been through `transform`.
    pub fn transform_inputs(&mut self, transform: &Transform) {
        self.weight = transform.store(self.weight.clone(), 1);
        self.inputs = self.inputs.transformed(transform);
    }

    pub fn divide_outputs(&mut self, scales: Tensor<1>) {
        self.weight = self.weight.clone() / scales.clone().unsqueeze_dim(1);
        let groups = scales.recip().split(group_size(self.weight.dims()[0]), 0);
        for (sums, scales) in self.outputs.iter_mut().zip(groups) {
            *sums = sums.transformed(&Transform { scales: Some(scales), rotation: None });
        }
    }

    /// For each input, what a unit of squared error in its column costs, and the mean square of that
    /// column. Both are `None` if no input reached the layer.
    pub fn column_costs_and_sizes(&self) -> Result<Option<[Vec<f32>; 2]>> {
        let Some(factor) = Factor::new(&self.inputs, &undamped())? else { return Ok(None) };
        let squares = self.weight.clone().square();
        let sizes = match self.outputs.is_empty() {
            true => squares.mean_dim(0),
            false => {
                let rows = self.outputs.iter().map(|sums| sums.squares.clone());
                let rows = Tensor::cat(rows.collect(), 0);
                let shares = rows.clone() / rows.sum().clamp_min(f32::MIN_POSITIVE);
                (squares * shares.unsqueeze_dim(1)).sum_dim(0)
            }
        };
        Ok(Some([factor.costs(), download(sizes)?]))
    }

    /// None, unless every group of rows has one. `sizes` has each row's mean square.
    fn output_factors(&self, sizes: &[f32]) -> Result<Vec<Factor>> {
        let groups = self.outputs.iter().zip(sizes.chunks(group_size(sizes.len())));
        let factors =
            groups.map(|(sums, sizes)| Factor::weighted(sums, &undamped(), |row| sizes[row]));
        Ok(factors.collect::<Result<Option<_>>>()?.unwrap_or_default())
    }

    fn row_sizes(&self) -> Result<Vec<f32>> {
        download(self.weight.clone().square().mean_dim(1))
    }

    pub fn round(&self, scheme: &Scheme) -> Result<Packed> {
        let ([rows, cols], device) = (self.weight.dims(), self.weight.device());
        let options = &ClipSearch::default();
        if !self.inputs.experts.is_empty() {
            let importance = self.inputs.importance_of_values(rows);
            let scales = searched(&self.weight, scheme, importance, options)?;
            let targets = gptq::targets(&self.weight, &scales, &self.inputs, &undamped())?;
            return targets.quantize_with(&scales)?.to_host();
        }
        let Some(inputs) = Factor::new(&self.inputs, &undamped())? else {
            return self.weight.clone().quantize_to(scheme)?.to_host();
        };
        let importance = relative(inputs.costs(), &device);
        let outputs = self.output_factors(&self.row_sizes()?)?;
        let round = |weight: Tensor<2>| {
            let scales = searched(&weight, scheme, importance.clone(), options)?;
            gptq::two_sided_targets(&weight, &scales, &inputs, &outputs)?.quantize_with(&scales)
        };
        let strip = Layout::new(scheme, &[rows, cols])?.strip().filter(|_| outputs.is_empty());
        let piece = if is_host(&device) { HOST_PIECE } else { DEVICE_PIECE };
        let height = strip.map_or(rows, |strip| (piece / cols).max(1).next_multiple_of(strip));
        let pieces = self.weight.clone().split(height, 0).into_iter().map(round);
        let pieces: Vec<PackedTensor<2>> = pieces.collect::<Result<_>>()?;
        match &pieces[..] {
            [whole] => whole.to_host(),
            _ => PackedTensor::stacked(&Vec::from_iter(&pieces))
                .map_or_else(|| round(self.weight.clone()), Ok)?
                .to_host(),
        }
    }

    /// How much rounding to each scheme would add to the divergence, in a unit that all layers share.
    pub fn costs(&self, schemes: &[Scheme]) -> Result<Vec<f64>> {
        let ([rows, _], device) = (self.weight.dims(), self.weight.device());
        let Some(inputs) = Factor::new(&self.inputs, &undamped())? else {
            return Ok(vec![0.0; schemes.len()]);
        };
        // A row's errors are in proportion to its values.
        let sizes = self.row_sizes()?;
        let row_costs = self.output_factors(&sizes)?.iter().flat_map(Factor::costs).collect();
        let traces = self.outputs.iter().map(|sums| total(sums.squares.clone().unsqueeze()));
        let size = weighted_mean(&sizes, row_costs, traces.sum::<Result<f64>>()?);

        let sampled = Vec::from_iter((0..rows).step_by(rows.div_ceil(SAMPLED_ROWS)));
        let sampled_size: f64 = sampled.iter().map(|&row| f64::from(sizes[row])).sum();
        let (sample, columns) = (select_rows(self.weight.clone(), &sampled), inputs.costs());
        let unit = mean(&columns) * size / sampled_size.max(f64::MIN_POSITIVE);
        let (importance, options) =
            (relative(columns, &device), ClipSearch::default().candidates(5).max_shrink(0.6));
        let cost = |scheme| {
            let scales = searched(&sample, scheme, importance.clone(), &options)?;
            let errors = sample.clone().fake_quantize_with(&scales)? - sample.clone();
            Ok(unit * total(errors.square() * importance.clone())?)
        };
        schemes.iter().map(cost).collect()
    }
}

fn searched(
    weight: &Tensor<2>,
    scheme: &Scheme,
    importance: Tensor<2>,
    options: &ClipSearch,
) -> Result<Scales> {
    search::least_error(weight, weight.clone().fit_scales(scheme)?, Some(importance), options)
}

pub(super) fn mean(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value)).sum::<f64>() / values.len() as f64
}

/// The plain mean, if there are no weights.
fn weighted_mean(values: &[f32], weights: Vec<f32>, unit: f64) -> f64 {
    if weights.is_empty() {
        return mean(values);
    }
    values.iter().zip(weights).map(|(&value, weight)| f64::from(value * weight) / unit).sum()
}

/// One row, with a mean of 1.
fn relative(values: Vec<f32>, device: &Device) -> Tensor<2> {
    let (mean, count) = (mean(&values) as f32, values.len());
    upload(values, [1, count], device) / mean
}
