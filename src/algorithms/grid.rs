//! A matrix's scales and origins as floats, with a value for each block.

use burn::tensor::{Bool, Tensor};
use cubequant::Layout;

use crate::{LearnedScales, Result, Scales};

#[derive(Clone)]
pub(super) struct Grid {
    pub layout: Layout,
    pub scales: Tensor<1>,
    /// Zero points or offsets.
    pub origins: Option<Tensor<1>>,
}

impl Grid {
    pub fn of(own: &Scales) -> Result<Self> {
        let (scales, origins) = own.to_floats()?;
        Ok(Self { layout: own.layout().clone(), scales, origins })
    }

    /// The nearest that the scheme can store.
    pub fn rounded(&self) -> Result<Scales> {
        let scales = LearnedScales::new(self.layout.scheme(), self.scales.clone());
        let both = self.origins.iter().cloned().try_fold(scales, LearnedScales::with_origins)?;
        both.rounded(self.layout.shape().to_vec())
    }

    /// Wider by `factor`: about the middle code if it has offsets, and else about zero.
    pub fn stretched(&self, factor: f32) -> Self {
        let scheme = self.layout.scheme();
        let middle = (scheme.levels().start() + scheme.levels().end()) / 2.0;
        let start =
            if scheme.has_offsets() { self.slid(middle * (1.0 - factor)) } else { self.clone() };
        Self { scales: start.scales * factor, ..start }
    }

    /// With every level higher by this many scales, if it has origins.
    pub fn slid(&self, steps: f32) -> Self {
        let has_offsets = self.layout.scheme().has_offsets();
        let slide = |own: Tensor<1>| {
            if has_offsets { own + self.scales.clone() * steps } else { own - steps }
        };
        Self { origins: self.origins.clone().map(slide), ..self.clone() }
    }

    /// With the blocks of `other` where `chosen`.
    pub fn mixed(self, chosen: Tensor<1, Bool>, other: Self) -> Self {
        let pick = |(own, other): (Tensor<1>, _)| own.mask_where(chosen.clone(), other);
        let origins = self.origins.zip(other.origins).map(pick);
        Self { scales: pick((self.scales, other.scales)), origins, ..self }
    }

    /// The sum over each block.
    pub fn sums(&self, values: Tensor<2>) -> Tensor<1> {
        let along_rows = |values: Tensor<2>, side: usize| {
            let [rows, cols] = values.dims();
            let padding = cols.next_multiple_of(side) - cols;
            let padded = match padding {
                0 => values,
                _ => values.pad([(0, 0), (0, padding)], 0.0),
            };
            let blocks = cols.div_ceil(side);
            padded.reshape([rows * blocks, side]).sum_dim(1).reshape([rows, blocks])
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
                .map(|own| [own[0], own[1]]);
        let repeated = values.reshape([down, 1, across, 1]).expand([down, height, across, width]);
        repeated.reshape([down * height, across * width]).slice([0..rows, 0..cols])
    }
}
