//! Finding a chunk of a row in a strided tensor, and its block.
//!
//! Sizes are run-time arguments, so one compiled kernel serves every shape of the same kind.

use cubecl::{prelude::*, std::FastDivmod};

use crate::{Layout, format::noise, tensor::layout::Axis};

#[derive(CubeLaunch, CubeType)]
pub(crate) struct Divisor {
    pub value: usize,
    fast: FastDivmod<usize>,
}

#[cube]
impl Divisor {
    pub fn div(&self, dividend: usize) -> usize {
        self.fast.div(dividend)
    }

    pub fn div_mod(&self, dividend: usize) -> (usize, usize) {
        self.fast.div_mod(dividend)
    }

    /// Splits one axis's index off the flat index `rest`. The last axis takes all that is left.
    fn digit(&self, rest: &mut usize, #[comptime] is_last: bool) -> usize {
        let mut digit = *rest;
        if comptime![!is_last] {
            let (quotient, remainder) = self.fast.div_mod(digit);
            *rest = quotient;
            digit = remainder;
        }
        digit
    }
}

pub(crate) fn divisor(value: usize) -> DivisorLaunch {
    DivisorLaunch::new(value, value)
}

#[derive(CubeLaunch, CubeType)]
pub(crate) struct RowAxis {
    size: Divisor,
    block_size: Divisor,
    blocks: Divisor,
    stride: usize,
}

#[derive(CubeLaunch, CubeType)]
pub(crate) struct Geometry {
    /// Every axis but the last, innermost first.
    axes: Sequence<RowAxis>,
    chunks_in_row: Divisor,
    chunks_in_block_row: Divisor,
    grid_cols: Divisor,
    pub block_cols: Divisor,
    pub cols: usize,
    pub col_stride: usize,
    pub row_words: usize,
    noise_key: u32,
    #[cube(comptime)]
    axis_count: usize,
    /// The columns that a unit takes at a time.
    #[cube(comptime)]
    pub chunk_cols: usize,
    /// Whether each block is within one row.
    #[cube(comptime)]
    flat_blocks: bool,
    /// Whether each chunk is within one block.
    #[cube(comptime)]
    pub uniform: bool,
    /// Whether no row ends in a short chunk.
    #[cube(comptime)]
    pub whole_chunks: bool,
}

/// `strides` are those of the float tensor that the kernel reads or writes in this layout.
pub(crate) fn geometry(layout: &Layout, strides: &[usize], chunk_cols: usize) -> GeometryLaunch {
    let mut axes = layout.joined_axes(&strides[..layout.leading_axes()]);
    if axes.is_empty() {
        axes.push(Axis { size: 1, block_size: 1, stride: layout.cols() });
    }
    let launch = |&Axis { size, block_size, stride }: &Axis| {
        RowAxisLaunch::new(
            divisor(size),
            divisor(block_size),
            divisor(size.div_ceil(block_size)),
            stride,
        )
    };
    GeometryLaunch::new(
        axes.iter().rev().map(launch).collect(),
        divisor(layout.cols().div_ceil(chunk_cols)),
        divisor(layout.block_cols().div_ceil(chunk_cols)),
        divisor(layout.grid_cols()),
        divisor(layout.block_cols()),
        layout.cols(),
        strides.last().copied().unwrap_or(1),
        layout.row_words(),
        layout.scheme().noise_key(),
        axes.len(),
        chunk_cols,
        layout.block_rows() == 1,
        layout.keeps_together(chunk_cols),
        layout.cols().is_multiple_of(chunk_cols),
    )
}

/// Where a chunk starts. Columns from `end` on are outside its row or block.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct Place {
    pub row: usize,
    /// Where the row starts in the float tensor.
    pub offset: usize,
    pub col: usize,
    pub end: usize,
}

crate::macros::copied_on_deref!(PlaceExpand);

#[cube]
impl Place {
    /// The same chunk of a tensor whose rows are `pitch` apart.
    pub fn with_pitch(&self, pitch: usize) -> Place {
        Place { row: self.row, offset: self.row * pitch, col: self.col, end: self.end }
    }
}

#[cube]
impl Geometry {
    /// The chunk at `index` of the tensor, in row-major order.
    pub fn place(&self, index: usize) -> Place {
        let (row, chunk) = self.chunks_in_row.div_mod(index);
        let mut rest = row;
        let mut offset = 0usize;
        #[unroll]
        for i in 0..self.axis_count {
            let axis = &self.axes[i];
            offset += axis.size.digit(&mut rest, comptime![i + 1 == self.axis_count]) * axis.stride;
        }
        Place { row, offset, col: chunk * self.chunk_cols, end: self.cols }
    }

    pub fn noise(&self, row: usize, col: usize) -> f32 {
        noise::uniform(self.noise_key, (row * self.cols + col) as u32)
    }

    /// The block of a row's first column.
    pub fn first_block(&self, row: usize) -> usize {
        let mut rest = row;
        let mut block = 0usize;
        let mut stride = self.grid_cols.value;
        #[unroll]
        for i in 0..self.axis_count {
            let axis = &self.axes[i];
            let index = axis.size.digit(&mut rest, comptime![i + 1 == self.axis_count]);
            block += stride
                * if comptime![self.flat_blocks] { index } else { axis.block_size.div(index) };
            stride *= axis.blocks.value;
        }
        block
    }

    /// Chunk `index` of a block. It is empty if the block has no such chunk.
    pub fn place_in_block(&self, block: usize, index: usize) -> Place {
        let (block_row, block_col) = self.grid_cols.div_mod(block);
        let mut blocks_rest = block_row;
        let mut rows_rest = index;
        let chunk = self.chunks_in_block_row.digit(&mut rows_rest, self.flat_blocks);

        let start = block_col * self.block_cols.value;
        let mut end = self.cols.min(start + self.block_cols.value);
        let mut row = 0usize;
        let mut offset = 0usize;
        let mut rows = 1usize;
        #[unroll]
        for i in 0..self.axis_count {
            let axis = &self.axes[i];
            let is_last = comptime![i + 1 == self.axis_count];
            let mut position = axis.blocks.digit(&mut blocks_rest, is_last);
            if comptime![!self.flat_blocks] {
                let inset = axis.block_size.digit(&mut rows_rest, is_last);
                let first = position * axis.block_size.value;
                let limit = axis.size.value.min(first + axis.block_size.value);
                position = first + inset;
                end = select(position < limit, end, 0usize);
            }
            row += position * rows;
            offset += position * axis.stride;
            rows *= axis.size.value;
        }
        Place { row, offset, col: start + chunk * self.chunk_cols, end }
    }
}
