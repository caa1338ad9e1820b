//! A change of basis for a layer's inputs, which its weight undoes.
//!
//! The inputs are divided by `scales` and the weight's columns multiplied by them. Both are then
//! multiplied, in blocks, by a Hadamard matrix, which is its own inverse.

use burn::tensor::{DType, Device, Tensor};
use cubequant::Scheme;

use super::{download, upload};
use crate::{Error, QuantizeTensor, Result, recipe::LARGEST_ROTATION};

/// The default changes nothing.
#[derive(Debug, Clone, Default)]
pub(crate) struct Transform {
    pub scales: Option<Tensor<1>>,
    pub rotation: Option<Tensor<2>>,
}

/// The same in a file, with the rotation's block size.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct HostTransform {
    pub scales: Option<Vec<f32>>,
    pub rotation: Option<usize>,
}

/// Sylvester's matrix, scaled to keep lengths.
fn hadamard(row: usize, col: usize, block_size: usize) -> f32 {
    let size = (block_size as f32).sqrt().recip();
    if (row & col).count_ones().is_multiple_of(2) { size } else { -size }
}

impl Transform {
    pub fn rotating(block_size: usize, device: &Device) -> Self {
        HostTransform { scales: None, rotation: Some(block_size) }.to_device(device)
    }

    pub fn to_host(&self) -> Result<HostTransform> {
        let rotation = self.rotation.as_ref().map(|matrix| matrix.dims()[0]);
        Ok(HostTransform { scales: self.scales.clone().map(download).transpose()?, rotation })
    }

    pub fn moved(self, device: &Device) -> Self {
        let rotation = self.rotation.map(|matrix| matrix.to_device(device));
        Self { scales: self.scales.map(|scales| scales.to_device(device)), rotation }
    }

    /// What it adds to a file.
    pub fn bytes(&self) -> usize {
        self.scales.as_ref().map_or(0, |scales| 4 * scales.dims()[0])
    }

    /// Takes inputs into the new basis. In these three, `axis` runs over the inputs.
    pub fn input<const D: usize>(&self, values: Tensor<D>, axis: usize) -> Tensor<D> {
        self.along(values, axis, |rows| self.rotated(self.scaled(rows, Tensor::div)))
    }

    /// Takes a weight there.
    pub fn store<const D: usize>(&self, values: Tensor<D>, axis: usize) -> Tensor<D> {
        self.along(values, axis, |rows| self.rotated(self.scaled(rows, Tensor::mul)))
    }

    /// Takes a weight back.
    pub fn restore<const D: usize>(&self, values: Tensor<D>, axis: usize) -> Tensor<D> {
        self.along(values, axis, |rows| self.scaled(self.rotated(rows), Tensor::div))
    }

    /// What rounding to nearest in the new basis adds to a matrix.
    pub fn errors(&self, weight: &Tensor<2>, scheme: &Scheme) -> Result<Tensor<2>> {
        let stored = self.store(weight.clone(), 1);
        Ok(self.restore(stored.clone().fake_quantize(scheme)? - stored, 1))
    }

    fn along<const D: usize>(
        &self,
        values: Tensor<D>,
        axis: usize,
        change: impl FnOnce(Tensor<2>) -> Tensor<2>,
    ) -> Tensor<D> {
        if (self.scales.is_none() && self.rotation.is_none()) || values.dims().contains(&0) {
            return values;
        }
        let swapped =
            |values: Tensor<D>| if axis == D - 1 { values } else { values.swap_dims(axis, D - 1) };
        let (dtype, values) = (values.dtype(), swapped(values));
        let shape = values.dims();
        let rows = values.cast(DType::F32).reshape([shape[..D - 1].iter().product(), shape[D - 1]]);
        swapped(change(rows).reshape(shape).cast(dtype))
    }

    fn scaled(&self, rows: Tensor<2>, by: fn(Tensor<2>, Tensor<2>) -> Tensor<2>) -> Tensor<2> {
        self.scales.iter().fold(rows, |rows, scales| by(rows, scales.clone().unsqueeze()))
    }

    fn rotated(&self, rows: Tensor<2>) -> Tensor<2> {
        let Some(rotation) = self.rotation.clone() else { return rows };
        let (shape, block_size) = (rows.dims(), rotation.dims()[0]);
        rows.reshape([shape[0] * shape[1] / block_size, block_size]).matmul(rotation).reshape(shape)
    }
}

impl HostTransform {
    /// Checks one that came from outside, for a weight of this shape.
    pub fn checked(self, shape: &[usize]) -> Result<Self> {
        let cols = if let &[_, cols] = shape { cols } else { 0 };
        let divides = |block_size: &usize| {
            cols > 0
                && block_size.is_power_of_two()
                && *block_size <= LARGEST_ROTATION
                && cols.is_multiple_of(*block_size)
        };
        if let Some(block_size) = self.rotation.filter(|block_size| !divides(block_size)) {
            let expected = format!(
                "a power of two up to {LARGEST_ROTATION} that divides the rows of {shape:?}"
            );
            return Err(Error::malformed("its rotation", expected, block_size.to_string()));
        }
        let are_valid = |scales: &Vec<f32>| {
            cols > 0 && scales.len() == cols && scales.iter().all(|scale| scale.is_normal())
        };
        if !self.scales.iter().all(are_valid) {
            let expected = format!("a finite one, not zero, for each column of {shape:?}");
            return Err(Error::malformed("its input scales", expected, "others"));
        }
        Ok(self)
    }

    pub fn to_device(&self, device: &Device) -> Transform {
        let device = &device.clone().without_autodiff();
        let rotation = self.rotation.map(|block_size| {
            let entries = (0..block_size * block_size)
                .map(|at| hadamard(at / block_size, at % block_size, block_size));
            upload(entries.collect(), [block_size; 2], device)
        });
        let scales =
            self.scales.as_ref().map(|scales| upload(scales.clone(), [scales.len()], device));
        Transform { scales, rotation }
    }

    /// [`Transform::restore`] for one row of a weight.
    pub fn restore(&self, row: &mut [f32]) {
        if let Some(block_size) = self.rotation {
            for half in (0..block_size.ilog2()).map(|level| 1 << level) {
                for (low, high) in row.chunks_mut(2 * half).map(|pair| pair.split_at_mut(half)) {
                    low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
                }
            }
            row.iter_mut().for_each(|value| *value *= hadamard(0, 0, block_size));
        }
        row.iter_mut().zip(self.scales.iter().flatten()).for_each(|(value, scale)| *value /= scale);
    }
}
