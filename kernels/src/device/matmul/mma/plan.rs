//! Whether the tensor cores can take a matmul, and in which tiles.

use cubecl::{features::MmaConfig, ir::FloatKind, prelude::*};

use super::pairs::Pairing;
use crate::{
    Layout, ScaleType,
    device::matmul::{Matrix, weight::RunShape},
    element::{Element, Minifloat},
};

/// Where scales are applied. Unscaled levels have few bits, so their products are exact.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Scaling {
    /// To each run's sum. One or two input rows leave the product's columns spare, so each of a
    /// span's runs gets its own: the input is block diagonal.
    Runs { rows: usize },
    /// To each span's sum, which takes a second set of sums.
    Spans,
    /// To the weights, where that gives the very bf16 values that dequantizing would.
    Weights,
    /// To the weights in `f32`, which are then split into as many parts as the input.
    Decoded,
}

impl Scaling {
    pub fn is_in_weights(self) -> bool {
        matches!(self, Self::Weights | Self::Decoded)
    }

    pub fn is_diagonal(self) -> bool {
        matches!(self, Self::Runs { .. })
    }
}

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
}

impl Tile {
    /// The tile that was fastest on an H100. Few input rows are bound by memory, so their planes
    /// split the columns to have more loads in flight. A batch shares its input among more weights.
    fn choose(kernel: Kernel, input_rows: usize, weight_rows: usize, processors: usize) -> Self {
        let Kernel { scaling, parts, pairing, run, .. } = kernel;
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
    pub run: RunShape,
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
        let is_f16 = dtype == ElemType::Float(FloatKind::F16);
        let levels = Pairing::new(format, if is_f16 { Minifloat::F16 } else { Minifloat::BF16 });
        let parts = |pairing: Pairing| if dtype == pairing.dtype() { 1 } else { 2 };
        let is_exact = levels.level_error() == 0.0;
        // A codebook's levels may be rounded as the input was.
        let is_close =
            parts(levels) == 1 && levels.level_error() <= 1.0 / (2 << levels.half.mantissa) as f32;
        let has_short_scales = matches!(
            format.scale_type(),
            Some(ScaleType::Bf16 | ScaleType::E8M0 | ScaleType::PlainE4M3)
        );
        let scales_levels = input.rows > 2 && is_exact && !format.has_offset();
        let options = [
            (Scaling::Runs { rows: input.rows }, levels, input.rows <= 2 && (is_exact || is_close)),
            (
                Scaling::Weights,
                levels,
                scales_levels && has_short_scales && !is_f16 && parts(levels) == 1,
            ),
            (Scaling::Spans, levels, scales_levels),
            (Scaling::Decoded, Pairing::scaled(format), input.rows > 2),
        ];
        let (scaling, pairing, run) =
            options.into_iter().filter(|option| option.2).find_map(|(scaling, pairing, _)| {
                Some((scaling, pairing, longest_run(input, layout, scaling, pairing)?))
            })?;
        let (a_type, cd_type) = (pairing.dtype(), ElemType::Float(FloatKind::F32));
        let config = MmaConfig { a_type, b_type: a_type, cd_type, m: 16, n: 8, k: 16 };
        let overflows = matches!(format.element, Element::Float(float) if float.overflows);
        if overflows || !client.features().matmul.mma.contains(&config) {
            return None;
        }

        let (parts, table) =
            (parts(pairing), format.element.table().len() + 32 * pairing.listed() + 8);
        let hardware = &client.properties().hardware;
        let processors = hardware.num_streaming_multiprocessors.unwrap_or(64) as usize;
        let mut kernel = Kernel { pairing, scaling, tile: Tile::default(), run, parts };
        kernel.tile = Tile::choose(kernel, input.rows, layout.rows(), processors);
        while 2 * 16 * kernel.buffer_size() + 4 * (kernel.tile.sums_size() + table)
            > hardware.max_shared_memory_size
        {
            kernel.tile.along = Some(kernel.tile.along / 2).filter(|&along| along > 0)?;
        }

        // Splitting the columns costs a second launch, which only a batch's long steps repay.
        let tile = kernel.tile;
        let steps = layout.cols().div_ceil(4 * run.cols * tile.spans());
        let splits = match tile.along {
            1 => (processors / tile.cubes(input.rows, layout.rows())).min(steps / 4).max(1),
            _ => 1,
        };
        let steps_each = steps.div_ceil(splits);
        Some(Self { kernel, splits: steps.div_ceil(steps_each), steps: steps_each })
    }
}

fn longest_run(
    input: &Matrix,
    layout: &Layout,
    scaling: Scaling,
    pairing: Pairing,
) -> Option<RunShape> {
    let format = layout.format();
    // Long runs take registers, which a batch lacks if its weights are wide or its input is read
    // value by value.
    let is_cramped =
        (input.rows > 2 && format.bits() >= 8) || (input.rows > 32 && input.width(8) == 1);
    // One long row is bound by the number of loads, which long runs make fewer.
    let is_long = input.rows <= 2 && layout.cols() >= 2048 && format.bits() < 7;
    let longest = match (is_long, is_cramped) {
        (true, _) => (128 / format.bits()).max(64),
        (_, true) => format.run().max(16),
        _ => 32,
    };
    let lengths =
        [128, 64, 32, 16, 8].into_iter().filter(|run| (format.run()..=longest).contains(run));
    lengths.filter_map(|run| RunShape::new(layout, run)).find(|run| {
        run.segment_cols() >= 2 * pairing.gap()
            && (scaling != Scaling::Spans || layout.keeps_together(4 * run.cols))
    })
}
