//! The operations on CubeCL's runtimes.

use burn::{
    backend::cubecl::{dtype_to_storage_type, elem_type_to_dtype},
    tensor::DType,
};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use cubecl::{Device, client::Client, ir::ElemType, server::Handle, std::tensor::TensorHandle};
use cubequant::{AttentionInput, AttentionLayer, Fused, IntegerLayer, Layout, Packed, device};

use super::{
    Attended, AttentionOps, Buffers, CHECKED, CacheBuffers, FusedOps, Gradients, OptionalFloats,
    PackedOps, Source,
};
use crate::burn_shims::fuser::PackedKernels;

pub(super) fn element(dtype: DType) -> ElemType {
    dtype_to_storage_type(dtype)
}

/// Where an operation's outputs go.
struct Home {
    client: Client,
    device: Device,
}

impl Home {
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
        CubeTensor::new(
            self.client.clone(),
            handle,
            *metadata,
            self.device.clone(),
            elem_type_to_dtype(dtype),
        )
    }
}

fn unwrap(
    Buffers { codes, params }: Buffers<CubeBackend>,
    layout: Layout,
) -> (Home, Packed<Handle>) {
    (Home::of(&codes), Packed::from_words(layout, codes.handle, params.handle).expect(CHECKED))
}

fn handle(source: Source<CubeBackend>) -> Option<Handle> {
    source.given().map(|params| params.handle)
}

impl PackedOps for CubeBackend {
    fn packed_fit(input: CubeTensor, layout: Layout) -> CubeTensor {
        let home = Home::of(&input);
        let params = device::fit(&home.client, &input.into(), &layout);
        home.words(params.expect(CHECKED), layout.param_words())
    }

    fn packed_fit_range(min: CubeTensor, max: CubeTensor, layout: Layout) -> CubeTensor {
        let home = Home::of(&min);
        let params = device::params_from_range(&home.client, &min.into(), &max.into(), &layout);
        home.words(params.expect(CHECKED), layout.param_words())
    }

    fn packed_quantize(input: CubeTensor, source: Source<Self>, layout: Layout) -> Buffers<Self> {
        let home = Home::of(&input);
        let packed =
            device::quantize(&home.client, &input.into(), &layout, handle(source).as_ref());
        let (codes, params) = packed.expect(CHECKED).into_words();
        Buffers {
            codes: home.words(codes, layout.code_words()),
            params: home.words(params, layout.param_words()),
        }
    }

    fn packed_fake_quantize(input: CubeTensor, source: Source<Self>, layout: Layout) -> CubeTensor {
        let (home, params) = (Home::of(&input), handle(source));
        let output = device::fake_quantize(&home.client, &input.into(), &layout, params.as_ref());
        home.tensor(output)
    }

    fn packed_gradient(
        input: CubeTensor,
        upstream: CubeTensor,
        source: Source<Self>,
        layout: Layout,
    ) -> CubeTensor {
        let (home, params) = (Home::of(&input), handle(source));
        home.tensor(device::gradient(
            &home.client,
            &input.into(),
            &upstream.into(),
            &layout,
            params.as_ref(),
        ))
    }

    fn packed_from_floats(floats: CubeTensor, layout: Layout) -> CubeTensor {
        let home = Home::of(&floats);
        let params = device::params_from_floats(&home.client, &floats.into(), &layout);
        home.words(params.expect(CHECKED), layout.param_words())
    }

    fn packed_to_floats(params: CubeTensor, layout: Layout) -> CubeTensor {
        let home = Home::of(&params);
        home.tensor(device::params_to_floats(&home.client, &params.handle, &layout))
    }

    fn packed_learned_gradients(
        input: CubeTensor,
        upstream: CubeTensor,
        params: CubeTensor,
        layout: Layout,
        factor: f32,
    ) -> Gradients<Self> {
        let (home, input, upstream) = (Home::of(&input), input.into(), upstream.into());
        let both = device::learned_gradients(
            &home.client,
            &input,
            &upstream,
            &layout,
            &params.handle,
            factor,
        );
        let [input, floats] = both.expect(CHECKED).map(|own| home.tensor(Ok(own)));
        Gradients { input, floats }
    }

    fn packed_ranges(input: CubeTensor, layout: Layout) -> CubeTensor {
        let home = Home::of(&input);
        home.tensor(device::ranges(&home.client, &input.into(), &layout))
    }

    fn packed_histogram(input: CubeTensor, range: CubeTensor) -> CubeTensor {
        let home = Home::of(&input);
        home.tensor(device::histogram(&home.client, &input.into(), &range.into()))
    }

    fn packed_integer(
        input: Buffers<Self>,
        weight: Buffers<Self>,
        bias: OptionalFloats<Self>,
        layer: IntegerLayer,
        dtype: DType,
    ) -> CubeTensor {
        let [input_layout, weight_layout] = layer.layouts().map(Layout::clone);
        let ((home, input), (_, weight)) =
            (unwrap(input, input_layout), unwrap(weight, weight_layout));
        let bias = bias.values().map(TensorHandle::from);
        home.tensor(device::integer_layer(
            &home.client,
            &layer,
            [&input, &weight],
            bias.as_ref(),
            element(dtype),
        ))
    }

    fn packed_dequantize(packed: Buffers<Self>, layout: Layout, dtype: DType) -> CubeTensor {
        let (home, packed) = unwrap(packed, layout);
        let output = device::dequantize(&home.client, &packed, element(dtype));
        home.tensor(output)
    }

    fn packed_gather(
        packed: Buffers<Self>,
        indices: CubeTensor,
        layout: Layout,
        dtype: DType,
    ) -> CubeTensor {
        let (home, packed) = unwrap(packed, layout);
        let output = device::gather(&home.client, &packed, &indices.into(), element(dtype));
        home.tensor(output)
    }

    fn packed_matmul(input: CubeTensor, weight: Buffers<Self>, layout: Layout) -> CubeTensor {
        let (home, weight) = unwrap(weight, layout);
        let output = device::matmul(&home.client, &input.into(), &weight);
        home.tensor(output)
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
        layout: Layout,
        steps: Fused<()>,
    ) -> CubeTensor {
        let (home, weight) = unwrap(weight, layout);
        let [gain, bias, residual] =
            [gain, bias, residual].map(|tensor| tensor.values().map(TensorHandle::from));
        let Fused { norm, activation, is_gated, .. } = steps;
        let norm = gain.zip(norm.map(|((), epsilon)| epsilon));
        let fused = Fused { norm, bias, activation, is_gated, residual };
        home.tensor(device::fused_matmul(&home.client, &input.into(), &weight, &fused))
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
        let (home, keys) = unwrap(cache.keys.clone(), key_layout);
        let (_, values) = unwrap(cache.values.clone(), value_layout);
        let input = AttentionInput {
            projected: projected.into(),
            positions: positions.into(),
            rotary_table: rotary_table.values().map(TensorHandle::from),
        };
        let output = home.tensor(device::attend(&home.client, &layer, &input, &[keys, values]));
        Attended { output, cache }
    }
}
