//! From a matmul's sums to its outputs: bias, activation, gate and residual.

use cubecl::{ir::FloatKind, prelude::*, std::tensor::TensorHandle};

use super::Product;
use crate::{
    Activation, Fused,
    device::{
        io::floats::narrowed,
        launch::{
            geometry::{Divisor, divisor},
            operand::{bind_tensor, new_tensor, vec4_width},
            teams::{Dispatch, Spread, dispatch},
        },
    },
};

#[derive(CubeLaunch, CubeType)]
pub(super) struct Epilogue<F: Float> {
    bias: ComptimeOption<Box<[F]>>,
    residual: ComptimeOption<Box<[F]>>,
    /// The outputs of a row.
    pub cols: usize,
    #[cube(comptime)]
    activation: Option<Activation>,
    /// The sums that make one output: 2 if it is gated.
    #[cube(comptime)]
    pub sums: usize,
    /// CubeCL hashes an option's contents but not whether it has any, so its cache on disk would take
    /// a bias alone for a residual alone.
    #[cube(comptime)]
    _has_bias: bool,
}

/// The tensors of `fused` must be dense.
pub(super) fn bind<F: Float>(fused: &Fused<TensorHandle>, weight_rows: usize) -> EpilogueLaunch<F> {
    let [bias, residual] =
        [&fused.bias, &fused.residual].map(|tensor| tensor.as_ref().map(bind_tensor));
    let sums = fused.sums_per_output();
    let (cols, has_bias) = (weight_rows / sums, bias.is_some());
    EpilogueLaunch::new(bias.into(), residual.into(), cols, fused.activation, sums, has_bias)
}

#[cube]
impl<F: Float> Epilogue<F> {
    /// The output at `row` and `col`. `up` is the second sum of a gated layer, and otherwise
    /// unused.
    pub fn apply(&self, sum: f32, up: f32, row: usize, col: usize) -> f32 {
        let mut value = self.biased(sum, col);
        if comptime![self.activation.is_some()] {
            value = activated(value, comptime![self.activation.unwrap()]);
        }
        if comptime![self.sums == 2] {
            value *= self.biased(up, self.cols + col);
        }
        #[comptime]
        match &self.residual {
            ComptimeOption::Some(residual) => {
                value + f32::cast_from(residual[row * self.cols + col])
            }
            ComptimeOption::None => value,
        }
    }

    fn biased(&self, sum: f32, index: usize) -> f32 {
        #[comptime]
        match &self.bias {
            ComptimeOption::Some(bias) => sum + f32::cast_from(bias[index]),
            ComptimeOption::None => sum,
        }
    }
}

#[cube]
fn activated(x: f32, #[comptime] activation: Activation) -> f32 {
    match comptime![activation] {
        Activation::Relu => select(x < 0.0f32, 0.0f32, x),
        Activation::Silu => x * sigmoid(x),
        Activation::Gelu => 0.5f32 * x * (1.0f32 + Erf::erf(x * std::f32::consts::FRAC_1_SQRT_2)),
        Activation::GeluTanh => {
            let slope = comptime![(8.0 / std::f32::consts::PI).sqrt()];
            x * sigmoid(slope * x * fma(0.044715f32 * x, x, 1.0f32))
        }
    }
}

/// The clamp keeps `exp` finite, because a shader may assume that it is.
#[cube]
fn sigmoid(x: f32) -> f32 {
    1.0f32 / (1.0f32 + (-x).min(80.0f32).exp())
}

#[cube(launch_unchecked)]
fn finish_sums<S: Float, F: Float, N: Size>(
    layers: &[Vector<S, N>],
    epilogue: &Epilogue<F>,
    output: &mut [Vector<F, N>],
    spread: Spread,
    row_vectors: Divisor,
    count: usize,
    #[define(S, F)] _types: [ElemType; 2],
) {
    let (width, index) = (N::value().comptime(), spread.item_or_last(0usize, 0usize));
    let (row, vector) = row_vectors.div_mod(index);
    let first = row * row_vectors.value * epilogue.sums + vector;
    let (mut sums, mut ups) = (Vector::<f32, N>::new(0.0f32), Vector::<f32, N>::new(0.0f32));
    for layer in 0..count {
        let at = layer * spread.count * epilogue.sums + first;
        sums += Vector::cast_from(layers[at]);
        if comptime![epilogue.sums == 2] {
            ups += Vector::cast_from(layers[at + row_vectors.value]);
        }
    }
    #[unroll]
    for i in 0..width {
        sums.insert(i, epilogue.apply(sums.extract(i), ups.extract(i), row, vector * width + i));
    }
    output[index] = narrowed::<F, N>(sums);
}

/// The epilogue as a launch of its own, on a GPU. `multiply` gets the product without it, and writes
/// `count` layers of partial sums in `f32`.
pub(super) fn after(product: Product<'_>, count: usize, multiply: impl FnOnce(Product<'_>)) {
    let Product { client, batch, fused, output, .. } = product;
    let (weight_rows, width) = (batch.outputs, vec4_width(output));
    let shape = [count, batch.output_rows(), weight_rows];
    let layers = &new_tensor(client, &shape, FloatKind::F32.into());
    multiply(Product { fused: &Fused::default(), output: layers, ..product });
    let Dispatch { cubes, units, spread } =
        dispatch(client, output.shape().num_elements() / width, 1);
    // SAFETY: each unit reads its own place in each layer, and writes that place of the output.
    unsafe {
        finish_sums::launch_unchecked(
            client,
            cubes,
            units,
            width,
            bind_tensor(layers),
            bind(fused, weight_rows),
            bind_tensor(output),
            spread,
            divisor(weight_rows / fused.sums_per_output() / width),
            count,
            [layers.dtype, output.dtype],
        );
    }
}
