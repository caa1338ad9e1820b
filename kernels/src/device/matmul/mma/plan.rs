//! Whether the tensor cores can take a matmul, and in which tiles.

use cubecl::{features::MmaConfig, ir::FloatKind, prelude::*};

use super::pairs::Pairing;
use crate::{Layout, ScaleType, device::matmul::Matrix, element::Half};

/// Where scales are applied. Unscaled levels are small integers, so their products are exact.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Scaling {
    /// To each run's sum. One or two input rows leave the product's columns spare, so each of a
    /// span's runs gets its own: the input is block diagonal.
    Runs { rows: usize },
    /// To each span's sum, which takes a second set of sums.
    Spans,
    /// To the weights, where that gives the very bf16 values that dequantizing would.
    Weights,
}

impl Scaling {
    pub fn is_diagonal(self) -> bool {
        matches!(self, Self::Runs { .. })
    }
}

/// The work of a plane, and how the planes of a cube are arranged. Each is a power of two.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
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
}

impl Tile {
    /// The tile that was fastest on an H100. Few input rows are bound by memory, so their planes
    /// split the columns to have more loads in flight. A batch shares its input among more weights.
    fn choose(
        scaling: Scaling,
        parts: usize,
        input_rows: usize,
        weight_rows: usize,
        processors: usize,
    ) -> Self {
        let inputs = input_rows.div_ceil(8).next_power_of_two().min(8);
        let tile = |weights, across, along, depth| Self { weights, inputs, depth, across, along };
        // The first, if there are this many quarters of a cube of it for each processor.
        let if_fills = |first: Self, quarters: usize, second: Self| {
            if 4 * first.cubes(input_rows, weight_rows) >= quarters * processors {
                first
            } else {
                second
            }
        };
        match (scaling, inputs) {
            (Scaling::Runs { .. }, _) => if_fills(tile(1, 1, 4, 2), 12, tile(1, 1, 8, 2)),
            (Scaling::Spans, 1 | 2) => {
                if_fills(tile(2, 2, 4, 2 / parts), 3, tile(1, 2, 8 / parts, 1))
            }
            (_, 1 | 2) => if_fills(tile(2, 2, 8, 1), 3, tile(1, 2, 8, 1)),
            (_, 4) => if_fills(tile(2, 2, 4, 1), 3, tile(1, 2, 4, 1)),
            (Scaling::Weights, _) => if_fills(tile(2, 4, 1, 1), 6, tile(2, 8, 1, 1)),
            (Scaling::Spans, _) => tile(2, 8, 1, 1),
        }
    }

    pub fn cubes(self, input_rows: usize, weight_rows: usize) -> usize {
        input_rows.div_ceil(self.input_rows()) * weight_rows.div_ceil(self.weight_rows())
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

/// What the kernel is compiled for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Kernel {
    pub pairing: Pairing,
    pub scaling: Scaling,
    pub tile: Tile,
    pub run: usize,
    /// The 16-bit floats that an input value is split into.
    pub parts: usize,
}

pub(in crate::device::matmul) struct Plan {
    pub(super) kernel: Kernel,
    /// The cubes that share an output, and the steps of each.
    pub(super) splits: usize,
    pub(super) steps: usize,
}

impl Plan {
    pub fn new(client: &Client, input: &Matrix, layout: &Layout) -> Option<Self> {
        let (format, dtype) = (layout.format(), input.tensor.dtype);
        let half = if dtype == ElemType::Float(FloatKind::F16) { Half::F16 } else { Half::Bf16 };
        let pairing = Pairing { format, half };
        let (a_type, cd_type) = (pairing.dtype(), ElemType::Float(FloatKind::F32));
        let config = MmaConfig { a_type, b_type: a_type, cd_type, m: 16, n: 8, k: 16 };
        let is_exact = format.integer().is_some_and(|integer| integer.bits <= 8);
        if !(is_exact && client.features().matmul.mma.contains(&config)) {
            return None;
        }
        let parts = if dtype == a_type { 1 } else { 2 };
        let scaling = match (input.rows, parts, half, format.scale) {
            (rows @ ..=2, ..) => Scaling::Runs { rows },
            (_, 1, Half::Bf16, Some(ScaleType::Bf16)) => Scaling::Weights,
            _ => Scaling::Spans,
        };
        // Long runs take registers, which a batch lacks if its weights are wide or its input is
        // read value by value.
        let is_cramped =
            (input.rows > 2 && format.bits() == 8) || (input.rows > 32 && input.width(8) == 1);
        let longest = format.run().max(if is_cramped { 16 } else { 32 });
        let sharing = if scaling == Scaling::Spans { 4 } else { 1 };
        let suits = |run: &usize| {
            (format.run()..=longest).contains(run) && layout.keeps_together(sharing * run)
        };
        let run = [32, 16, 8].into_iter().find(suits)?;

        let hardware = &client.properties().hardware;
        let processors = hardware.num_streaming_multiprocessors.unwrap_or(64) as usize;
        let tile = Tile::choose(scaling, parts, input.rows, layout.rows(), processors);
        let mut kernel = Kernel { pairing, scaling, tile, run, parts };
        while 2 * 16 * kernel.buffer_size() + 4 * kernel.tile.sums_size()
            > hardware.max_shared_memory_size
        {
            kernel.tile.along = Some(kernel.tile.along / 2).filter(|&along| along > 0)?;
        }

        // Splitting the columns costs a second launch, which only a batch's long steps repay.
        let tile = kernel.tile;
        let steps = layout.cols().div_ceil(4 * run * tile.spans());
        let splits = match tile.along {
            1 => (processors / tile.cubes(input.rows, layout.rows())).min(steps / 4).max(1),
            _ => 1,
        };
        let steps_each = steps.div_ceil(splits);
        Some(Self { kernel, splits: steps.div_ceil(steps_each), steps: steps_each })
    }
}
