//! The input in the order in which it is read, and its product with a panel.

use std::ops::Range;

use bytemuck::Zeroable;
use pulp::Simd;

use crate::host::runtime::pool::{self, Disjoint};

/// The most input rows that are multiplied at once. With two vectors of weights they fill 16 registers.
const STRIP: usize = 6;
/// The columns of one turn of the loop.
const RUN: usize = 4;
/// Enough values to copy to hide the cost of handing out a task.
const TASK_VALUES: usize = 1 << 15;

type Run = [f32; RUN];

/// For each panel's columns, and in those for each strip of rows, a run of each row in turn.
pub(super) struct Strips {
    runs: Vec<Run>,
    strips: Vec<Range<usize>>,
    rows: usize,
    cols: usize,
    panel_cols: usize,
}

impl Strips {
    pub fn new(input: &[f32], cols: usize, panel_cols: usize) -> Self {
        let rows = input.len() / cols;
        // A thin last strip would wait for its own sums.
        let count = rows.div_ceil(STRIP);
        let strips: Vec<_> =
            (0..count).map(|at| at * rows / count..(at + 1) * rows / count).collect();
        let mut runs = vec![[0.0; RUN]; rows * cols.div_ceil(RUN)];
        let shared = Disjoint::new(&mut runs);
        pool::for_ranges(cols, (TASK_VALUES / rows).next_multiple_of(panel_cols), |own| {
            for col in own.step_by(panel_cols) {
                let width = panel_cols.min(cols - col);
                for strip in &strips {
                    let place = place(rows, strip, col, width);
                    // SAFETY: each task has its own panels.
                    let runs = unsafe { shared.part(place.start, place.len()) };
                    for (at, row) in strip.clone().enumerate() {
                        let (whole, rest) = input[row * cols + col..][..width].as_chunks::<RUN>();
                        for (runs, run) in runs.chunks_exact_mut(strip.len()).zip(whole) {
                            runs[at] = *run;
                        }
                        if !rest.is_empty() {
                            runs[whole.len() * strip.len() + at][..rest.len()]
                                .copy_from_slice(rest);
                        }
                    }
                }
            }
        });
        Self { runs, strips, rows, cols, panel_cols }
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
        panel[width..width.next_multiple_of(RUN)].fill([S::f32s::zeroed(); VECTORS]);
        for strip in &self.strips {
            let (runs, sums) =
                (&self.runs[place(self.rows, strip, col, width)], &mut sums[strip.clone()]);
            match strip.len() {
                1 => add_products::<S, VECTORS, 1>(simd, runs, panel, sums),
                2 => add_products::<S, VECTORS, 2>(simd, runs, panel, sums),
                3 => add_products::<S, VECTORS, 3>(simd, runs, panel, sums),
                4 => add_products::<S, VECTORS, 4>(simd, runs, panel, sums),
                5 => add_products::<S, VECTORS, 5>(simd, runs, panel, sums),
                _ => add_products::<S, VECTORS, STRIP>(simd, runs, panel, sums),
            }
        }
    }
}

/// Where a strip's runs are for the `width` columns from `col` on, among those of all `rows`.
#[inline(always)]
fn place(rows: usize, strip: &Range<usize>, col: usize, width: usize) -> Range<usize> {
    let (start, each) = (col / RUN * rows, width.div_ceil(RUN));
    start + strip.start * each..start + strip.end * each
}

#[inline(always)]
fn add_products<S: Simd, const VECTORS: usize, const ROWS: usize>(
    simd: S,
    runs: &[Run],
    panel: &[[S::f32s; VECTORS]],
    totals: &mut [[S::f32s; VECTORS]],
) {
    let totals = totals.as_mut_array::<ROWS>().expect("the strip has this many rows");
    let mut sums = *totals;
    for (runs, weights) in runs.as_chunks::<ROWS>().0.iter().zip(panel.as_chunks::<RUN>().0) {
        for col in 0..RUN {
            for row in 0..ROWS {
                let input = simd.splat_f32s(runs[row][col]);
                for (sum, &weight) in sums[row].iter_mut().zip(&weights[col]) {
                    *sum = simd.mul_add_e_f32s(input, weight, *sum);
                }
            }
        }
    }
    *totals = sums;
}
