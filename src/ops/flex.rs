//! The operations on Flex, through the host's kernels, which work in `f32`.

use burn::{
    backend::{
        Backend, TensorMetadata, backend_extension,
        ops::{FloatTensorOps, IntTensorOps},
        tensor::FloatTensor,
    },
    tensor::{Bytes, DType, FloatDType, IntDType},
};
use burn_flex::{Flex, FlexTensor};
use cubequant::{
    AttentionInput, AttentionLayer, ExpertsLayer, Host, Layout, Packed, W8A8Layer, reference,
};

use super::{
    Attended, AttentionOps, Buffers, CHECKED, CacheBuffers, ExpertsOps, FusedOps, Gradients,
    OptionalFloats, PackedOps, Product, Qparams,
};
use crate::burn_shims::decoded_weights;

/// Row-major `f32` values, copied only if the tensor is not that already.
struct Floats(FlexTensor);

impl Floats {
    fn new(tensor: FlexTensor) -> Self {
        let tensor = Flex::float_cast(tensor, FloatDType::F32);
        Self(if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() })
    }

    fn values(&self) -> &[f32] {
        self.0.as_slice().unwrap_or_default()
    }
}

fn integers(tensor: FlexTensor) -> Vec<i64> {
    Flex::int_cast(tensor, IntDType::I64).to_contiguous().as_slice().unwrap_or_default().to_vec()
}

fn matmul_host(rounds_input: bool) -> Host {
    if rounds_input { Host::new().with_int8_inputs() } else { Host::new() }
}

fn words(tensor: &FlexTensor) -> &[u32] {
    bytemuck::cast_slice(tensor.storage::<i32>())
}

fn from_words(mut words: Vec<u32>) -> FlexTensor {
    words.resize(words.len().max(1), 0);
    let layout = burn_flex::Layout::contiguous([words.len()].into());
    FlexTensor::new(Bytes::from_elems(words), layout, DType::I32)
}

fn borrow(packed: &Buffers<Flex>, layout: Layout) -> Packed<&[u32]> {
    Packed::from_words(layout, words(&packed.codes), words(&packed.params)).expect(CHECKED)
}

/// Flex copies a buffer first unless this is its only owner.
fn borrow_mut(packed: &mut Buffers<Flex>, layout: Layout) -> Packed<&mut [u32]> {
    let [codes, params] = [&mut packed.codes, &mut packed.params]
        .map(|words| bytemuck::cast_slice_mut(words.storage_mut::<i32>()));
    Packed::from_words(layout, codes, params).expect(CHECKED)
}

fn output(shape: &[usize], dtype: DType, values: cubequant::Result<Vec<f32>>) -> FlexTensor {
    let bytes = Bytes::from_elems(values.expect(CHECKED));
    let layout = burn_flex::Layout::contiguous(shape.to_vec().into());
    Flex::float_cast(FlexTensor::new(bytes, layout, DType::F32), dtype.into())
}

impl PackedOps for Flex {
    fn packed_choose_qparams(input: FlexTensor, layout: Layout) -> FlexTensor {
        from_words(Host::new().choose_qparams(Floats::new(input).values(), &layout).expect(CHECKED))
    }

    fn packed_qparams_from_range(min: FlexTensor, max: FlexTensor, layout: Layout) -> FlexTensor {
        let (min, max) = (Floats::new(min), Floats::new(max));
        from_words(
            reference::params_from_range(min.values(), max.values(), &layout).expect(CHECKED),
        )
    }

    fn packed_quantize(input: FlexTensor, qparams: Qparams<Self>, layout: Layout) -> Buffers<Self> {
        let (input, params) = (Floats::new(input), qparams.given());
        let packed = Host::new().quantize(input.values(), &layout, params.as_ref().map(words));
        let (codes, params) = packed.expect(CHECKED).into_words();
        Buffers { codes: from_words(codes), params: from_words(params) }
    }

    fn packed_fake_quantize(
        input: FlexTensor,
        qparams: Qparams<Self>,
        layout: Layout,
    ) -> FlexTensor {
        let (dtype, input, params) = (input.dtype(), Floats::new(input), qparams.given());
        let values = Host::new().fake_quantize(input.values(), &layout, params.as_ref().map(words));
        output(layout.shape(), dtype, values)
    }

    fn packed_gradient(
        input: FlexTensor,
        upstream: FlexTensor,
        qparams: Qparams<Self>,
        layout: Layout,
    ) -> FlexTensor {
        let (dtype, [input, upstream], params) =
            (input.dtype(), [input, upstream].map(Floats::new), qparams.given());
        let values = Host::new().gradient(
            input.values(),
            upstream.values(),
            &layout,
            params.as_ref().map(words),
        );
        output(layout.shape(), dtype, values)
    }

    fn packed_from_floats(floats: FlexTensor, layout: Layout) -> FlexTensor {
        from_words(
            reference::params_from_floats(Floats::new(floats).values(), &layout).expect(CHECKED),
        )
    }

    fn packed_to_floats(params: FlexTensor, layout: Layout) -> FlexTensor {
        let floats = reference::params_to_floats(words(&params), &layout);
        output(&[layout.param_floats().expect(CHECKED)], DType::F32, floats)
    }

    fn packed_learned_gradients(
        input: FlexTensor,
        upstream: FlexTensor,
        params: FlexTensor,
        layout: Layout,
        factor: f32,
    ) -> Gradients<Self> {
        let (dtype, [input, upstream]) = (input.dtype(), [input, upstream].map(Floats::new));
        let both = Host::new().learned_gradients(
            input.values(),
            upstream.values(),
            &layout,
            words(&params),
            factor,
        );
        let [passed, floats] = both.expect(CHECKED);
        Gradients {
            input: output(layout.shape(), dtype, Ok(passed)),
            floats: output(&[floats.len()], DType::F32, Ok(floats)),
        }
    }

    fn packed_ranges(input: FlexTensor, layout: Layout) -> FlexTensor {
        let ends = Host::new().ranges(Floats::new(input).values(), &layout).expect(CHECKED);
        output(&[ends.len()], DType::F32, Ok(ends))
    }

    fn packed_histogram(input: FlexTensor, range: FlexTensor) -> FlexTensor {
        let range = Floats::new(range).values().try_into().expect(CHECKED);
        from_words(Host::new().histogram(Floats::new(input).values(), range))
    }

    fn packed_w8a8(
        input: Buffers<Self>,
        weight: Buffers<Self>,
        bias: OptionalFloats<Self>,
        layer: W8A8Layer,
        dtype: DType,
    ) -> FlexTensor {
        let [input_layout, weight_layout] = layer.layouts().map(Layout::clone);
        let (operands, bias) = (
            [&borrow(&input, input_layout), &borrow(&weight, weight_layout)],
            bias.values().map(Floats::new),
        );
        let values = Host::new().w8a8(&layer, operands, bias.as_ref().map_or(&[], Floats::values));
        output(&layer.output_shape(), dtype, values)
    }

    fn packed_dequantize(packed: Buffers<Self>, layout: Layout, dtype: DType) -> FlexTensor {
        let packed = borrow(&packed, layout);
        output(packed.layout().shape(), dtype, Ok(Host::new().dequantize(&packed)))
    }

    fn packed_gather(
        packed: Buffers<Self>,
        indices: FlexTensor,
        layout: Layout,
        dtype: DType,
    ) -> FlexTensor {
        let shape = layout.gather_shape(&indices.shape()).expect(CHECKED);
        output(&shape, dtype, Host::new().gather(&borrow(&packed, layout), &integers(indices)))
    }

    fn packed_matmul(input: FlexTensor, weight: Buffers<Self>, layout: Layout) -> FlexTensor {
        let shape = layout.matmul_shape(&input.shape()).expect(CHECKED);
        let rows = shape[..shape.len() - 1].iter().product();
        let (dtype, input, weight) = (input.dtype(), Floats::new(input), borrow(&weight, layout));
        output(&shape, dtype, Host::new().matmul(input.values(), rows, &weight))
    }
}

impl FusedOps for Flex {
    fn packed_fused(
        input: FlexTensor,
        weight: Buffers<Self>,
        gain: OptionalFloats<Self>,
        bias: OptionalFloats<Self>,
        residual: OptionalFloats<Self>,
        product: Product,
    ) -> FlexTensor {
        let shape = product.fused_ops.output_shape(&product.layout, &input.shape()).expect(CHECKED);
        let rows = shape[..shape.len() - 1].iter().product();
        let floats = [gain, bias, residual].map(|tensor| tensor.values().map(Floats::new));
        let [gain, bias, residual] =
            floats.each_ref().map(|floats| floats.as_ref().map(Floats::values));
        let fused = product.with(gain, bias, residual);
        let host = matmul_host(product.rounds_input);
        let (dtype, input, weight) =
            (input.dtype(), Floats::new(input), borrow(&weight, product.layout));
        output(&shape, dtype, host.fused_matmul(input.values(), rows, &weight, &fused))
    }
}

impl ExpertsOps for Flex {
    fn packed_experts(
        input: FlexTensor,
        ids: FlexTensor,
        weight: Buffers<Self>,
        layer: ExpertsLayer,
        rounds_input: bool,
    ) -> FlexTensor {
        let (dtype, input, weight) =
            (input.dtype(), Floats::new(input), borrow(&weight, layer.layout().clone()));
        let products = matmul_host(rounds_input).matmul_experts(
            &layer,
            input.values(),
            &integers(ids),
            &weight,
        );
        output(&layer.output_shape(), dtype, products)
    }

    fn packed_experts_gradient(
        upstream: FlexTensor,
        ids: FlexTensor,
        weight: Buffers<Self>,
        layer: ExpertsLayer,
    ) -> FlexTensor {
        let (dtype, upstream, weight) =
            (upstream.dtype(), Floats::new(upstream), borrow(&weight, layer.layout().clone()));
        let ([.., outputs], [.., inputs]) = (layer.output_shape(), layer.gradient_shape());
        let multiply = |upstream: Vec<f32>, expert| {
            let upstream = output(&[upstream.len() / outputs, outputs], DType::F32, Ok(upstream));
            let expert = output(&[outputs, inputs], DType::F32, Ok(expert));
            Floats::new(Self::float_matmul(upstream, expert)).values().to_vec()
        };
        let gradient = Host::new().experts_gradient(
            &layer,
            upstream.values(),
            &integers(ids),
            &weight,
            multiply,
        );
        output(&layer.gradient_shape(), dtype, gradient)
    }
}

#[backend_extension(Flex)]
pub(crate) trait FlexOps: Backend {
    /// Decodes a model's weight to `f32`, with the outputs of each input side by side. Flex would copy
    /// a `Linear`'s weight that is laid out in any other way.
    fn packed_weight_by_inputs(
        #[extension_type] packed: Buffers<Self>,
        layout: Layout,
        token: u64,
    ) -> FloatTensor<Self>;
}

impl FlexOps for Flex {
    fn packed_weight_by_inputs(packed: Buffers<Self>, layout: Layout, token: u64) -> FlexTensor {
        let (shape, packed) = ([layout.shape()[1], layout.shape()[0]], borrow(&packed, layout));
        let decode = |floats: &mut [f32]| {
            Host::new().dequantize_transposed_into(&packed, floats).expect(CHECKED)
        };
        decoded_weights::get(token, shape.into(), decode).transpose(0, 1)
    }
}

impl AttentionOps for Flex {
    fn packed_attend(
        projected: FlexTensor,
        positions: FlexTensor,
        rotary_table: OptionalFloats<Self>,
        mut cache: CacheBuffers<Self>,
        layer: AttentionLayer,
    ) -> Attended<Self> {
        let (dtype, projected) = (projected.dtype(), Floats::new(projected));
        let rotary_table = rotary_table.values().map(Floats::new);
        let input = AttentionInput {
            projected: projected.values(),
            positions: positions.storage::<i32>(),
            rotary_table: rotary_table.as_ref().map(Floats::values),
        };
        let [key_layout, value_layout] = layer.cache.layouts().clone();
        let packed = &mut [
            borrow_mut(&mut cache.keys, key_layout),
            borrow_mut(&mut cache.values, value_layout),
        ];
        let mixed = Host::new().attend(&layer, &input, packed);
        Attended { output: output(&layer.output_shape(), dtype, mixed), cache }
    }
}
