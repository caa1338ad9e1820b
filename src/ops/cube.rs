//! The operations on CubeCL's runtimes.

use burn::{
    backend::cubecl::{dtype_to_storage_type, elem_type_to_dtype},
    tensor::DType,
};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use cubecl::{Device, client::Client, ir::ElemType, server::Handle, std::tensor::TensorHandle};
use cubequant::{Layout, Packed, device};

use super::{Buffers, CHECKED, PackedOps, Source};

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

    fn floats(self, output: cubequant::Result<TensorHandle>) -> CubeTensor {
        let TensorHandle { handle, metadata, dtype, .. } = output.expect(CHECKED);
        CubeTensor::new(self.client, handle, *metadata, self.device, elem_type_to_dtype(dtype))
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
        home.floats(output)
    }

    fn packed_saturation(input: CubeTensor, source: Source<Self>, layout: Layout) -> CubeTensor {
        let (home, params) = (Home::of(&input), handle(source));
        let output = device::saturation(&home.client, &input.into(), &layout, params.as_ref());
        home.floats(output)
    }

    fn packed_dequantize(packed: Buffers<Self>, layout: Layout, dtype: DType) -> CubeTensor {
        let (home, packed) = unwrap(packed, layout);
        let output = device::dequantize(&home.client, &packed, element(dtype));
        home.floats(output)
    }

    fn packed_gather(
        packed: Buffers<Self>,
        indices: CubeTensor,
        layout: Layout,
        dtype: DType,
    ) -> CubeTensor {
        let (home, packed) = unwrap(packed, layout);
        let output = device::gather(&home.client, &packed, &indices.into(), element(dtype));
        home.floats(output)
    }

    fn packed_matmul(input: CubeTensor, weight: Buffers<Self>, layout: Layout) -> CubeTensor {
        let (home, weight) = unwrap(weight, layout);
        let output = device::matmul(&home.client, &input.into(), &weight);
        home.floats(output)
    }
}
