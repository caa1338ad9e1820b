//! The input in the order in which it is read, and its product with a panel.

use std::ops::Range;

use bytemuck::Zeroable;
use pulp::Simd;

use crate::host::runtime::pool::{self, Disjoint};

/// The most input rows that are multiplied at once. With two vectors of weights they fill 16 registers.
const TILE_ROWS: usize = 6;
/// The columns of one turn of the loop.
const CHUNK: usize = 4;
/// Enough values to copy to hide the cost of handing out a task.
const TASK_VALUES: usize = 1 << 15;

type Chunk = [f32; CHUNK];

/// For each panel's columns, and in those for each tile of rows, a chunk of each row in turn.
pub(super) struct PackedInput {
    chunks: Vec<Chunk>,
    tiles: Vec<Range<usize>>,
    rows: usize,
    cols: usize,
    panel_cols: usize,
}

impl PackedInput {
    pub fn new(input: &[f32], cols: usize, panel_cols: usize) -> Self {
        let rows = input.len() / cols;
        // A thin last tile would wait for its own sums.
        let count = rows.div_ceil(TILE_ROWS);
        let tiles: Vec<_> =
            (0..count).map(|at| at * rows / count..(at + 1) * rows / count).collect();
        let mut chunks = vec![[0.0; CHUNK]; rows * cols.div_ceil(CHUNK)];
        let shared = Disjoint::new(&mut chunks);
        pool::for_ranges(cols, (TASK_VALUES / rows).next_multiple_of(panel_cols), |task| {
            for col in task.step_by(panel_cols) {
                let width = panel_cols.min(cols - col);
                for tile in &tiles {
                    let place = place(rows, tile, col, width);
                    // SAFETY: each task has its own panels.
                    let chunks = unsafe { shared.part(place.start, place.len()) };
                    for (at, row) in tile.clone().enumerate() {
                        let (whole, rest) = input[row * cols + col..][..width].as_chunks::<CHUNK>();
                        for (chunks, chunk) in chunks.chunks_exact_mut(tile.len()).zip(whole) {
                            chunks[at] = *chunk;
                        }
                        if !rest.is_empty() {
                            chunks[whole.len() * tile.len() + at][..rest.len()]
                                .copy_from_slice(rest);
                        }
                    }
                }
            }
        });
        Self { chunks, tiles, rows, cols, panel_cols }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Adds to each row's sums its product with the panel that starts at `col`.
    #[inline(always)]
    pub fn multiply<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        col: usize,
        panel: &mut [[S::f32s; VECTORS]],
        sums: &mut [[S::f32s; VECTORS]],
    ) {
        let width = self.panel_cols.min(self.cols - col);
        // What lies past a row's end need not be finite.
        panel[width..width.next_multiple_of(CHUNK)].fill([S::f32s::zeroed(); VECTORS]);
        for tile in &self.tiles {
            let (chunks, sums) =
                (&self.chunks[place(self.rows, tile, col, width)], &mut sums[tile.clone()]);
            match tile.len() {
                1 => add_products::<S, VECTORS, 1>(simd, chunks, panel, sums),
                2 => add_products::<S, VECTORS, 2>(simd, chunks, panel, sums),
                3 => add_products::<S, VECTORS, 3>(simd, chunks, panel, sums),
                4 => add_products::<S, VECTORS, 4>(simd, chunks, panel, sums),
                5 => add_products::<S, VECTORS, 5>(simd, chunks, panel, sums),
                _ => add_products::<S, VECTORS, TILE_ROWS>(simd, chunks, panel, sums),
            }
        }
    }
}

/// Where a tile's chunks are for the `width` columns from `col` on, among those of all `rows`.
#[inline(always)]
fn place(rows: usize, tile: &Range<usize>, col: usize, width: usize) -> Range<usize> {
    let (start, each) = (col / CHUNK * rows, width.div_ceil(CHUNK));
    start + tile.start * each..start + tile.end * each
}

#[inline(always)]
fn add_products<S: Simd, const VECTORS: usize, const ROWS: usize>(
    simd: S,
    chunks: &[Chunk],
    panel: &[[S::f32s; VECTORS]],
    totals: &mut [[S::f32s; VECTORS]],
) {
    let totals = totals.as_mut_array::<ROWS>().expect("the tile has this many rows");
    let mut sums = *totals;
    for (chunks, weights) in chunks.as_chunks::<ROWS>().0.iter().zip(panel.as_chunks::<CHUNK>().0) {
        for col in 0..CHUNK {
            for row in 0..ROWS {
                let input = simd.splat_f32s(chunks[row][col]);
                for (sum, &weight) in sums[row].iter_mut().zip(&weights[col]) {
                    *sum = simd.mul_add_e_f32s(input, weight, *sum);
                }
            }
        }
    }
    *totals = sums;
}
