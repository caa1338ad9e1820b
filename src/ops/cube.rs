//! The operations on CubeCL's runtimes.

use burn::{
    backend::cubecl::{dtype_to_storage_type, elem_type_to_dtype},
    tensor::DType,
};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use cubecl::{Device, client::Client, ir::ElemType, server::Handle, std::tensor::TensorHandle};
use cubequant::{AttentionInput, AttentionLayer, ExpertsLayer, Layout, Packed, W8A8Layer, device};

use super::{
    Attended, AttentionOps, Buffers, CHECKED, CacheBuffers, ExpertsOps, FusedOps, GptqOps,
    Gradients, OptionalFloats, PackedOps, Product, Qparams,
};
use crate::burn_shims::fuser::PackedKernels;

pub(super) fn element(dtype: DType) -> ElemType {
    dtype_to_storage_type(dtype)
}

/// Where an operation's outputs go.
struct Outputs {
    client: Client,
    device: Device,
}

impl Outputs {
    fn of(tensor: &CubeTensor) -> Self {
        Self { client: tensor.client.clone(), device: tensor.device.clone() }
    }

    fn words(&self, handle: Handle, count: usize) -> CubeTensor {
        let (client, device) = (self.client.clone(), self.device.clone());
        CubeTensor::new_contiguous(client, device, [count.max(1)].into(), handle, DType::I32)
    }

    fn tensor(&self, output: cubequant::Result<TensorHandle>) -> CubeTensor {
        let TensorHandle { handle, metadata, dtype, .. } = output.unwrap_or_else(|error| match error {
            // A stock `forward` has no way to return it.
            cubequant::Error::TooLarge { .. } => panic!(
                "{error}. Call a layer with so large a weight by `qforward`, or if it is the result \
                 that is too large, use a smaller batch"
            ),
            _ => panic!("{CHECKED}: {error}"),
        });
        let (client, device) = (self.client.clone(), self.device.clone());
        CubeTensor::new(client, handle, *metadata, device, elem_type_to_dtype(dtype))
    }
}

fn into_packed(
    Buffers { codes, params }: Buffers<CubeBackend>,
    layout: Layout,
) -> (Outputs, Packed<Handle>) {
    (Outputs::of(&codes), Packed::from_words(layout, codes.handle, params.handle).expect(CHECKED))
}

fn handle(qparams: Qparams<CubeBackend>) -> Option<Handle> {
    qparams.given().map(|params| params.handle)
}

impl PackedOps for CubeBackend {
    fn packed_choose_qparams(input: CubeTensor, layout: Layout) -> CubeTensor {
        let out = Outputs::of(&input);
        let params = device::choose_qparams(&out.client, &input.into(), &layout);
        out.words(params.expect(CHECKED), layout.param_words())
    }

    fn packed_qparams_from_range(min: CubeTensor, max: CubeTensor, layout: Layout) -> CubeTensor {
        let out = Outputs::of(&min);
        let params = device::params_from_range(&out.client, &min.into(), &max.into(), &layout);
        out.words(params.expect(CHECKED), layout.param_words())
    }

    fn packed_quantize(input: CubeTensor, qparams: Qparams<Self>, layout: Layout) -> Buffers<Self> {
        let out = Outputs::of(&input);
        let packed =
            device::quantize(&out.client, &input.into(), &layout, handle(qparams).as_ref());
        let (codes, params) = packed.expect(CHECKED).into_words();
        Buffers {
            codes: out.words(codes, layout.code_words()),
            params: out.words(params, layout.param_words()),
        }
    }

    fn packed_fake_quantize(
        input: CubeTensor,
        qparams: Qparams<Self>,
        layout: Layout,
    ) -> CubeTensor {
        let (out, params) = (Outputs::of(&input), handle(qparams));
        let output = device::fake_quantize(&out.client, &input.into(), &layout, params.as_ref());
        out.tensor(output)
    }

    fn packed_gradient(
        input: CubeTensor,
        upstream: CubeTensor,
        qparams: Qparams<Self>,
        layout: Layout,
    ) -> CubeTensor {
        let (out, params) = (Outputs::of(&input), handle(qparams));
        out.tensor(device::gradient(
            &out.client,
            &input.into(),
            &upstream.into(),
            &layout,
            params.as_ref(),
        ))
    }

    fn packed_from_floats(floats: CubeTensor, layout: Layout) -> CubeTensor {
        let out = Outputs::of(&floats);
        let params = device::params_from_floats(&out.client, &floats.into(), &layout);
        out.words(params.expect(CHECKED), layout.param_words())
    }

    fn packed_to_floats(params: CubeTensor, layout: Layout) -> CubeTensor {
        let out = Outputs::of(&params);
        out.tensor(device::params_to_floats(&out.client, &params.handle, &layout))
    }

    fn packed_learned_gradients(
        input: CubeTensor,
        upstream: CubeTensor,
        params: CubeTensor,
        layout: Layout,
        factor: f32,
    ) -> Gradients<Self> {
        let (out, input, upstream) = (Outputs::of(&input), input.into(), upstream.into());
        let both = device::learned_gradients(
            &out.client,
            &input,
            &upstream,
            &layout,
            &params.handle,
            factor,
        );
        let [input, floats] = both.expect(CHECKED).map(|gradient| out.tensor(Ok(gradient)));
        Gradients { input, floats }
    }

    fn packed_ranges(input: CubeTensor, layout: Layout) -> CubeTensor {
        let out = Outputs::of(&input);
        out.tensor(device::ranges(&out.client, &input.into(), &layout))
    }

    fn packed_histogram(input: CubeTensor, range: CubeTensor) -> CubeTensor {
        let out = Outputs::of(&input);
        out.tensor(device::histogram(&out.client, &input.into(), &range.into()))
    }

    fn packed_w8a8(
        input: Buffers<Self>,
        weight: Buffers<Self>,
        bias: OptionalFloats<Self>,
        layer: W8A8Layer,
        dtype: DType,
    ) -> CubeTensor {
        let [input_layout, weight_layout] = layer.layouts().map(Layout::clone);
        let ((out, input), (_, weight)) =
            (into_packed(input, input_layout), into_packed(weight, weight_layout));
        let bias = bias.values().map(TensorHandle::from);
        out.tensor(device::w8a8(
            &out.client,
            &layer,
            [&input, &weight],
            bias.as_ref(),
            element(dtype),
        ))
    }

    fn packed_dequantize(packed: Buffers<Self>, layout: Layout, dtype: DType) -> CubeTensor {
        let (out, packed) = into_packed(packed, layout);
        let output = device::dequantize(&out.client, &packed, element(dtype));
        out.tensor(output)
    }

    fn packed_gather(
        packed: Buffers<Self>,
        indices: CubeTensor,
        layout: Layout,
        dtype: DType,
    ) -> CubeTensor {
        let (out, packed) = into_packed(packed, layout);
        let output = device::gather(&out.client, &packed, &indices.into(), element(dtype));
        out.tensor(output)
    }

    fn packed_matmul(input: CubeTensor, weight: Buffers<Self>, layout: Layout) -> CubeTensor {
        let (out, weight) = into_packed(weight, layout);
        let output = device::matmul(&out.client, &input.into(), &weight);
        out.tensor(output)
    }
}

impl PackedKernels for CubeBackend {
    fn matmul(input: CubeTensor, [codes, params]: [CubeTensor; 2], layout: Layout) -> CubeTensor {
        Self::packed_matmul(input, Buffers { codes, params }, layout)
    }

    fn gather(
        [codes, params]: [CubeTensor; 2],
        indices: CubeTensor,
        layout: Layout,
        dtype: DType,
    ) -> CubeTensor {
        Self::packed_gather(Buffers { codes, params }, indices, layout, dtype)
    }
}

impl FusedOps for CubeBackend {
    fn packed_fused(
        input: CubeTensor,
        weight: Buffers<Self>,
        gain: OptionalFloats<Self>,
        bias: OptionalFloats<Self>,
        residual: OptionalFloats<Self>,
        product: Product,
    ) -> CubeTensor {
        let (out, weight) = into_packed(weight, product.layout.clone());
        let fused =
            product.with(gain.values(), bias.values(), residual.values()).map(TensorHandle::from);
        let scheme = product.input_scheme.as_ref();
        out.tensor(device::rounded_matmul(&out.client, &input.into(), scheme, &weight, &fused))
    }
}

impl ExpertsOps for CubeBackend {
    fn packed_experts(
        input: CubeTensor,
        ids: CubeTensor,
        weight: Buffers<Self>,
        layer: ExpertsLayer,
        _: bool,
    ) -> CubeTensor {
        let (out, weight) = into_packed(weight, layer.layout().clone());
        out.tensor(device::matmul_experts(&out.client, &layer, &input.into(), &ids.into(), &weight))
    }

    fn packed_experts_gradient(
        upstream: CubeTensor,
        ids: CubeTensor,
        weight: Buffers<Self>,
        layer: ExpertsLayer,
    ) -> CubeTensor {
        let (out, weight) = into_packed(weight, layer.layout().clone());
        out.tensor(device::experts_gradient(
            &out.client,
            &layer,
            &upstream.into(),
            &ids.into(),
            &weight,
        ))
    }
}

impl GptqOps for CubeBackend {
    fn factor_panel(matrix: CubeTensor, damping: f32) -> CubeTensor {
        let out = Outputs::of(&matrix);
        out.tensor(device::factor_panel(&out.client, &matrix.into(), damping))
    }

    fn round_panel(
        values: CubeTensor,
        terms: CubeTensor,
        upper: CubeTensor,
        columns: CubeTensor,
        grid: Buffers<Self>,
        layout: Layout,
        first_row: usize,
    ) -> CubeTensor {
        let ((out, grid), floats) =
            (into_packed(grid, layout), [upper, values, terms].map(TensorHandle::from));
        let both =
            device::round_panel(&out.client, &grid, first_row, &columns.into(), floats.each_ref());
        out.tensor(both)
    }
}

impl AttentionOps for CubeBackend {
    fn packed_attend(
        projected: CubeTensor,
        positions: CubeTensor,
        rotary_table: OptionalFloats<Self>,
        cache: CacheBuffers<Self>,
        layer: AttentionLayer,
    ) -> Attended<Self> {
        let [key_layout, value_layout] = layer.cache.layouts().clone();
        let (out, keys) = into_packed(cache.keys.clone(), key_layout);
        let (_, values) = into_packed(cache.values.clone(), value_layout);
        let input = AttentionInput {
            projected: projected.into(),
            positions: positions.into(),
            rotary_table: rotary_table.values().map(TensorHandle::from),
        };
        let output = out.tensor(device::attend(&out.client, &layer, &input, &[keys, values]));
        Attended { output, cache }
    }
}
