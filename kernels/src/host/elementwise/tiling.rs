//! Cutting rows into tiles, and finding each tile's blocks.

use std::ops::Range;

use pulp::Arch;

use super::{
    broadcast::BlockSizes,
    read_qparams,
    tile::{Tile, Uses},
};
use crate::{
    Layout,
    format::{bits, qparams},
    tensor::params::QParamReader,
};

/// A tile's values and qparams fit in a 32 KiB cache.
const TILE_COLS: usize = 1024;
/// Blocks up to this long get their qparams and their codes while they are still in cache.
const LONGEST_CACHED: usize = 1 << 15;
/// Enough work to hide the cost of handing out a task.
const TASK_ELEMENTS: usize = 1 << 17;

/// A tile's place: some columns of one row, which start on a word.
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
        let block_size = layout.block_cols();
        let whole_words = block_size << 5u32.saturating_sub(block_size.trailing_zeros());
        let unit = whole_words.min(layout.cols()).max(1);
        let holds_blocks = layout.block_rows() == 1 && unit <= LONGEST_CACHED;
        let cols = if holds_blocks { TILE_COLS.next_multiple_of(unit) } else { TILE_COLS };
        let cols = cols.min(layout.cols()).max(1);
        Self { layout, cols, per_row: layout.cols().div_ceil(cols), holds_blocks }
    }

    pub fn count(&self) -> usize {
        self.layout.rows() * self.per_row
    }

    pub fn per_task(&self) -> usize {
        TASK_ELEMENTS.div_ceil(self.cols)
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
    /// down the columns, so that neighbours can share qparams that are costly to repeat.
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

/// A tile that takes its qparams from a buffer.
pub(crate) struct GivenTile<'a> {
    tiling: Tiling<'a>,
    reader: QParamReader<'a>,
    thresholds: &'a [f32],
    tile: Tile,
    /// The first block, the column in it and the length that `tile` was last set for.
    holds: Option<[usize; 3]>,
}

impl<'a> GivenTile<'a> {
    pub(super) fn new(arch: Arch, reader: QParamReader<'a>, uses: Uses) -> Self {
        let tiling = Tiling::new(reader.layout);
        let tile = Tile::new(arch, reader.layout, tiling.cols, uses);
        Self { tiling, reader, thresholds: &[], tile, holds: None }
    }

    pub fn decoder(arch: Arch, reader: QParamReader<'a>) -> Self {
        Self::new(arch, reader, Uses::DECODING)
    }

    /// Encodes by these, if there are any, in place of those that the scales give.
    pub(super) fn with_thresholds(self, thresholds: &'a [f32]) -> Self {
        Self { thresholds, ..self }
    }

    pub(super) fn at(&mut self, span: Span) -> &mut Tile {
        let (layout, tile) = (self.tiling.layout, &mut self.tile);
        let (first, block_size) = (self.tiling.first_block(span), layout.block_cols());
        let inset = if layout.grid_cols() == 1 { 0 } else { span.col % block_size };
        if self.holds.replace([first, inset, span.len]) == self.holds {
            return tile;
        }
        let count = (inset + span.len).div_ceil(block_size);
        let [decoding, encoding] = &mut tile.blocks;
        if tile.uses.encodes {
            for block in 0..count {
                let mut inverse =
                    qparams::inverse(self.reader.stored(first + block), layout.format());
                inverse.scale =
                    self.thresholds.get(first + block).copied().unwrap_or(inverse.scale);
                encoding.set(block, inverse);
            }
        }
        if tile.uses.decodes {
            let (scales, zero_points) =
                (&mut decoding.scales[..count], &mut decoding.zero_points[..count]);
            read_qparams::fill(tile.arch, self.reader, first, scales, zero_points);
        }
        tile.broadcast(span.len, BlockSizes { first: block_size - inset, others: block_size });
        tile
    }

    /// Decodes a whole row.
    pub fn decode_row(&mut self, codes: &[u32], row: usize, output: &mut [f32]) {
        let tiling = self.tiling;
        for span in tiling.row(row) {
            self.at(span).decode(&codes[tiling.words(span)], &mut output[span.col..][..span.len]);
        }
    }
}
