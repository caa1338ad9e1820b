//! The operations on Flex, through the host's kernels, which work in `f32`.

use burn::{
    backend::{
        TensorMetadata,
        ops::{FloatTensorOps, IntTensorOps},
    },
    tensor::{Bytes, DType, FloatDType, IntDType},
};
use burn_flex::{Flex, FlexTensor};
use cubequant::{Host, Layout, Packed, reference};

use super::{Buffers, CHECKED, PackedOps, Source};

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

fn output(shape: &[usize], dtype: DType, values: cubequant::Result<Vec<f32>>) -> FlexTensor {
    let bytes = Bytes::from_elems(values.expect(CHECKED));
    let layout = burn_flex::Layout::contiguous(shape.to_vec().into());
    Flex::float_cast(FlexTensor::new(bytes, layout, DType::F32), dtype.into())
}

type Elementwise = fn(Host, &[f32], &Layout, Option<&[u32]>) -> cubequant::Result<Vec<f32>>;

fn map(
    kernel: Elementwise,
    input: FlexTensor,
    source: Source<Flex>,
    layout: &Layout,
) -> FlexTensor {
    let (dtype, input, params) = (input.dtype(), Floats::new(input), source.given());
    let values = kernel(Host::new(), input.values(), layout, params.as_ref().map(words));
    output(layout.shape(), dtype, values)
}

impl PackedOps for Flex {
    fn packed_fit(input: FlexTensor, layout: Layout) -> FlexTensor {
        from_words(Host::new().fit(Floats::new(input).values(), &layout).expect(CHECKED))
    }

    fn packed_fit_range(min: FlexTensor, max: FlexTensor, layout: Layout) -> FlexTensor {
        let (min, max) = (Floats::new(min), Floats::new(max));
        from_words(
            reference::params_from_range(min.values(), max.values(), &layout).expect(CHECKED),
        )
    }

    fn packed_quantize(input: FlexTensor, source: Source<Self>, layout: Layout) -> Buffers<Self> {
        let (input, params) = (Floats::new(input), source.given());
        let packed = Host::new().quantize(input.values(), &layout, params.as_ref().map(words));
        let (codes, params) = packed.expect(CHECKED).into_words();
        Buffers { codes: from_words(codes), params: from_words(params) }
    }

    fn packed_fake_quantize(input: FlexTensor, source: Source<Self>, layout: Layout) -> FlexTensor {
        map(Host::fake_quantize, input, source, &layout)
    }

    fn packed_saturation(input: FlexTensor, source: Source<Self>, layout: Layout) -> FlexTensor {
        map(Host::saturation, input, source, &layout)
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
        let indices = Self::int_cast(indices, IntDType::I64).to_contiguous();
        let (packed, indices) = (borrow(&packed, layout), indices.as_slice().unwrap_or_default());
        output(&shape, dtype, Host::new().gather(&packed, indices))
    }

    fn packed_matmul(input: FlexTensor, weight: Buffers<Self>, layout: Layout) -> FlexTensor {
        let shape = layout.matmul_shape(&input.shape()).expect(CHECKED);
        let rows = shape[..shape.len() - 1].iter().product();
        let (dtype, input, weight) = (input.dtype(), Floats::new(input), borrow(&weight, layout));
        output(&shape, dtype, Host::new().matmul(input.values(), rows, &weight))
    }
}
