//! Which positions of a batch are padding, in whatever shape a layer sees them.

use std::cell::RefCell;

use burn::tensor::{Bool, Tensor, TensorData};

use crate::{Result, burn_shims::readback::ReadBack};

thread_local! {
    /// That of the batch which observers are being shown on this thread.
    static OBSERVED: RefCell<Option<Padding>> = const { RefCell::new(None) };
}

#[derive(Debug, Clone)]
pub(crate) struct Padding {
    pub shape: Vec<usize>,
    is_padding: Vec<bool>,
}

impl Padding {
    pub fn new<const D: usize>(mask: Tensor<D, Bool>) -> Result<Self> {
        let shape = mask.dims().to_vec();
        let is_padding = match shape.contains(&0) {
            true => Vec::new(),
            false => mask.read_data()?.iter::<bool>().collect(),
        };
        Ok(Self { shape, is_padding })
    }

    pub fn is_all(&self) -> bool {
        !self.is_padding.contains(&false)
    }

    /// A flag for each position of a tensor that has these `axes` beside its channels. It is `None`
    /// if they are not the mask's axes, those flattened into one, or its samples alone.
    pub fn flags(&self, axes: &[usize]) -> Option<Vec<bool>> {
        let (count, samples) = (axes.iter().product::<usize>(), self.shape[0]);
        if let Some(strides) = self.strides(axes) {
            let flag = |mut index: usize| {
                let mut at = 0;
                for (size, stride) in axes.iter().zip(&strides).rev() {
                    (at, index) = (at + index % size * stride, index / size);
                }
                self.is_padding[at]
            };
            Some((0..count).map(flag).collect())
        } else if axes.first() == Some(&self.is_padding.len()) {
            Some((0..count).map(|index| self.is_padding[index / (count / axes[0])]).collect())
        } else if axes.first() == Some(&samples) && count == samples {
            let by_sample = self.is_padding.chunks(self.is_padding.len() / samples);
            Some(by_sample.map(|flags| !flags.contains(&false)).collect())
        } else {
            None
        }
    }

    /// How far each axis steps in the mask, if each of the mask's axes has one of its size.
    fn strides(&self, axes: &[usize]) -> Option<Vec<usize>> {
        let (mut strides, mut stride) = (vec![0; axes.len()], self.is_padding.len());
        for &size in self.shape.iter().filter(|&&size| size > 1) {
            stride /= size;
            let axis = (0..axes.len()).find(|&axis| axes[axis] == size && strides[axis] == 0)?;
            strides[axis] = stride;
        }
        Some(strides)
    }

    /// Runs `work` with observers that leave `padding` out.
    pub fn observing<T>(padding: Option<&Self>, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<Padding>);

        impl Drop for Restore {
            fn drop(&mut self) {
                OBSERVED.set(self.0.take());
            }
        }

        let _restore = Restore(OBSERVED.replace(padding.cloned()));
        work()
    }
}

/// `values` with NaN, which observers ignore, in the place of the padding. `channels` is an axis.
pub(super) fn hidden<const D: usize>(values: &Tensor<D>, channels: usize) -> Option<Tensor<D>> {
    let (mut shape, mut axes) = (values.dims(), values.dims().to_vec());
    axes.remove(channels);
    let flags = OBSERVED.with_borrow(|padding| padding.as_ref()?.flags(&axes))?;
    shape[channels] = 1;
    let mask = Tensor::<D, Bool>::from_data(TensorData::new(flags, shape), &values.device());
    Some(values.clone().mask_fill(mask.expand(values.dims()), f32::NAN))
}
