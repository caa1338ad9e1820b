//! Rearranging a packed tensor without quantizing it again.

use std::ops::Range;

use super::Packed;
use crate::{Error, Granularity, Layout, Result, layout::row_major_strides, params::pack_stored};

impl Layout {
    /// The layout of the same elements and scales in another shape.
    ///
    /// # Errors
    ///
    /// [`Error::View`] if the sizes differ, or the new shape would cut through a block.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let refuse = |reason: &str| self.refuse("reshape", format!("{shape:?} {reason}"));
        let whole = Self::new(&self.scheme().regrouped(Granularity::Tensor), shape)?;
        if whole.elements() != self.elements() {
            return Err(refuse("has another number of elements"));
        }
        if shape == self.shape() {
            return Ok(self.clone());
        }
        if let Some(side) = self.scheme().fixed_block() {
            let is_whole = |layout: &Self| layout.cols().is_multiple_of(side);
            return match self.cols() == whole.cols() || (is_whole(self) && is_whole(&whole)) {
                true => Ok(whole),
                false => Err(refuse("cuts through its blocks; dequantize first")),
            };
        }
        if self.blocks() == 1 {
            return Ok(whole);
        }
        // Two tilings agree if their axes do once those that tile as one axis are joined.
        let joined = self.joined_axes(&row_major_strides(self.shape()));
        let mut wanted = joined.iter().rev().map(|axis| (axis.size, axis.side));
        let mut current = wanted.next();
        let mut block = vec![1; shape.len()];
        for (side, &size) in block.iter_mut().zip(shape).rev().filter(|axis| *axis.1 != 1) {
            let cuts = || refuse("cuts through its blocks; dequantize first");
            let (left, run) = current.filter(|_| size != 0).ok_or_else(cuts)?;
            (*side, current) = match () {
                () if size == left => (run, wanted.next()),
                () if !left.is_multiple_of(size) => return Err(cuts()),
                () if size.is_multiple_of(run) => (run, Some((left / size, 1))),
                () if run.is_multiple_of(size) => (size, Some((left / size, run / size))),
                () => return Err(cuts()),
            };
        }
        self.with_blocks(shape, block)
    }

    /// The layout with its axes in the order given.
    ///
    /// # Errors
    ///
    /// [`Error::View`] if `axes` does not name each axis once, or moves the last axis of a ggml
    /// type.
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        let rank = self.shape().len();
        if axes.len() != rank || !(0..rank).all(|axis| axes.contains(&axis)) {
            return Err(self.refuse("permute", format!("{axes:?} does not name each axis once")));
        }
        if axes.is_sorted() {
            return Ok(self.clone());
        }
        if self.scheme().fixed_block().is_some() && axes[rank - 1] != rank - 1 {
            let reason = format!("`{}` has blocks only along the last axis", self.scheme());
            return Err(self.refuse("permute", reason));
        }
        let pick = |sizes: &[usize]| axes.iter().map(|&axis| sizes[axis]).collect::<Vec<_>>();
        let shape = pick(self.shape());
        let granularity = match *self.scheme().granularity() {
            Granularity::Tensor => Granularity::Tensor,
            Granularity::Axis(old) => {
                Granularity::Axis(axes.iter().take_while(|&&axis| axis != old).count())
            }
            Granularity::Block(_) => return self.with_blocks(&shape, pick(self.block())),
        };
        Self::new(&self.scheme().regrouped(granularity), &shape)
    }

    fn with_blocks(&self, shape: &[usize], mut block: Vec<usize>) -> Result<Self> {
        // Leading sides of 1 are implied, and the name is shorter without them.
        while block.len() > 1 && block[0] == 1 {
            block.remove(0);
        }
        Self::new(&self.scheme().regrouped(Granularity::Block(block)), shape)
    }

    fn refuse(&self, operation: &'static str, reason: String) -> Error {
        let (shape, block) = (self.shape().to_vec(), self.block().to_vec());
        Error::View { operation, shape, block, reason }
    }

    /// Whether the buffers of `self` serve as they are for `other`, a reshape of it.
    #[doc(hidden)]
    pub fn shares_words_with(&self, other: &Self) -> bool {
        let unpadded = |layout: &Self| (layout.cols() * layout.format().bits()).is_multiple_of(32);
        self.cols() == other.cols() || (unpadded(self) && unpadded(other))
    }
}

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
    /// [`Error::View`] if a range is out of bounds, or starts inside a block and runs past it.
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
            let side = old.block()[axis].max(1);
            let first = range.start / side;
            let leaves = |side: usize| {
                range.start % side != 0 && range.end > (range.start / side + 1) * side
            };
            let fixed = old.scheme().fixed_block().filter(|_| axis + 1 == ranges.len());
            if leaves(side) || fixed.is_some_and(leaves) {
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
        Packed::from_fields(layout, elements.map(self.field_reader()), params)
    }

    fn pick_params(&self, layout: &Layout, blocks: impl Iterator<Item = usize>) -> Vec<u32> {
        let reader = self.steps();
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
