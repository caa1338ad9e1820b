//! Each window's hidden states, or their gradients, between two blocks.

use burn::tensor::{Device, Tensor, TensorData};
use half::{bf16, slice::HalfFloatSliceExt};

use crate::{
    Checkpoint, Error, Result, Stored,
    algorithms::{download, upload},
};

/// They are always rounded to `bf16`, so a run that reads them from disk equals one that does not.
#[derive(Default)]
pub(super) struct States(pub Checkpoint);

impl States {
    /// `[1, tokens, width]`.
    pub fn get(&self, window: usize, device: &Device) -> Result<Tensor<3>> {
        read(&self.0, &window.to_string(), device)
    }

    pub fn insert(&mut self, window: usize, state: State) -> Result<()> {
        self.0.insert(&window.to_string(), Stored::Plain(state.0))
    }
}

/// One window's, on the host.
pub(super) struct State(TensorData);

impl State {
    pub fn of(values: Tensor<3>) -> Result<Self> {
        let (shape, values) = (values.dims(), download(values.without_autodiff())?);
        if !values.iter().fold(true, |all, value| all & value.is_finite()) {
            return Err(Error::NonFiniteActivations);
        }
        let mut rounded = vec![bf16::ZERO; values.len()];
        rounded.convert_from_f32_slice(&values);
        Ok(Self(TensorData::new(rounded, shape)))
    }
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
