//! Where the codes and parameters of a packed tensor are.

mod views;

use std::{ops::Range, sync::Arc};

use crate::{
    Error, Granularity, Mapping, Result, ScaleType, Scheme,
    format::{Format, Rule, SUPER_BLOCK, Scale, bits, element::Element, rounding::Rounding},
    scheme::ggml::BlockType,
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

/// An axis of a tensor, with the size of its blocks.
#[derive(Clone, Copy)]
pub(crate) struct Axis {
    pub size: usize,
    pub block_size: usize,
    pub stride: usize,
}

pub(crate) fn row_major_strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|inner| shape[inner..].iter().product()).collect()
}

/// Refuses a shape if the bits of its items, which have up to `bits` each, overflow `usize`.
fn checked_count(shape: &[usize], unit: &'static str, bits: usize) -> Result<usize> {
    let actual = shape.iter().fold(1u128, |n, &size| n.saturating_mul(size.max(1) as u128));
    let limit = (usize::MAX / bits) as u128;
    if actual > limit {
        return Err(Error::TooLarge { tensor: "shape", unit, limit, actual });
    }
    Ok(shape.iter().product())
}

/// The elements of a shape that can be addressed.
pub(crate) fn checked_elements(shape: &[usize]) -> Result<usize> {
    checked_count(shape, "elements", 16)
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
            Granularity::Block(block_sizes) => {
                let leading = shape.len().checked_sub(block_sizes.len());
                block = vec![1; leading.ok_or_else(|| lacks(block_sizes.len() - 1))?];
                let inner = [scheme.format.search_block_size()];
                let block_sizes =
                    if scheme.format.has_super_blocks() { &inner[..] } else { block_sizes };
                let sizes = &shape[block.len()..];
                block.extend(
                    block_sizes
                        .iter()
                        .zip(sizes)
                        .map(|(&block_size, &size)| block_size.min(size.max(1))),
                );
            }
        }
        // An empty axis that shares its scale still has that one scale.
        let blocks_on = |(&size, &block_size): (&usize, &usize)| match block_size {
            0 => 1,
            _ => size.div_ceil(block_size),
        };
        let grid: Vec<_> = shape.iter().zip(&block).map(blocks_on).collect();
        checked_count(&grid, "blocks", 32)?;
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

    /// The shape of a block, with a size for every axis.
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
        let (scales, per_block) = (self.scale_words(), self.outer_start());
        [scales, per_block - scales, self.param_words() - per_block]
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
        let (block_size, layers) =
            if self.param_words() == 0 { (1, 1) } else { (self.block()[0], self.grid()[0]) };
        let bits = [
            self.blocks() / layers * format.scale_bits(),
            self.blocks() / layers * format.zero_point_bits(),
            self.outers() / layers * format.outer_bits(),
        ];
        let fill_words = bits.map(|bits| 32 >> bits.trailing_zeros().min(5)).into_iter().max()?;
        block_size.checked_mul(fill_words).filter(|&strip| strip < self.shape()[0])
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
        self.block().last().map_or(1, |&block_size| block_size.max(1))
    }

    pub(crate) fn grid_cols(&self) -> usize {
        self.grid().last().map_or(1, |&blocks| blocks)
    }

    /// The rows that a full block spans.
    pub(crate) fn block_rows(&self) -> usize {
        self.block()[..self.leading_axes()].iter().product()
    }

    /// Whether every aligned chunk of this many columns lies in one block.
    pub(crate) fn keeps_together(&self, chunk: usize) -> bool {
        self.grid_cols() == 1 || self.block_cols().is_multiple_of(chunk)
    }

    pub(crate) fn row_words(&self) -> usize {
        bits::words_for(self.cols(), self.format().bits())
    }

    pub(crate) fn scale_words(&self) -> usize {
        bits::words_for(self.blocks(), self.format().scale_bits())
    }

    /// The word at which the outer scales start.
    pub(crate) fn outer_start(&self) -> usize {
        self.scale_words() + bits::words_for(self.blocks(), self.format().zero_point_bits())
    }

    /// The super-blocks of a row.
    pub(crate) fn outer_cols(&self) -> usize {
        self.cols().div_ceil(SUPER_BLOCK)
    }

    /// How many outer scales there are.
    pub(crate) fn outers(&self) -> usize {
        match self.format().has_super_blocks() {
            true => self.rows() * self.outer_cols(),
            false => self.format().has_tensor_scale().into(),
        }
    }

    /// The outer scale that a block shares.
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
        for ((&size, &block_size), &stride) in self.shape().iter().zip(self.block()).zip(strides) {
            match joined.last_mut().filter(|outer| outer.stride == size * stride) {
                _ if size == 1 => {}
                Some(outer) if block_size == size => {
                    *outer = Axis {
                        size: outer.size * size,
                        block_size: outer.block_size * size,
                        stride,
                    };
                }
                Some(outer) if outer.block_size == 1 && size.is_multiple_of(block_size) => {
                    *outer = Axis { size: outer.size * size, block_size, stride };
                }
                _ => joined.push(Axis { size, block_size, stride }),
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

    /// How many floats its parameters are: each block's scale, then any zero points or offsets.
    ///
    /// # Errors
    ///
    /// [`Error::Scheme`](crate::Error::Scheme) for `f16` and `bf16`, which have none.
    pub fn param_floats(&self) -> Result<usize> {
        match self.format().scale {
            Scale::None => Err(self.scheme().fault("it has no scales to learn")),
            _ => Ok(self.blocks() * self.format().floats()),
        }
    }

    /// The layout that gives a transposed matrix the transposed values, if there is one. ggml's
    /// types and stochastic rounding have none.
    #[doc(hidden)]
    pub fn transposed(&self) -> Option<Self> {
        self.permute(&[1, 0]).ok().filter(|_| self.format().rounding != Rounding::Stochastic)
    }

    /// The layout whose chosen qparams are each block's smallest value, then each one's largest.
    pub(crate) fn ends(&self) -> Result<Self> {
        self.scheme().check_range_suffices()?;
        let builder = Scheme::unsigned(8).mapping(Mapping::Offset).scale_type(ScaleType::F32);
        let mut scheme = builder.granularity(self.scheme().granularity().clone()).build()?;
        scheme.format.rule = Rule::Ends;
        Self::new(&scheme, self.shape())
    }

    /// The blocks that share an outer scale with this one.
    pub(crate) fn siblings(&self, block: usize) -> Range<usize> {
        let (col, count) = (block % self.grid_cols(), self.format().siblings());
        let first = block - col % count;
        first..(first + count).min(block - col + self.grid_cols())
    }

    /// The layout whose one scale, chosen from the blocks' scales, is the tensor's outer scale.
    pub(crate) fn over_scales(&self) -> Option<Self> {
        let mut scheme = self.outer()?.scheme().clone();
        scheme.format = Format::of(Element::Sign).outer();
        Self::new(&scheme, &[self.blocks()]).ok()
    }

    /// The size of this tensor in ggml's blocks. A row takes whole blocks, and pads its last.
    ///
    /// # Errors
    ///
    /// [`Error::Scheme`](crate::Error::Scheme) if the scheme is neither a ggml type nor `mxfp4`, and
    /// [`Error::TooLarge`](crate::Error::TooLarge).
    pub fn ggml_bytes(&self) -> Result<usize> {
        checked_elements(&[self.rows(), self.row_bytes(self.block_type()?)])
    }

    pub(crate) fn block_type(&self) -> Result<&'static BlockType> {
        let scheme = self.scheme();
        scheme.block_type().ok_or_else(|| scheme.fault("expected a type that ggml has blocks for"))
    }

    pub(crate) fn row_bytes(&self, kind: &BlockType) -> usize {
        self.cols().div_ceil(kind.block_size) * kind.bytes
    }
}
