//! Rearranging a packed tensor without quantizing it again.

use std::ops::Range;

use super::Packed;
use crate::{
    Layout, Result,
    tensor::{layout::row_major_strides, params::pack_stored},
};

impl<B: AsRef<[u32]>> Packed<B> {
    /// The same elements in another shape.
    ///
    /// # Errors
    ///
    /// Those of [`Layout::reshape`].
    pub fn reshape(&self, shape: &[usize]) -> Result<Packed> {
        let layout = self.layout.reshape(shape)?;
        let (elements, blocks) = (0..layout.elements(), 0..layout.blocks());
        Ok(self.pick(layout, elements, blocks))
    }

    /// A copy with its axes in the order given.
    ///
    /// # Errors
    ///
    /// Those of [`Layout::permute`].
    pub fn permute(&self, axes: &[usize]) -> Result<Packed> {
        let layout = self.layout.permute(axes)?;
        let order = |sizes: &[usize]| {
            let walks = axes.iter().map(|&axis| (0..sizes[axis], stride(sizes, axis)));
            offsets(walks.collect())
        };
        Ok(self.pick(layout, order(self.layout.shape()), order(self.layout.grid())))
    }

    /// A copy of one range of each axis.
    ///
    /// # Errors
    ///
    /// [`Error::View`](crate::Error::View) if a range is out of bounds, or starts inside a block and runs past it.
    pub fn slice(&self, ranges: &[Range<usize>]) -> Result<Packed> {
        let old = &self.layout;
        let fits =
            |(range, &size): (&Range<usize>, _)| range.start <= range.end && range.end <= size;
        if ranges.len() != old.shape().len() || !ranges.iter().zip(old.shape()).all(fits) {
            return Err(old.refuse("slice", format!("{ranges:?} is not inside it")));
        }
        let shape: Vec<_> = ranges.iter().map(Range::len).collect();
        let layout = Layout::new(old.scheme(), &shape)?;
        let mut blocks = Vec::new();
        for (axis, range) in ranges.iter().enumerate() {
            let block_size = old.block()[axis].max(1);
            let first = range.start / block_size;
            let leaves = |block_size: usize| {
                range.start % block_size != 0
                    && range.end > (range.start / block_size + 1) * block_size
            };
            let fixed = old.scheme().fixed_block().filter(|_| axis + 1 == ranges.len());
            if leaves(block_size) || fixed.is_some_and(leaves) {
                let reason =
                    format!("{range:?} on axis {axis} starts inside a block and leaves it");
                return Err(old.refuse("slice", reason));
            }
            let first = first.min(old.grid()[axis].saturating_sub(1));
            blocks.push((first..first + layout.grid()[axis], stride(old.grid(), axis)));
        }
        if shape.len() > 1 && shape[1..] == old.shape()[1..] {
            // Whole rows, whose words need no unpacking.
            let first = ranges[0].start * (old.code_words() / old.shape()[0].max(1));
            let codes = self.codes.as_ref()[first..][..layout.code_words()].to_vec();
            let params = self.pick_params(&layout, offsets(blocks));
            return Ok(Packed { layout, codes, params });
        }
        let walks =
            ranges.iter().enumerate().map(|(axis, r)| (r.clone(), stride(old.shape(), axis)));
        Ok(self.pick(layout, offsets(walks.collect()), offsets(blocks)))
    }

    fn pick(
        &self,
        layout: Layout,
        elements: impl Iterator<Item = usize>,
        blocks: impl Iterator<Item = usize>,
    ) -> Packed {
        let params = self.pick_params(&layout, blocks);
        Packed::from_unsigned_codes(layout, elements.map(self.code_reader()), params)
    }

    fn pick_params(&self, layout: &Layout, blocks: impl Iterator<Item = usize>) -> Vec<u32> {
        let reader = self.qparams();
        pack_stored(layout, blocks.map(|block| reader.stored(block)))
    }
}

fn stride(sizes: &[usize], axis: usize) -> usize {
    row_major_strides(sizes)[axis]
}

/// The offsets met by nested loops over these ranges, each with its stride.
fn offsets(walks: Vec<(Range<usize>, usize)>) -> impl Iterator<Item = usize> {
    (0..walks.iter().map(|walk| walk.0.len()).product()).map(move |mut index: usize| {
        let mut offset = 0;
        for (range, stride) in walks.iter().rev() {
            offset += (range.start + index % range.len()) * stride;
            index /= range.len();
        }
        offset
    })
}
