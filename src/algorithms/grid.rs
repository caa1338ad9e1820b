//! A matrix's qparams as floats, with a value for each block.

use burn::tensor::{Bool, Tensor};
use cubequant::Layout;

use crate::{Result, Scales};

#[derive(Clone)]
pub(super) struct Grid {
    pub layout: Layout,
    pub scales: Tensor<1>,
    /// Or offsets, in a scheme that has those.
    pub zero_points: Option<Tensor<1>>,
}

impl Grid {
    pub fn of(stored: &Scales) -> Result<Self> {
        let (scales, zero_points) = stored.to_tensors()?;
        Ok(Self { layout: stored.layout().clone(), scales, zero_points })
    }

    /// The nearest that the scheme can store.
    pub fn rounded(&self) -> Result<Scales> {
        let (scheme, shape) = (self.layout.scheme(), self.layout.shape().to_vec());
        Ok(Scales::from_tensors(scheme, shape, self.scales.clone(), self.zero_points.clone())?
            .rounded())
    }

    /// Scales the range by `factor`: about the middle code if it has offsets, and else about zero.
    pub fn stretched(&self, factor: f32) -> Self {
        let scheme = self.layout.scheme();
        let middle = (scheme.levels().start() + scheme.levels().end()) / 2.0;
        let start =
            if scheme.has_offsets() { self.slid(middle * (1.0 - factor)) } else { self.clone() };
        Self { scales: start.scales * factor, ..start }
    }

    /// With every level higher by this many scales, if it has zero points or offsets.
    pub fn slid(&self, steps: f32) -> Self {
        let has_offsets = self.layout.scheme().has_offsets();
        let slide = |zero_points: Tensor<1>| {
            if has_offsets {
                zero_points + self.scales.clone() * steps
            } else {
                zero_points - steps
            }
        };
        Self { zero_points: self.zero_points.clone().map(slide), ..self.clone() }
    }

    /// With the blocks of `other` where `chosen`.
    pub fn mixed(self, chosen: Tensor<1, Bool>, other: Self) -> Self {
        let pick = |(current, other): (Tensor<1>, _)| current.mask_where(chosen.clone(), other);
        let zero_points = self.zero_points.zip(other.zero_points).map(pick);
        Self { scales: pick((self.scales, other.scales)), zero_points, ..self }
    }

    /// The sum over each block.
    pub fn sums(&self, values: Tensor<2>) -> Tensor<1> {
        let along_rows = |values: Tensor<2>, block_size: usize| {
            let [rows, cols] = values.dims();
            let padding = cols.next_multiple_of(block_size) - cols;
            let padded = match padding {
                0 => values,
                _ => values.pad([(0, 0), (0, padding)], 0.0),
            };
            let blocks = cols.div_ceil(block_size);
            padded.reshape([rows * blocks, block_size]).sum_dim(1).reshape([rows, blocks])
        };
        let (height, width) = (self.layout.block()[0], self.layout.block()[1]);
        let sums = along_rows(values, width);
        let sums = if height > 1 { along_rows(sums.transpose(), height).transpose() } else { sums };
        sums.flatten(0, 1)
    }

    /// Each block's value at each of its places.
    #[cfg(feature = "autodiff")]
    pub fn spread(&self, values: Tensor<1>) -> Tensor<2> {
        let [[down, across], [height, width], [rows, cols]] =
            [self.layout.grid(), self.layout.block(), self.layout.shape()]
                .map(|sizes| [sizes[0], sizes[1]]);
        let repeated = values.reshape([down, 1, across, 1]).expand([down, height, across, width]);
        repeated.reshape([down * height, across * width]).slice([0..rows, 0..cols])
    }
}
