//! The layouts that reshaping or permuting a packed tensor gives.

use super::row_major_strides;
use crate::{Error, Granularity, Layout, Result};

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
        if let Some(block_size) = self.scheme().fixed_block() {
            let is_whole = |layout: &Self| layout.cols().is_multiple_of(block_size);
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
        let mut wanted = joined.iter().rev().map(|axis| (axis.size, axis.block_size));
        let mut current = wanted.next();
        let mut block = vec![1; shape.len()];
        for (block_size, &size) in block.iter_mut().zip(shape).rev().filter(|axis| *axis.1 != 1) {
            let cuts = || refuse("cuts through its blocks; dequantize first");
            let (left, run) = current.filter(|_| size != 0).ok_or_else(cuts)?;
            (*block_size, current) = match () {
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
        // Leading sizes of 1 are implied, and the name is shorter without them.
        while block.len() > 1 && block[0] == 1 {
            block.remove(0);
        }
        Self::new(&self.scheme().regrouped(Granularity::Block(block)), shape)
    }

    pub(crate) fn refuse(&self, operation: &'static str, reason: String) -> Error {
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
