//! What must hold before an operation is queued.

use burn::{
    backend::DispatchDevice,
    tensor::{DType, Device, Int, Tensor},
};
use cubequant::{Layout, Scheme, W8A8Layer, reference};

#[cfg(feature = "flex")]
use crate::burn_shims::readback::ReadBack;
use crate::{Error, Result};

/// A device that has our kernels.
pub(crate) enum Target {
    #[cfg(feature = "cube")]
    Cube(cubecl::client::Client),
    #[cfg(feature = "flex")]
    Flex,
}

impl Target {
    /// Also checks that the device can hold a packed tensor in `layout`.
    #[cfg_attr(not(feature = "cube"), expect(unused_variables))]
    pub fn new(device: &Device, layout: &Layout) -> Result<Self> {
        #[cfg(not(feature = "autodiff"))]
        if device.is_autodiff() {
            let reason = "burn-cubequant was built without its `autodiff` feature".into();
            return Err(Error::Unavailable { backend: "autodiff".into(), reason });
        }
        match device.clone().without_autodiff().as_dispatch() {
            #[cfg(feature = "cube")]
            DispatchDevice::Cube(device) => {
                let client = device.client();
                crate::burn_shims::capture_mode::relax(device);
                cubequant::device::check_forced_strategy()?;
                cubequant::device::check_layout(&client, layout)?;
                Ok(Self::Cube(client))
            }
            #[cfg(feature = "flex")]
            DispatchDevice::Flex(_) => Ok(Self::Flex),
            #[allow(unreachable_patterns, reason = "it depends on Burn's features")]
            other => Err(Error::Unavailable {
                backend: format!("{other:?}"),
                reason: "burn-cubequant was built without kernels for it".into(),
            }),
        }
    }

    #[cfg_attr(not(feature = "cube"), expect(unused_variables))]
    pub fn floats(&self, tensor: &'static str, shape: &[usize], dtype: DType) -> Result<()> {
        if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16 | DType::F64) {
            return Err(unsupported(tensor, "f32, f16, bf16 or f64", dtype));
        }
        match self {
            #[cfg(feature = "cube")]
            Self::Cube(client) => {
                let dtype = super::cube::element(dtype);
                Ok(cubequant::device::check_floats(client, tensor, shape, dtype)?)
            }
            #[cfg(feature = "flex")]
            Self::Flex => Ok(()),
        }
    }

    #[cfg_attr(not(feature = "cube"), expect(unused_variables))]
    pub fn w8a8(&self, layer: &W8A8Layer) -> Result<()> {
        #[cfg(feature = "cube")]
        #[allow(irrefutable_let_patterns, reason = "it depends on the features")]
        if let Self::Cube(client) = self {
            cubequant::device::check_w8a8(client, layer)?;
        }
        Ok(())
    }

    /// Whether its matmul can round each row of the input to `scheme` itself.
    #[cfg_attr(not(feature = "cube"), expect(unused_variables))]
    pub fn rounds_inputs(&self, scheme: &Scheme) -> bool {
        match self {
            #[cfg(feature = "cube")]
            Self::Cube(client) => cubequant::device::rounds_inputs(client, scheme),
            #[cfg(feature = "flex")]
            Self::Flex => false,
        }
    }

    /// Their values are checked only on the host, where reading them costs no wait.
    #[cfg_attr(not(feature = "flex"), expect(unused_variables))]
    pub fn indices<const D: usize>(&self, indices: &Tensor<D, Int>, rows: usize) -> Result<()> {
        if indices.dtype().size() < 4 {
            return Err(unsupported("indices", "integers of 32 or 64 bits", indices.dtype()));
        }
        #[cfg(feature = "flex")]
        if matches!(self, Self::Flex) {
            let (tensor, max) = ("indices", rows as i64 - 1);
            let values = indices.clone().read_vec::<i64>()?;
            if let Some(index) = values.iter().position(|value| !(0..=max).contains(value)) {
                let value = values[index];
                return Err(cubequant::Error::out_of_range(tensor, index, value, (0, max)).into());
            }
        }
        Ok(())
    }
}

fn unsupported(tensor: &'static str, expected: &str, dtype: DType) -> Error {
    cubequant::Error::unsupported_type(tensor, expected, dtype.name()).into()
}

/// The layout of `input` under `scheme`, once its device is known to take both.
pub(crate) fn layout<const D: usize>(input: &Tensor<D>, scheme: &Scheme) -> Result<Layout> {
    let layout = Layout::new(scheme, &input.dims())?;
    Target::new(&input.device(), &layout)?.floats("input", &input.dims(), input.dtype())?;
    Ok(layout)
}

pub(crate) fn same_device(tensor: &'static str, actual: Device, expected: Device) -> Result<()> {
    let [actual, expected] = [actual, expected].map(Device::without_autodiff);
    if actual == expected {
        return Ok(());
    }
    let (expected, actual) = (format!("{expected:?}"), format!("{actual:?}"));
    Err(Error::WrongDevice { tensor, expected, actual })
}

pub(crate) fn length(tensor: &'static str, expected: usize, actual: usize) -> Result<()> {
    if expected == actual {
        Ok(())
    } else {
        Err(cubequant::Error::length(tensor, expected, actual).into())
    }
}

pub(crate) fn index(name: &'static str, index: usize, count: usize) -> Result<()> {
    if index < count {
        return Ok(());
    }
    let value = i64::try_from(index).unwrap_or(i64::MAX);
    Err(cubequant::Error::out_of_range(name, 0, value, (0, count as i64 - 1)).into())
}

/// Whether the device's kernels are the host's.
#[cfg_attr(not(feature = "cube"), expect(unused_variables))]
pub(crate) fn is_host(device: &Device) -> bool {
    #[cfg(feature = "cube")]
    if device.identity().is_some() {
        return false;
    }
    true
}

/// Checks that stock layers can run packed weights on a device that fuses.
#[cfg_attr(not(feature = "cube"), expect(unused_variables))]
pub(crate) fn ensure_fuser(device: &Device) -> Result<()> {
    #[cfg(feature = "cube")]
    if !is_host(device) {
        crate::burn_shims::fuser::ensure_registered()?;
    }
    Ok(())
}

/// Refuses a tensor with this smallest and largest value if its scheme rounds all of it to zero. The
/// two are a cheap first test, so `is_all_zero` is asked only if they fail it.
pub(crate) fn underflow(
    scheme: &Scheme,
    ends: [f32; 2],
    is_all_zero: impl FnOnce() -> Result<bool>,
) -> Result<()> {
    let peak = ends[0].abs().max(ends[1].abs());
    // With as many axes as any scheme names.
    let layout = Layout::new(scheme, &[1, 1, 1, 1, 1, 1, 1, 2])?;
    let rounded = reference::fake_quantize(&ends, &layout, None)?;
    if peak > 0.0 && rounded == [0.0; 2] && is_all_zero()? {
        let actual = format!("none above {peak:e} in size, which `{scheme}` rounds to zero");
        return Err(Error::setting("its values", "some that its scheme can hold", actual));
    }
    Ok(())
}
