//! A change of basis for a layer's inputs, which its weight undoes.
//!
//! The inputs are divided by `scales` and the weight's columns multiplied by them. Both are then
//! multiplied, in blocks, by a Hadamard matrix, which is its own inverse.

use burn::tensor::{DType, Device, Tensor};
use cubequant::Scheme;

use super::{download, upload};
use crate::{Error, QuantizeTensor, Result};

pub(crate) const LARGEST_ROTATION: usize = 1024;

/// The default changes nothing.
#[derive(Debug, Clone, Default)]
pub(crate) struct Transform {
    pub scales: Option<Tensor<1>>,
    pub rotation: Option<Tensor<2>>,
}

/// The same in a file, with the side of the rotation's blocks.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct HostTransform {
    pub scales: Option<Vec<f32>>,
    pub rotation: Option<usize>,
}

/// Sylvester's matrix, scaled to keep lengths.
fn hadamard(row: usize, col: usize, side: usize) -> f32 {
    let size = (side as f32).sqrt().recip();
    if (row & col).count_ones().is_multiple_of(2) { size } else { -size }
}

impl Transform {
    pub fn rotating(side: usize, device: &Device) -> Self {
        HostTransform { scales: None, rotation: Some(side) }.to_device(device)
    }

    pub fn to_host(&self) -> Result<HostTransform> {
        let rotation = self.rotation.as_ref().map(|own| own.dims()[0]);
        Ok(HostTransform { scales: self.scales.clone().map(download).transpose()?, rotation })
    }

    pub fn moved(self, device: &Device) -> Self {
        let rotation = self.rotation.map(|own| own.to_device(device));
        Self { scales: self.scales.map(|own| own.to_device(device)), rotation }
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
        let (shape, side) = (rows.dims(), rotation.dims()[0]);
        rows.reshape([shape[0] * shape[1] / side, side]).matmul(rotation).reshape(shape)
    }
}

impl HostTransform {
    /// Checks one that came from outside, for a weight of this shape.
    pub fn checked(self, shape: &[usize]) -> Result<Self> {
        let cols = if let &[_, cols] = shape { cols } else { 0 };
        let divides = |side: &usize| {
            cols > 0
                && side.is_power_of_two()
                && *side <= LARGEST_ROTATION
                && cols.is_multiple_of(*side)
        };
        if let Some(side) = self.rotation.filter(|side| !divides(side)) {
            let expected = format!(
                "a power of two up to {LARGEST_ROTATION} that divides the rows of {shape:?}"
            );
            return Err(Error::malformed("its rotation", expected, side.to_string()));
        }
        let fit =
            |own: &Vec<f32>| cols > 0 && own.len() == cols && own.iter().all(|own| own.is_normal());
        if !self.scales.iter().all(fit) {
            let expected = format!("a finite one, not zero, for each column of {shape:?}");
            return Err(Error::malformed("its input scales", expected, "others"));
        }
        Ok(self)
    }

    pub fn to_device(&self, device: &Device) -> Transform {
        let device = &device.clone().without_autodiff();
        let rotation = self.rotation.map(|side| {
            let entries = (0..side * side).map(|at| hadamard(at / side, at % side, side));
            upload(entries.collect(), [side; 2], device)
        });
        let scales = self.scales.as_ref().map(|own| upload(own.clone(), [own.len()], device));
        Transform { scales, rotation }
    }

    /// [`Transform::restore`] for one row of a weight.
    pub fn restore(&self, row: &mut [f32]) {
        if let Some(side) = self.rotation {
            for half in (0..side.ilog2()).map(|level| 1 << level) {
                for (low, high) in row.chunks_mut(2 * half).map(|pair| pair.split_at_mut(half)) {
                    low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
                }
            }
            row.iter_mut().for_each(|value| *value *= hadamard(0, 0, side));
        }
        row.iter_mut().zip(self.scales.iter().flatten()).for_each(|(value, own)| *value /= own);
    }
}
