//! Rotary position embeddings, as a table that attention looks positions up in.

use burn::{
    module::Module,
    tensor::{DType, Device, Tensor, TensorData},
};
use cubequant::{RotaryPairs, RotaryShape};

use crate::{Error, Result};

/// A rotary position embedding (RoPE), which [`Attention`](super::Attention) applies to queries and
/// keys at the positions that the cache gives them.
///
/// ```
/// # use burn::prelude::*;
/// use burn_cubequant::{Attention, Rotary, RotaryPairs};
/// let rotary = Rotary::new(64, 10_000.0, RotaryPairs::Halves, 2048, &Device::flex())?;
/// let attention = Attention::new().with_rotary(&rotary).with_window(512);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct Rotary {
    pub(crate) table: Tensor<3>,
    #[module(skip)]
    pub(crate) pairs: RotaryPairs,
}

impl Rotary {
    /// The usual embedding, which rotates the first `dims` values of a head, for a cache of up to
    /// `capacity` tokens. Pair `i` rotates by `theta^(-2i / dims)` for each position.
    ///
    /// # Errors
    ///
    /// Those of [`from_frequencies`](Self::from_frequencies).
    pub fn new(
        dims: usize,
        theta: f64,
        pairs: RotaryPairs,
        capacity: usize,
        device: &Device,
    ) -> Result<Self> {
        check_size(dims, capacity)?;
        let frequency = |pair| theta.powf(-2.0 * pair as f64 / dims as f64);
        let frequencies: Vec<_> = (0..dims / 2).map(frequency).collect();
        Self::from_frequencies(&frequencies, pairs, capacity, device)
    }

    /// The same from each pair's angle for one position, in radians, as for a scaled embedding.
    ///
    /// # Errors
    ///
    /// [`Error::Setting`] unless the angles are finite, they rotate a multiple of 8 values up to 256,
    /// and the capacity is from 1 to 2^22.
    pub fn from_frequencies(
        frequencies: &[f64],
        pairs: RotaryPairs,
        capacity: usize,
        device: &Device,
    ) -> Result<Self> {
        let shape = RotaryShape { dims: 2 * frequencies.len(), pairs };
        check_size(shape.dims, capacity)?;
        if let Some(frequency) = frequencies.iter().find(|frequency| !frequency.is_finite()) {
            let actual = frequency.to_string();
            return Err(Error::setting("rotary frequencies", "finite values", actual));
        }
        let table = TensorData::new(shape.table(frequencies, capacity), [capacity, 2, shape.dims]);
        let table = Tensor::from_data(table, (&device.clone().without_autodiff(), DType::F32));
        Ok(Self { table, pairs })
    }
}

fn check_size(dims: usize, capacity: usize) -> Result<()> {
    if !(8..=256).contains(&dims) || !dims.is_multiple_of(8) {
        return Err(Error::setting("rotary dims", "a multiple of 8 up to 256", dims.to_string()));
    }
    if !(1..=1 << 22).contains(&capacity) {
        return Err(Error::setting("rotary capacity", "1 to 4,194,304", capacity.to_string()));
    }
    Ok(())
}
