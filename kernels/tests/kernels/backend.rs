//! One interface over the host's kernels and the devices'.

use cubecl::{
    features::Plane,
    ir::{FloatKind, IntKind},
    prelude::*,
    std::tensor::TensorHandle,
};
use cubequant::{Host, Layout, Packed, Result, device};
use half::{bf16, f16};
use rstest_reuse::template;

use crate::data::{Input, Storage};

#[template]
#[rstest::rstest]
#[case::host(Backend::Host)]
#[cfg_attr(feature = "wgpu", case::wgpu(Backend::Wgpu))]
#[cfg_attr(feature = "cpu", case::cpu(Backend::Cpu))]
#[cfg_attr(feature = "cuda", ignore = "needs an NVIDIA GPU", case::cuda(Backend::Cuda))]
pub fn backends(#[case] backend: Backend) {}

/// For a list of cases that each compile a kernel. By default, software devices [`sample`] it.
#[template]
#[rstest::rstest]
#[case::host(Backend::Host, 1)]
#[cfg_attr(feature = "wgpu", case::wgpu_sample(Backend::Wgpu, 5))]
#[cfg_attr(feature = "cpu", case::cpu_sample(Backend::Cpu, 5))]
#[cfg_attr(feature = "wgpu", ignore = "slow in software", case::wgpu(Backend::Wgpu, 1))]
#[cfg_attr(feature = "cpu", ignore = "slow in software", case::cpu(Backend::Cpu, 1))]
#[cfg_attr(feature = "cuda", ignore = "needs an NVIDIA GPU", case::cuda(Backend::Cuda, 1))]
pub fn sweeps(#[case] backend: Backend, #[case] stride: usize) {}

/// Every `stride`th case. `CUBEQUANT_SAMPLE` says where to start, so that five runs take them all.
pub fn sample<T>(cases: impl IntoIterator<Item = T>, stride: usize) -> impl Iterator<Item = T> {
    let first: usize = std::env::var("CUBEQUANT_SAMPLE")
        .map_or(0, |first| first.parse().expect("CUBEQUANT_SAMPLE must be a whole number"));
    cases.into_iter().skip(first % stride).step_by(stride)
}

/// For tests that take minutes on a software device.
#[template]
#[rstest::rstest]
#[case::host(Backend::Host)]
#[cfg_attr(feature = "wgpu", ignore = "slow in software", case::wgpu(Backend::Wgpu))]
#[cfg_attr(feature = "cpu", ignore = "slow in software", case::cpu(Backend::Cpu))]
#[cfg_attr(feature = "cuda", ignore = "needs an NVIDIA GPU", case::cuda(Backend::Cuda))]
pub fn slow_backends(#[case] backend: Backend) {}

#[cfg(any(feature = "wgpu", feature = "cpu", feature = "cuda"))]
#[template]
#[rstest::rstest]
#[cfg_attr(feature = "wgpu", case::wgpu(Backend::Wgpu))]
#[cfg_attr(feature = "cpu", case::cpu(Backend::Cpu))]
#[cfg_attr(feature = "cuda", ignore = "needs an NVIDIA GPU", case::cuda(Backend::Cuda))]
pub fn devices(#[case] backend: Backend) {}

#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(dead_code, reason = "features choose the cases")]
pub enum Backend {
    Host,
    Wgpu,
    Cpu,
    Cuda,
}

impl Backend {
    pub fn client(self) -> Client {
        let device = match self {
            Self::Host => panic!("the host has no client"),
            Self::Wgpu => cubecl::Device::wgpu(cubecl::device::WgpuDeviceKind::DefaultDevice),
            Self::Cpu => cubecl::Device::cpu(),
            Self::Cuda => cubecl::Device::cuda(0),
        };
        let client = device.expect("the tests need this device").client();
        if self == Self::Wgpu && std::env::var_os("CUBEQUANT_PLANES").is_some() {
            let has_planes = client.features().plane.contains(Plane::Ops)
                && client.properties().hardware.plane_size_min > 1;
            assert!(has_planes, "CUBEQUANT_PLANES is set, and the wgpu device has no planes");
        }
        client
    }

    /// The host has one for each instruction set.
    pub fn executors(self) -> Vec<Executor> {
        match self {
            Self::Host => Host::all().into_iter().map(Executor::Host).collect(),
            _ => vec![Executor::Device(self.client())],
        }
    }
}

pub enum Executor {
    Host(Host),
    Device(Client),
}

impl Executor {
    /// The float types that it takes.
    pub fn dtypes(&self) -> Vec<FloatKind> {
        let Self::Device(client) = self else { return vec![FloatKind::F32] };
        let has = |&kind: &FloatKind| device::check_floats(client, "", &[], kind.into()).is_ok();
        [FloatKind::F32, FloatKind::F16, FloatKind::BF16, FloatKind::F64]
            .into_iter()
            .filter(has)
            .collect()
    }

    /// The type in whose precision it may multiply this many rows of `dtype`.
    pub fn precision(&self, dtype: FloatKind, rows: usize) -> FloatKind {
        let is_hopper = matches!(self, Self::Device(client) if client.properties().identity.fingerprint == "ptx_sm90");
        if is_hopper && dtype == FloatKind::F32 && rows > 16 { FloatKind::TF32 } else { dtype }
    }

    pub fn choose_qparams(&self, input: &Input, layout: &Layout) -> Vec<u32> {
        match self {
            Self::Host(host) => host.choose_qparams(&input.values, layout).unwrap(),
            Self::Device(client) => {
                let params =
                    device::choose_qparams(client, &upload(client, input), layout).unwrap();
                bytemuck::pod_collect_to_vec(
                    &client.read_one(params).unwrap()[..4 * layout.param_words()],
                )
            }
        }
    }

    pub fn quantize(&self, input: &Input, layout: &Layout, params: Option<&[u32]>) -> Packed {
        match self {
            Self::Host(host) => host.quantize(&input.values, layout, params).unwrap(),
            Self::Device(client) => {
                let params = params.map(|words| device::upload_words(client, words));
                let packed =
                    device::quantize(client, &upload(client, input), layout, params.as_ref());
                device::download(client, &packed.unwrap()).unwrap()
            }
        }
    }

    /// Fake-quant, and its gradient.
    pub fn fake_quantize(
        &self,
        [input, upstream]: [&Input; 2],
        layout: &Layout,
        params: Option<&[u32]>,
    ) -> [Vec<f32>; 2] {
        match self {
            Self::Host(host) => [
                host.fake_quantize(&input.values, layout, params),
                host.gradient(&input.values, &upstream.values, layout, params),
            ]
            .map(Result::unwrap),
            Self::Device(client) => {
                let params = params.map(|words| device::upload_words(client, words));
                let [input, upstream] = [input, upstream].map(|own| upload(client, own));
                [
                    device::fake_quantize(client, &input, layout, params.as_ref()),
                    device::gradient(client, &input, &upstream, layout, params.as_ref()),
                ]
                .map(|output| read(client, &output.unwrap()))
            }
        }
    }

    pub fn dequantize(&self, packed: &Packed, dtype: FloatKind) -> Vec<f32> {
        match self {
            Self::Host(host) => {
                // No test expects this value, so an unwritten element shows.
                let mut output = vec![-12345.678; packed.layout().shape().iter().product()];
                host.dequantize_into(packed, &mut output).unwrap();
                assert_eq!(output, host.dequantize(packed));
                output
            }
            Self::Device(client) => {
                let packed = device::upload(client, packed).unwrap();
                read(client, &device::dequantize(client, &packed, dtype.into()).unwrap())
            }
        }
    }

    pub fn gather(&self, packed: &Packed, rows: &[i32]) -> Vec<f32> {
        match self {
            Self::Host(host) => {
                let rows: Vec<i64> = rows.iter().map(|&row| row.into()).collect();
                host.gather(packed, &rows).unwrap()
            }
            Self::Device(client) => {
                let buffer = device::upload_words(client, bytemuck::cast_slice(rows));
                let rows = TensorHandle::new_contiguous([rows.len()], buffer, IntKind::I32.into());
                let packed = device::upload(client, packed).unwrap();
                read(
                    client,
                    &device::gather(client, &packed, &rows, FloatKind::F32.into()).unwrap(),
                )
            }
        }
    }

    /// Returns all of `output` afterwards.
    pub fn matvec_into(&self, input: &[f32], weight: &Packed, output: &[f32]) -> Result<Vec<f32>> {
        let mut output = output.to_vec();
        match self {
            Self::Host(host) => host.matvec_into(input, weight, &mut output).map(|()| output),
            Self::Device(client) => {
                let [x, y] =
                    [input, &output].map(|v| device::upload_words(client, bytemuck::cast_slice(v)));
                device::matvec_into(
                    client,
                    &x,
                    &device::upload(client, weight)?,
                    &y,
                    FloatKind::F32.into(),
                )?;
                Ok(bytemuck::pod_collect_to_vec(&client.read_one(y).unwrap()))
            }
        }
    }

    pub fn matmul(&self, input: &Input, weight: &Packed) -> Vec<f32> {
        match self {
            Self::Host(host) => {
                let rows = input.shape[..input.shape.len() - 1].iter().product::<usize>();
                host.matmul(&input.values, rows, weight).unwrap()
            }
            Self::Device(client) => {
                let weight = device::upload(client, weight).unwrap();
                read(client, &device::matmul(client, &upload(client, input), &weight).unwrap())
            }
        }
    }
}

/// What a gap between strided elements holds. It would wreck any range that included it.
pub const GAP: f32 = 30_720.0;

pub fn upload(client: &Client, input: &Input) -> TensorHandle {
    let shape = &input.shape;
    let mut order: Vec<_> = (0..shape.len()).rev().collect();
    let (mut stride, padding) = match input.storage {
        Storage::Dense | Storage::Transposed => (1, 0),
        Storage::Pitched => (1, 8),
        Storage::Sliced => (2, 3),
    };
    if input.storage == Storage::Transposed {
        order.reverse();
    }
    let mut strides = vec![0; shape.len()];
    for axis in order {
        strides[axis] = stride;
        stride = stride * shape[axis] + padding;
    }
    let mut values = vec![GAP; stride.next_multiple_of(4) + 4];
    for (mut index, &value) in input.values.iter().enumerate() {
        let mut offset = 0;
        for (size, stride) in shape.iter().zip(&strides).rev() {
            offset += index % size * stride;
            index /= size;
        }
        values[offset] = value;
    }
    fn convert<T: bytemuck::Pod>(values: &[f32], to: impl Fn(f32) -> T) -> Vec<u32> {
        bytemuck::pod_collect_to_vec(&values.iter().copied().map(to).collect::<Vec<_>>())
    }
    let words = match input.dtype {
        FloatKind::F16 => convert(&values, f16::from_f32),
        FloatKind::BF16 => convert(&values, bf16::from_f32),
        FloatKind::F64 => convert(&values, f64::from),
        _ => convert(&values, |value| value),
    };
    let buffer = device::upload_words(client, &words);
    TensorHandle::new(buffer, shape.clone(), strides, ElemType::Float(input.dtype))
}

/// Reads a tensor whose rows are dense or padded.
pub fn read(client: &Client, tensor: &TensorHandle) -> Vec<f32> {
    fn convert<T: bytemuck::Pod>(bytes: &[u8], from: impl Fn(T) -> f32) -> Vec<f32> {
        bytemuck::pod_collect_to_vec(bytes).into_iter().map(from).collect()
    }
    let bytes = client.read_one(tensor.handle.clone()).unwrap();
    let (size, cols) = (tensor.dtype.size(), tensor.shape().last().map_or(1, |&cols| cols.max(1)));
    let pitch = tensor.strides().iter().rev().nth(1).map_or(cols, |&pitch| pitch.max(1));
    let rows = bytes.chunks(pitch * size).take(tensor.shape().num_elements() / cols);
    let bytes: &[u8] = &rows.flat_map(|row| &row[..cols * size]).copied().collect::<Vec<_>>();
    match tensor.dtype {
        ElemType::Float(FloatKind::F16) => convert(bytes, f16::to_f32),
        ElemType::Float(FloatKind::BF16) => convert(bytes, bf16::to_f32),
        ElemType::Float(FloatKind::F64) => convert(bytes, |value: f64| value as f32),
        _ => convert(bytes, |value: f32| value),
    }
}
