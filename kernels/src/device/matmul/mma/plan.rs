//! Whether the tensor cores can take a matmul, and in which tiles.

use cubecl::{features::MmaConfig, ir::FloatKind, prelude::*};

use super::{
    pairs::Pairing,
    tile::{SPLIT_STEPS, Tile},
};
use crate::{
    Layout, ScaleType,
    device::{
        hopper,
        launch::teams::processors,
        matmul::{Matrix, weight::RunShape},
    },
    format::element::Minifloat,
};

/// Where scales are applied. Unscaled levels have few bits, so their products are exact.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Scaling {
    /// To each run's sum. One or two input rows leave the product's columns spare, so each of a
    /// span's runs gets its own: the input is block diagonal.
    Runs { rows: usize },
    /// To each span's sum, which takes a second set of sums.
    Spans,
    /// To the weights, where the input's type holds a scale exactly. f16 takes [gains](super::gains).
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
        let has_short_scales = match format.scale_type() {
            Some(ScaleType::Bf16 | ScaleType::E8M0 | ScaleType::PlainE4M3) => true,
            Some(ScaleType::F16) => is_f16,
            _ => false,
        };
        let scales_levels = input.rows > 2 && is_exact && !format.has_offset();
        // Groups stage their input four vectors at a time, which narrow ones leave no registers for.
        let has_groups =
            hopper::is_present(client) && input.rows > 32 && input.has_widest_vectors();
        // Small blocks make short spans, and groups do better to round the weights to bf16.
        let prefers_values =
            has_groups && dtype == FloatKind::BF16.into() && !layout.keeps_together(64);
        let options = [
            (Scaling::Runs { rows: input.rows }, levels, input.rows <= 2 && (is_exact || is_close)),
            (Scaling::Weights, levels, scales_levels && has_short_scales && parts(levels) == 1),
            (Scaling::Spans, levels, scales_levels && !prefers_values),
            (Scaling::Decoded, Pairing::scaled(format), input.rows > 2),
        ];
        let (scaling, pairing, run) =
            options.into_iter().filter(|option| option.2).find_map(|(scaling, pairing, _)| {
                Some((scaling, pairing, longest_run(input, layout, scaling, pairing)?))
            })?;
        let (a_type, cd_type) = (pairing.dtype(), ElemType::Float(FloatKind::F32));
        let config = MmaConfig { a_type, b_type: a_type, cd_type, m: 16, n: 8, k: 16 };
        if format.element.overflows() || !client.features().matmul.mma.contains(&config) {
            return None;
        }

        let (parts, table) =
            (parts(pairing), format.element.table().len() + 32 * pairing.listed() + 8);
        let hardware = &client.properties().hardware;
        let processors = processors(client);
        let mut kernel = Kernel { pairing, scaling, tile: Tile::default(), run, parts };
        let grouped = Tile::for_groups(kernel, input.rows, layout, processors);
        kernel.tile = (grouped.filter(|_| has_groups))
            .unwrap_or_else(|| Tile::choose(kernel, input.rows, layout.rows(), processors));
        while 2 * 16 * kernel.buffer_size() + 4 * (kernel.tile.sums_size() + table)
            > hardware.max_shared_memory_size
        {
            kernel.tile.along = Some(kernel.tile.along / 2).filter(|&along| along > 0)?;
        }

        // Splitting the columns costs a second launch, which only a batch's long steps repay.
        let tile = kernel.tile;
        let steps = tile.steps(run, layout);
        let splits = match tile.along {
            1 => {
                (processors / tile.cubes(input.rows, layout.rows())).min(steps / SPLIT_STEPS).max(1)
            }
            _ => 1,
        };
        let steps_each = steps.div_ceil(splits);
        Some(Self { kernel, splits: steps.div_ceil(steps_each), steps: steps_each })
    }
}

/// Whether a launch that pads the input's rows would save more time than it takes.
pub(in crate::device::matmul) fn repays_padding(
    client: &Client,
    input: &Matrix,
    layout: &Layout,
) -> bool {
    let is_large = input.rows > 8 && layout.elements() >= 1 << 23;
    is_large && !input.has_widest_vectors() && hopper::is_present(client)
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
        (_, true) => format.chunk_cols().max(16),
        _ => 32,
    };
    let lengths = [128, 64, 32, 16, 8]
        .into_iter()
        .filter(|run| (format.chunk_cols()..=longest).contains(run));
    lengths.filter_map(|run| RunShape::new(layout, run)).find(|run| {
        run.segment_cols() >= 2 * pairing.gap()
            && (scaling != Scaling::Spans || layout.keeps_together(4 * run.cols))
    })
}
