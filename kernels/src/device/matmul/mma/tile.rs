//! How a cube divides its work.

use super::plan::{Kernel, Scaling};
use crate::{Layout, device::matmul::weight::RunShape};

/// The fewest steps that are worth a cube of their own.
pub(super) const SPLIT_STEPS: usize = 4;

/// The work of a plane, and how the planes of a cube are arranged. Each is a power of two.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Tile {
    /// A plane's tiles of 16 weight rows.
    pub weights: usize,
    /// A plane's tiles of 8 input rows.
    pub inputs: usize,
    /// A plane's spans in a step.
    pub depth: usize,
    /// Planes with their own weight rows.
    pub across: usize,
    /// Planes with their own spans.
    pub along: usize,
    /// The vectors that Hopper's groups of planes multiply at a time, or 0 if planes work alone.
    pub batch: usize,
}

impl Tile {
    /// The tile that was fastest on an H100. Few input rows are bound by memory, so their planes
    /// split the columns to have more loads in flight. A batch shares its input among more weights.
    pub fn choose(
        kernel: Kernel,
        input_rows: usize,
        weight_rows: usize,
        processors: usize,
    ) -> Self {
        let Kernel { scaling, parts, pairing, run, .. } = kernel;
        let inputs = input_rows.div_ceil(8).next_power_of_two().min(8);
        let tile = |weights, across, along, depth| Self {
            weights,
            inputs,
            depth,
            across,
            along,
            batch: 0,
        };
        // The first, if there are this many quarters of a cube of it for each processor.
        let if_fills = |first: Self, quarters: usize, second: Self| {
            if 4 * first.cubes(input_rows, weight_rows) >= quarters * processors {
                first
            } else {
                second
            }
        };
        // A list of pairs, or the sums of many segments, are worth sharing among more weights.
        let shares = pairing.listed() > 0 || (pairing.format.has_offset() && run.segments > 2);
        match (scaling, inputs) {
            (Scaling::Runs { .. }, _) if run.cols >= 64 => {
                let weights = 1 + usize::from(shares);
                if_fills(tile(weights, 1, 4, 1), 12 / weights, tile(1, 1, 8, 1))
            }
            (Scaling::Runs { .. }, _) => if_fills(tile(1, 1, 4, 2), 12, tile(1, 1, 8, 2)),
            (Scaling::Decoded, 1 | 2) if parts > 1 => {
                if_fills(tile(2, 2, 4, 1), 3, tile(1, 2, 4, 1))
            }
            (Scaling::Spans, 1 | 2) => {
                if_fills(tile(2, 2, 4, 2 / parts), 3, tile(1, 2, 8 / parts, 1))
            }
            (_, 1 | 2) => if_fills(tile(2, 2, 8, 1), 3, tile(1, 2, 8, 1)),
            (_, 4) => if_fills(tile(2, 2, 4, 1), 3, tile(1, 2, 4, 1)),
            (Scaling::Weights, _) => if_fills(tile(2, 4, 1, 1), 6, tile(2, 8, 1, 1)),
            _ => tile(2, 8, 1, 1),
        }
    }

    /// The same for Hopper's groups, where they were faster than planes alone.
    pub fn for_groups(
        kernel: Kernel,
        input_rows: usize,
        layout: &Layout,
        processors: usize,
    ) -> Option<Self> {
        let Kernel { scaling, parts, pairing, run, .. } = kernel;
        let tile = |groups: usize, weights, inputs, depth, batch| Self {
            weights,
            inputs,
            depth,
            across: 4 * groups,
            along: 1,
            batch,
        };
        let fills = |tile: &Self| {
            let splits = (tile.steps(run, layout) / SPLIT_STEPS).max(1);
            4 * splits * tile.cubes(input_rows, layout.rows()) >= 3 * processors
        };
        let wide = |tile: Self| Some(tile).filter(|tile| input_rows > 64 && fills(tile));
        let deep = Some(tile(4, 1, 8, 2, 1)).filter(fills);
        // A second set of sums, a second part or a longer chunk needs the registers of fewer groups.
        let is_plain = scaling.is_in_weights() && parts == 1;
        match (is_plain, run.cols, pairing.gap()) {
            (true, 32, ..=4) => wide(tile(4, 1, 16, 1, 1)).or(deep).or(Some(tile(4, 1, 8, 1, 4))),
            (true, 32, 8) => wide(tile(2, 2, 16, 1, 1)),
            (true, 16, _) => wide(tile(2, 2, 16, 1, 1)).or(deep),
            (false, 32, ..=4) => wide(tile(2, 1, 16, 1, 4 / parts)),
            _ => None,
        }
    }

    pub fn steps(self, run: RunShape, layout: &Layout) -> usize {
        layout.cols().div_ceil(4 * run.cols * self.spans())
    }

    pub fn cubes(self, input_rows: usize, weight_rows: usize) -> usize {
        input_rows.div_ceil(self.input_rows()) * weight_rows.div_ceil(self.weight_rows())
    }

    pub fn is_grouped(self) -> bool {
        self.batch > 0
    }

    pub fn planes(self) -> usize {
        self.across * self.along
    }

    pub fn weight_rows(self) -> usize {
        16 * self.weights * self.across
    }

    pub fn input_rows(self) -> usize {
        8 * self.inputs
    }

    pub fn spans(self) -> usize {
        self.depth * self.along
    }
}
