// What the model's `forward` calls. This text is copied into each generated file, so that a program
// needs burn-onnx only while it builds.

use burn::{
    module::{Initializer, Module, Param},
    nn::{Embedding, EmbeddingConfig, Linear, LinearConfig},
    tensor::{Device, Int, Tensor, activation::gelu},
};
use burn_cubequant::{Activation, BackendKind, FusedLinear, Params, Scales, prelude::*};

/// A layer with an `id` shares its weight with the others of that id.
pub fn new_linear(shape: [usize; 2], has_bias: bool, id: Option<u64>, device: &Device) -> Linear {
    let mut layer = LinearConfig::new(shape[1], shape[0]).with_bias(has_bias).init(device);
    layer.weight.id = id.map_or(layer.weight.id, Into::into);
    layer
}

pub fn new_table(shape: [usize; 2], id: Option<u64>, device: &Device) -> Embedding {
    let mut table = EmbeddingConfig::new(shape[0], shape[1]).init(device);
    table.weight.id = id.map_or(table.weight.id, Into::into);
    table
}

/// A linear layer whose weight is also a table.
#[derive(Module, Debug)]
pub struct TiedHead {
    table: Embedding,
    bias: Option<Param<Tensor<1>>>,
}

impl TiedHead {
    pub fn new(shape: [usize; 2], has_bias: bool, id: Option<u64>, device: &Device) -> Self {
        let bias = has_bias.then(|| Initializer::Zeros.init([shape[0]], device));
        Self { table: new_table(shape, id, device), bias }
    }

    pub fn forward<const D: usize>(&self, input: Tensor<D>, has_gelu: bool) -> Tensor<D> {
        let product = self.table.qlogits(input);
        let output = self.bias.iter().fold(product, |sum, bias| sum + bias.val().unsqueeze());
        if has_gelu { gelu(output) } else { output }
    }
}

pub fn linear<const D: usize>(layer: &Linear, input: Tensor<D>, has_gelu: bool) -> Tensor<D> {
    let fused = FusedLinear::new(&[layer]).expect("one layer has no other to differ from");
    if has_gelu { fused.with_activation(Activation::Gelu) } else { fused }.forward(input)
}

/// `Gather` of rows, where a negative id counts from the end. A scalar id comes with one axis.
pub fn lookup<const D: usize, const E: usize>(table: &Embedding, ids: Tensor<D, Int>) -> Tensor<E> {
    let ([rows, width], id_shape) = (table.weight.dims(), ids.dims());
    let shape: [usize; E] =
        std::array::from_fn(|axis| if axis + 1 < E { id_shape[axis] } else { width });
    let ids = ids.flatten::<1>(0, D - 1).unsqueeze::<2>();
    let ids = ids.clone().mask_where(ids.clone().lower_elem(0), ids + rows as i64);
    table.qforward(ids).reshape(shape)
}

/// `QuantizeLinear` and then `DequantizeLinear`. `steps` is the range of a code less its zero point.
pub fn fake_quantize<const D: usize>(input: Tensor<D>, scale: f32, steps: [f32; 2]) -> Tensor<D> {
    // Flex does not fuse operations, so there our kernel does these four in one pass.
    let in_one_pass = || {
        let device = BackendKind::Flex.device().ok().filter(|flex| *flex == input.device())?;
        let scheme =
            Scheme::unsigned((steps[1] - steps[0] + 1.0).log2().round() as u8).build().ok()?;
        let params = Params::new([scale]).with_zero_points([-steps[0] as i32]);
        let scales = Scales::new(&scheme, input.dims(), &params, &device).ok()?;
        input.clone().fake_quantize_with(&scales).ok()
    };
    in_one_pass().unwrap_or_else(|| (input / scale).round().clamp(steps[0], steps[1]) * scale)
}

/// `DynamicQuantizeLinear` and then `DequantizeLinear`.
pub fn fake_quantize_dynamic<const D: usize>(input: Tensor<D>) -> Tensor<D> {
    let rounded = "uint8".parse().map_err(Into::into).and_then(|uint8| input.fake_quantize(&uint8));
    rounded.unwrap_or_else(|error| panic!("DynamicQuantizeLinear: {error}"))
}

pub fn layer_norm<const D: usize>(
    input: Tensor<D>,
    gain: Tensor<1>,
    bias: Tensor<1>,
    epsilon: f32,
) -> Tensor<D> {
    burn::tensor::module::layer_norm(input, gain, Some(bias), epsilon.into())
}
