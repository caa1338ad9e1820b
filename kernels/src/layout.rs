//! Where the codes and parameters of a packed tensor are.

use std::sync::Arc;

use crate::{
    Error, Granularity, Result, Scheme, bits,
    format::{Format, Rounding, SUPER_BLOCK},
};

/// A [`Scheme`] applied to a shape. It is cheap to clone.
///
/// A packed tensor is two buffers of `u32` words, each filled from the low bits up:
///
/// ```text
/// codes       | row 0, padded to a word | row 1, padded to a word | ...
/// parameters  | each block's scale | each block's zero point or offset | the outer scales |
/// ```
///
/// A row runs along the last axis, and blocks are in row-major order. Each part of the parameters
/// starts on a word, and is left out if the scheme has none.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Layout(Arc<Resolved>);

#[derive(Debug, PartialEq, Eq, Hash)]
struct Resolved {
    scheme: Scheme,
    shape: Vec<usize>,
    block: Vec<usize>,
    grid: Vec<usize>,
}

/// An axis of a tensor, with the side of its blocks.
#[derive(Clone, Copy)]
pub(crate) struct Axis {
    pub size: usize,
    pub side: usize,
    pub stride: usize,
}

pub(crate) fn row_major_strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|inner| shape[inner..].iter().product()).collect()
}

/// Keeps a count of bits within `usize`.
const MAX_ELEMENTS: u128 = (usize::MAX / 32) as u128;

/// The elements of a shape that can be addressed.
pub(crate) fn checked_elements(shape: &[usize]) -> Result<usize> {
    let actual = shape.iter().fold(1u128, |n, &size| n.saturating_mul(size.max(1) as u128));
    if actual > MAX_ELEMENTS {
        let (tensor, unit) = ("shape", "elements");
        return Err(Error::TooLarge { tensor, unit, limit: MAX_ELEMENTS, actual });
    }
    Ok(shape.iter().product())
}

impl Layout {
    /// Applies `scheme` to a tensor of `shape`.
    ///
    /// # Errors
    ///
    /// [`Error::Axis`] if the scheme needs an axis that the shape lacks, and [`Error::TooLarge`]
    /// for a shape that could not be addressed.
    pub fn new(scheme: &Scheme, shape: &[usize]) -> Result<Self> {
        checked_elements(shape)?;
        let lacks = |axis| Error::Axis { scheme: scheme.to_string(), axis, shape: shape.to_vec() };
        let mut block = shape.to_vec();
        match scheme.granularity() {
            Granularity::Tensor => {}
            Granularity::Axis(axis) => *block.get_mut(*axis).ok_or_else(|| lacks(*axis))? = 1,
            Granularity::Block(sides) => {
                let leading = shape.len().checked_sub(sides.len());
                block = vec![1; leading.ok_or_else(|| lacks(sides.len() - 1))?];
                let inner = [scheme.format.search_side()];
                let sides = if scheme.format.has_super_blocks() { &inner[..] } else { sides };
                let sizes = &shape[block.len()..];
                block.extend(sides.iter().zip(sizes).map(|(&side, &size)| side.min(size.max(1))));
            }
        }
        // An empty axis that shares its scale still has that one scale.
        let blocks_on = |(&size, &side): (&usize, &usize)| match side {
            0 => 1,
            _ => size.div_ceil(side),
        };
        let grid = shape.iter().zip(&block).map(blocks_on).collect();
        Ok(Self(Arc::new(Resolved { scheme: scheme.clone(), shape: shape.to_vec(), block, grid })))
    }

    /// The scheme.
    pub fn scheme(&self) -> &Scheme {
        &self.0.scheme
    }

    /// The shape of the tensor.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The shape of a block, with a side for every axis.
    pub fn block(&self) -> &[usize] {
        &self.0.block
    }

    /// The number of blocks along each axis, which is the shape of the scales.
    pub fn grid(&self) -> &[usize] {
        &self.0.grid
    }

    /// The length of the code buffer, in words.
    pub fn code_words(&self) -> usize {
        self.rows() * self.row_words()
    }

    /// The length of the parameter buffer, in words.
    pub fn param_words(&self) -> usize {
        self.outer_start() + bits::words_for(self.outers(), self.format().outer_bits())
    }

    /// The lengths in words of its three parts: the scales, the zero points or offsets, and the
    /// outer scales.
    #[doc(hidden)]
    pub fn param_parts(&self) -> [usize; 3] {
        let (scales, own) = (self.scale_words(), self.outer_start());
        [scales, own - scales, self.param_words() - own]
    }

    /// The tensor can be quantized in pieces that are cut at multiples of this along its first
    /// axis: their codes, and each part of their parameters, are then the whole's end to end.
    ///
    /// It is `None` if the pieces would depend on each other.
    #[doc(hidden)]
    pub fn strip(&self) -> Option<usize> {
        let format = self.format();
        if self.leading_axes() == 0 || self.elements() == 0 {
            return None;
        }
        if format.has_tensor_scale() || format.rounding == Rounding::Stochastic {
            return None;
        }
        let (side, layers) =
            if self.param_words() == 0 { (1, 1) } else { (self.block()[0], self.grid()[0]) };
        let bits = [
            self.blocks() / layers * format.scale_bits(),
            self.blocks() / layers * format.origin_bits(),
            self.outers() / layers * format.outer_bits(),
        ];
        let fill_words = bits.map(|bits| 32 >> bits.trailing_zeros().min(5)).into_iter().max()?;
        side.checked_mul(fill_words).filter(|&strip| strip < self.shape()[0])
    }

    /// The size of both buffers together, padding included.
    pub fn bytes(&self) -> usize {
        4 * (self.code_words() + self.param_words())
    }

    /// The shape of `input · selfᵀ`: the input's, with its last axis replaced by this matrix's rows.
    ///
    /// # Errors
    ///
    /// [`Error::Shape`] if this is no matrix, or the input's last axis is not its columns.
    #[doc(hidden)]
    pub fn matmul_shape(&self, input: &[usize]) -> Result<Vec<usize>> {
        let [rows, cols] = self.matrix()?;
        match input.split_last() {
            Some((&last, leading)) if last == cols => Ok([leading, &[rows]].concat()),
            _ => Err(Error::Shape {
                tensor: "input",
                expected: format!("[.., {cols}] for a weight of {rows} outputs by {cols} inputs"),
                actual: input.to_vec(),
            }),
        }
    }

    /// The shape of a gather from this matrix: that of the indices, then the columns.
    ///
    /// # Errors
    ///
    /// [`Error::Shape`] if this is no matrix, or has no row for the indices to name.
    #[doc(hidden)]
    pub fn gather_shape(&self, indices: &[usize]) -> Result<Vec<usize>> {
        match self.matrix()? {
            [0, cols] if !indices.contains(&0) => Err(Error::Shape {
                tensor: "weight",
                expected: "[rows, columns] with a row to gather".into(),
                actual: vec![0, cols],
            }),
            [_, cols] => Ok([indices, &[cols]].concat()),
        }
    }

    pub(crate) fn matrix(&self) -> Result<[usize; 2]> {
        self.shape().try_into().map_err(|_| Error::Shape {
            tensor: "weight",
            expected: "[rows, columns]".into(),
            actual: self.shape().to_vec(),
        })
    }

    #[inline]
    pub(crate) fn format(&self) -> Format {
        self.0.scheme.format
    }

    pub(crate) fn elements(&self) -> usize {
        self.shape().iter().product()
    }

    pub(crate) fn blocks(&self) -> usize {
        self.grid().iter().product()
    }

    /// How many axes come before the last.
    pub(crate) fn leading_axes(&self) -> usize {
        self.shape().len().saturating_sub(1)
    }

    pub(crate) fn rows(&self) -> usize {
        self.shape()[..self.leading_axes()].iter().product()
    }

    pub(crate) fn cols(&self) -> usize {
        self.shape().last().map_or(1, |&cols| cols)
    }

    pub(crate) fn block_cols(&self) -> usize {
        self.block().last().map_or(1, |&side| side.max(1))
    }

    pub(crate) fn grid_cols(&self) -> usize {
        self.grid().last().map_or(1, |&blocks| blocks)
    }

    /// The rows that a full block spans.
    pub(crate) fn block_rows(&self) -> usize {
        self.block()[..self.leading_axes()].iter().product()
    }

    /// Whether every aligned run of this many columns lies in one block.
    pub(crate) fn keeps_together(&self, run: usize) -> bool {
        self.grid_cols() == 1 || self.block_cols().is_multiple_of(run)
    }

    pub(crate) fn row_words(&self) -> usize {
        bits::words_for(self.cols(), self.format().bits())
    }

    pub(crate) fn scale_words(&self) -> usize {
        bits::words_for(self.blocks(), self.format().scale_bits())
    }

    /// The word at which the outer fields start.
    pub(crate) fn outer_start(&self) -> usize {
        self.scale_words() + bits::words_for(self.blocks(), self.format().origin_bits())
    }

    /// The super-blocks of a row.
    pub(crate) fn outer_cols(&self) -> usize {
        self.cols().div_ceil(SUPER_BLOCK)
    }

    /// How many outer fields there are.
    pub(crate) fn outers(&self) -> usize {
        match self.format().has_super_blocks() {
            true => self.rows() * self.outer_cols(),
            false => self.format().has_tensor_scale().into(),
        }
    }

    /// The outer field that a block shares.
    #[inline]
    pub(crate) fn outer_of(&self, block: usize) -> usize {
        if !self.format().has_super_blocks() {
            return 0;
        }
        let (row, col) = (block / self.grid_cols(), block % self.grid_cols() * self.block_cols());
        row * self.outer_cols() + col / SUPER_BLOCK
    }

    /// The layout whose one scale is the tensor's outer scale, if it has that.
    pub(crate) fn outer(&self) -> Option<Self> {
        let scheme = self.format().has_tensor_scale().then(|| self.scheme().outer())?;
        Self::new(&scheme, self.shape()).ok()
    }

    /// The first `strides.len()` axes, with neighbours joined where one axis would tile and
    /// stride the same.
    pub(crate) fn joined_axes(&self, strides: &[usize]) -> Vec<Axis> {
        let mut joined: Vec<Axis> = Vec::new();
        for ((&size, &side), &stride) in self.shape().iter().zip(self.block()).zip(strides) {
            match joined.last_mut().filter(|outer| outer.stride == size * stride) {
                _ if size == 1 => {}
                Some(outer) if side == size => {
                    *outer = Axis { size: outer.size * size, side: outer.side * size, stride };
                }
                Some(outer) if outer.side == 1 && size.is_multiple_of(side) => {
                    *outer = Axis { size: outer.size * size, side, stride };
                }
                _ => joined.push(Axis { size, side, stride }),
            }
        }
        joined
    }

    /// The block of a row's first element.
    #[inline]
    pub(crate) fn first_block(&self, mut row: usize) -> usize {
        let (mut block, mut stride) = (0, self.grid_cols());
        for axis in (0..self.leading_axes()).rev() {
            block += row % self.shape()[axis] / self.block()[axis] * stride;
            stride *= self.grid()[axis];
            row /= self.shape()[axis];
        }
        block
    }

    /// The block of each element, in row-major order.
    pub(crate) fn element_blocks(&self) -> impl Iterator<Item = usize> {
        let (cols, block_cols) = (self.cols(), self.block_cols());
        (0..if cols == 0 { 0 } else { self.rows() }).flat_map(move |row| {
            let first = self.first_block(row);
            (0..cols).map(move |col| first + col / block_cols)
        })
    }
}
