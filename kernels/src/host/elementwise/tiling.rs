//! Cutting rows into tiles, and finding each tile's blocks.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

use super::{read_qparams, tile::{TILE_COLS, Tile, Uses}};
use crate::{host::runtime::{memory::Output, pool}, Layout, format::{bits, qparams}, tensor::params::QParamReader};

/// Blocks up to this long are fitted and encoded while they are still in cache.
const LONGEST_FITTED: usize = 1 << 15;
/// Enough work to hide the cost of handing out a task.
const TASK_ELEMENTS: usize = 1 << 17;
/// Enough tasks for a thread that all end at about the same time.
const TASKS_EACH: usize = 32;

/// Columns of one row. They start on a word.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub row: usize,
    pub col: usize,
    pub len: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Tiling<'a> {
    pub layout: &'a Layout,
    pub cols: usize,
    per_row: usize,
    /// Whether every block lies inside one tile.
    pub holds_blocks: bool,
}

impl<'a> Tiling<'a> {
    pub fn new(layout: &'a Layout) -> Self {
        Self::with_cols(layout, TILE_COLS)
    }

    /// With the tiles that these uses are fastest in.
    pub fn for_uses(layout: &'a Layout, uses: Uses) -> Self {
        Self::with_cols(layout, uses.tile_cols(layout))
    }

    pub fn with_cols(layout: &'a Layout, cols: usize) -> Self {
        let block_size = layout.block_cols();
        let whole_words = block_size << 5u32.saturating_sub(block_size.trailing_zeros());
        let unit = whole_words.min(layout.cols()).max(1);
        let holds_blocks = layout.block_rows() == 1 && unit <= LONGEST_FITTED;
        let cols = if holds_blocks { cols.next_multiple_of(unit) } else { cols };
        let cols = cols.min(layout.cols()).max(1);
        Self { layout, cols, per_row: layout.cols().div_ceil(cols), holds_blocks }
    }

    pub fn count(&self) -> usize {
        self.layout.rows() * self.per_row
    }

    pub fn per_task(&self) -> usize {
        TASK_ELEMENTS.div_ceil(self.cols)
    }

    /// For work on every tile whose result does not depend on the tasks. Each has a cost to begin.
    pub fn per_long_task(&self) -> usize {
        let share = self.count() / (TASKS_EACH * pool::threads());
        share.clamp(self.per_task(), 4 * self.per_task())
    }

    pub fn tile(&self, arch: Arch, uses: Uses) -> Tile {
        Tile::new(arch, self.layout, self.cols, uses)
    }

    #[inline(always)]
    fn span(&self, row: usize, index: usize) -> Span {
        let col = index * self.cols;
        Span { row, col, len: self.cols.min(self.layout.cols() - col) }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> impl Iterator<Item = Span> {
        (0..self.per_row).map(move |index| self.span(row, index))
    }

    /// The tile at `index` in the order of work. Where narrow blocks span rows, that order runs
    /// down the columns, so that neighbours can share steps that are costly to write out.
    #[inline(always)]
    pub fn nth(&self, index: usize) -> Span {
        if self.layout.block_rows() > 1 && !self.layout.keeps_together(16) {
            self.span(index % self.layout.rows(), index / self.layout.rows())
        } else {
            self.along_rows(index)
        }
    }

    /// The tile at `index` in the order of memory.
    #[inline(always)]
    pub fn along_rows(&self, index: usize) -> Span {
        self.span(index / self.per_row, index % self.per_row)
    }

    /// Where a span's values are in a row-major tensor.
    #[inline(always)]
    pub fn values(&self, span: Span) -> Range<usize> {
        let start = span.row * self.layout.cols() + span.col;
        start..start + span.len
    }

    #[inline(always)]
    pub fn words(&self, span: Span) -> Range<usize> {
        let bits = self.layout.format().bits();
        let start = span.row * self.layout.row_words() + span.col / 32 * bits;
        start..start + bits::words_for(span.len, bits)
    }

    #[inline(always)]
    pub fn first_block(&self, span: Span) -> usize {
        self.layout.first_block(span.row) + span.col / self.layout.block_cols()
    }

    /// Each block that a span meets, with the part of the span that is in it.
    #[inline(always)]
    pub fn blocks(&self, span: Span) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let block_size = self.layout.block_cols();
        let (mut start, mut end) = (0, block_size - span.col % block_size);
        (self.first_block(span)..).map_while(move |block| {
            let part = start..end.min(span.len);
            (start, end) = (end, end + block_size);
            (!part.is_empty()).then_some((block, part))
        })
    }
}

/// A tile that takes its steps from a parameter buffer.
pub(crate) struct SteppedTile<'a> {
    tiling: Tiling<'a>,
    steps: QParamReader<'a>,
    thresholds: &'a [f32],
    tile: Tile,
    /// The first block, the column in it and the length that `tile` was last set for.
    holds: Option<(usize, usize, usize)>,
}

impl<'a> SteppedTile<'a> {
    pub fn new(arch: Arch, tiling: Tiling<'a>, steps: QParamReader<'a>, uses: Uses) -> Self {
        Self { tiling, steps, thresholds: &[], tile: tiling.tile(arch, uses), holds: None }
    }

    /// Encodes by these, if there are any, in place of those that the scales give.
    pub fn with_thresholds(self, thresholds: &'a [f32]) -> Self {
        Self { thresholds, ..self }
    }

    pub fn at(&mut self, span: Span) -> &mut Tile {
        let layout = self.tiling.layout;
        let inset = if layout.grid_cols() == 1 { 0 } else { span.col % layout.block_cols() };
        let (first, block_size) = (self.tiling.first_block(span), layout.block_cols());
        if self.holds.replace((first, inset, span.len)) != self.holds {
            let (tile, count) = (&mut self.tile, (inset + span.len).div_ceil(block_size));
            let [steps, inverses] = &mut tile.blocks;
            for block in 0..if tile.uses.inverses { count } else { 0 } {
                let mut inverse = qparams::inverse(self.steps.stored(first + block), layout.format());
                inverse.scale = self.thresholds.get(first + block).copied().unwrap_or(inverse.scale);
                inverses.set(block, inverse);
            }
            if tile.uses.steps {
                read_qparams::fill(
                    tile.arch,
                    self.steps,
                    first,
                    &mut steps.scales[..count],
                    &mut steps.zero_points[..count],
                );
            }
            tile.arch.dispatch(Spread { tile, count: span.len, block_sizes: [block_size - inset, block_size] });
        }
        &mut self.tile
    }

    /// Decodes a whole row.
    pub fn decode_row(&mut self, codes: &[u32], row: usize, output: &mut [f32]) {
        let tiling = self.tiling;
        for span in tiling.row(row) {
            let words = &codes[tiling.words(span)];
            self.at(span).decode(words, Output::over(&mut output[span.col..][..span.len]));
        }
    }
}

struct Spread<'a> {
    tile: &'a mut Tile,
    count: usize,
    block_sizes: [usize; 2],
}

impl WithSimd for Spread<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        self.tile.spread(simd, self.count, self.block_sizes, None);
    }
}
