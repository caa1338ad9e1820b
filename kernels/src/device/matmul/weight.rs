//! A packed matrix as the matmul kernels read it.

use cubecl::{prelude::*, server::Handle};

use crate::{
    Packed,
    device::{
        geometry::{Divisor, divisor},
        operand::bind_words,
        words::read_step,
    },
    element,
    format::Format,
};

#[derive(CubeLaunch, CubeType)]
pub(super) struct Weight<W: Size> {
    codes: Box<[Vector<u32, W>]>,
    params: Box<[u32]>,
    block_rows: Divisor,
    block_cols: Divisor,
    grid_cols: usize,
    zeros_start: usize,
    row_vectors: usize,
    pub rows: usize,
    pub cols: usize,
    #[cube(comptime)]
    pub format: Format,
    /// The codes that a unit loads at a time. They fill whole vectors.
    #[cube(comptime)]
    pub run: usize,
}

/// The widest vector of words that runs of this length are made of, and rows start on.
pub(super) fn word_width(weight: &Packed<Handle>, run: usize) -> usize {
    let start = weight.codes.offset_start.unwrap_or(0) as usize / 4;
    let words = run * weight.layout.format().bits() / 32;
    1 << (words | weight.layout.row_words() | start | 4).trailing_zeros()
}

pub(super) fn bind<W: Size>(weight: &Packed<Handle>, run: usize) -> WeightLaunch<W> {
    let layout = &weight.layout;
    WeightLaunch::new(
        bind_words(&weight.codes),
        bind_words(&weight.params),
        divisor(layout.block_rows()),
        divisor(layout.block_cols()),
        layout.grid_cols(),
        layout.scale_words(),
        layout.row_words() / word_width(weight, run),
        layout.rows(),
        layout.cols(),
        layout.format(),
        run,
    )
}

/// Where a row's codes and blocks start.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Row {
    vector: usize,
    block: usize,
}

crate::copied::copied_on_deref!(RowExpand);

// Rows and columns past the edge read as the last one: their input is zero, or their output unused.
#[cube]
impl<W: Size> Weight<W> {
    pub fn row(&self, row: usize) -> Row {
        let row = row.min(self.rows - 1);
        Row { vector: row * self.row_vectors, block: self.block_rows.div(row) * self.grid_cols }
    }

    /// Loads the run at `index` of a row into the `slot`-th run of `words`.
    pub fn load(&self, row: Row, index: usize, words: &mut Array<u32>, #[comptime] slot: usize) {
        let width = W::value().comptime();
        let count = comptime![self.run * self.format.bits() / 32];
        let vectors = comptime![count / width];
        #[unroll]
        for i in 0..vectors {
            let vector = self.codes[row.vector + (index * vectors + i).min(self.row_vectors - 1)];
            #[unroll]
            for lane in 0..width {
                words[comptime![slot * count + i * width + lane]] = vector.extract(lane);
            }
        }
    }

    /// The scale and zero field at a column of a row.
    pub fn step(&self, row: Row, col: usize) -> (f32, f32) {
        let block = row.block + self.block_cols.div(col.min(self.cols - 1));
        read_step(&self.params, self.zeros_start, block, self.format)
    }
}

/// The unscaled value of field `index` of the loaded words.
#[cube]
pub(super) fn level(
    words: &Array<u32>,
    zero: f32,
    #[comptime] index: usize,
    #[comptime] format: Format,
) -> f32 {
    let word = comptime![index * format.bits() / 32];
    let shift = comptime![(index * format.bits() % 32) as u32];
    if comptime![shift as usize + format.bits() <= 32] {
        element::level(words[word], zero, shift, format.element)
    } else {
        let joined = (words[word] >> shift) | (words[comptime![word + 1]] << comptime![32 - shift]);
        element::level(joined, zero, 0u32, format.element)
    }
}
