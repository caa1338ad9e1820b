//! Each window's hidden states, or their gradients, between two blocks.

use burn::tensor::{DType, Device, Tensor, TensorData};
use half::{bf16, slice::HalfFloatSliceExt};

use crate::{
    Checkpoint, Error, Result, Stored,
    algorithms::{download, upload},
    burn_shims::readback::ReadBack,
};

/// They are always rounded to `bf16`, so a run that reads them from disk equals one that does not.
#[derive(Default)]
pub(super) struct States(pub Checkpoint);

impl States {
    /// `[1, tokens, width]`.
    pub fn get(&self, window: usize, device: &Device) -> Result<Tensor<3>> {
        let name = window.to_string();
        match converts_bf16(device).then(|| self.0.read(&name)).transpose()? {
            Some(Stored::Plain(data)) if data.shape().len() == 3 => {
                Ok(Tensor::<3>::from_data(data, (device, DType::BF16)).cast(DType::F32))
            }
            _ => read(&self.0, &name, device),
        }
    }

    pub fn insert(&mut self, window: usize, state: State) -> Result<()> {
        self.0.insert(&window.to_string(), Stored::Plain(state.0))
    }
}

/// One window's, on the host.
pub(super) struct State(TensorData);

impl State {
    pub fn of(values: Tensor<3>) -> Result<Self> {
        let (shape, values) = (values.dims(), values.without_autodiff());
        let data = if converts_bf16(&values.device()) {
            values.cast(DType::BF16).read_data()?
        } else {
            let mut rounded = vec![bf16::ZERO; shape.iter().product()];
            rounded.convert_from_f32_slice(&download(values)?);
            TensorData::new(rounded, shape)
        };
        let rounded = data.as_slice::<bf16>().map_err(Error::device)?;
        let is_finite = rounded.iter().fold(true, |all, value| all & value.is_finite());
        if is_finite { Ok(Self(data)) } else { Err(Error::NonFiniteActivations) }
    }
}

/// Whether the device can take that work off the host.
#[cfg_attr(not(feature = "cube"), expect(unused_variables))]
fn converts_bf16(device: &Device) -> bool {
    #[cfg(feature = "cube")]
    if device.identity().is_some_and(|identity| identity.physical.is_some()) {
        return device.supports_dtype(DType::BF16);
    }
    false
}

/// A tensor of `D` axes, in `f32`.
pub(super) fn read<const D: usize>(
    file: &Checkpoint,
    name: &str,
    device: &Device,
) -> Result<Tensor<D>> {
    let shape = file.info(name)?.shape.try_into().map_err(|shape| {
        Error::malformed("its shape", format!("{D} axes"), format!("{shape:?}")).of_tensor(name)
    })?;
    Ok(upload(file.decoder(name)?.all()?.into_owned(), shape, device))
}
