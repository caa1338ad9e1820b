//! Whether the tensor cores can take a matmul, and in which tiles.

use cubecl::{features::MmaConfig, ir::FloatKind, prelude::*};

use super::{
    kernel::{Kernel, Scaling},
    pairs::Pairing,
    tile::Tile,
};
use crate::{
    Layout, ScaleType,
    device::{
        hopper,
        io::input::Matrix,
        launch::teams::processors,
        matmul::{routes::Batch, weight::ChunkShape},
    },
    format::element::Minifloat,
};

/// The fewest steps that are worth a separate cube.
const SPLIT_STEPS: usize = 4;

pub(in crate::device::matmul) struct Plan {
    pub(super) kernel: Kernel,
    /// How many cubes divide the columns of an output. Each takes `steps` steps.
    pub(super) splits: usize,
    pub(super) steps: usize,
}

impl Plan {
    pub fn new(client: &Client, input: &Matrix, layout: &Layout, batch: Batch<'_>) -> Option<Self> {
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
        let scales_levels = batch.rows > 2 && is_exact && !format.has_offset();
        // Warpgroups stage four pieces at a time, and narrow loads leave too few registers for
        // that.
        let has_warpgroups =
            hopper::is_present(client) && batch.rows > 32 && input.has_widest_vectors();
        // Small blocks make short K-tiles, and then warpgroups are faster with weights rounded to
        // bf16.
        let prefers_values =
            has_warpgroups && dtype == FloatKind::BF16.into() && !layout.keeps_together(64);
        let options = [
            (
                Scaling::Chunks { rows: batch.rows },
                levels,
                batch.rows <= 2 && (is_exact || is_close),
            ),
            (Scaling::Weights, levels, scales_levels && has_short_scales && parts(levels) == 1),
            (Scaling::KTiles, levels, scales_levels && !prefers_values),
            (Scaling::Decoded, Pairing::scaled(format), batch.rows > 2),
        ];
        let (scaling, pairing, chunk) =
            options.into_iter().filter(|option| option.2).find_map(|(scaling, pairing, _)| {
                Some((scaling, pairing, longest_chunk(input, layout, batch, scaling, pairing)?))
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
        let mut kernel = Kernel { pairing, scaling, tile: Tile::default(), chunk, parts };
        let by_warpgroups = warpgroup_tile(kernel, batch, layout, processors);
        kernel.tile = (by_warpgroups.filter(|_| has_warpgroups))
            .unwrap_or_else(|| plane_tile(kernel, batch, processors));
        while 2 * 16 * kernel.buffer_size() + 4 * (kernel.tile.sums_size() + table)
            > hardware.max_shared_memory_size
        {
            kernel.tile.along = Some(kernel.tile.along / 2).filter(|&along| along > 0)?;
        }

        // Split-K costs a second launch, which pays only for a batch.
        let tile = kernel.tile;
        let steps = tile.steps(chunk, layout);
        let splits = match tile.along {
            1 => (processors / tile.cubes(batch)).min(steps / SPLIT_STEPS).max(1),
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

fn longest_chunk(
    input: &Matrix,
    layout: &Layout,
    batch: Batch<'_>,
    scaling: Scaling,
    pairing: Pairing,
) -> Option<ChunkShape> {
    let format = layout.format();
    // Long chunks take registers, which a batch lacks if its codes are wide or its input is read
    // value by value.
    let is_cramped =
        (batch.rows > 2 && format.bits() >= 8) || (batch.rows > 32 && input.width(8) == 1);
    // One long row is bound by the number of loads, which long chunks make fewer.
    let is_long = batch.rows <= 2 && layout.cols() >= 2048 && format.bits() < 7;
    let longest = match (is_long, is_cramped) {
        (true, _) => (128 / format.bits()).max(64),
        (_, true) => format.chunk_cols().max(16),
        _ => 32,
    };
    let lengths = [128, 64, 32, 16, 8]
        .into_iter()
        .filter(|chunk| (format.chunk_cols()..=longest).contains(chunk));
    lengths.filter_map(|chunk| ChunkShape::new(layout, chunk)).find(|chunk| {
        chunk.segment_cols() >= 2 * pairing.gap()
            && (scaling != Scaling::KTiles || layout.keeps_together(4 * chunk.cols))
    })
}

/// The tile that was fastest on an H100. Few input rows are bound by memory, so their planes
/// split the columns to have more loads in flight. A batch shares its input among more weights.
fn plane_tile(kernel: Kernel, batch: Batch<'_>, processors: usize) -> Tile {
    let Kernel { scaling, parts, pairing, chunk, .. } = kernel;
    let inputs = batch.rows.div_ceil(8).next_power_of_two().min(8);
    let tile =
        |weights, across, along, depth| Tile { weights, inputs, depth, across, along, batch: 0 };
    // `first` if it gives each multiprocessor at least `quarters / 4` cubes, else `second`.
    let if_fills = |first: Tile, quarters: usize, second: Tile| {
        if 4 * first.cubes(batch) >= quarters * processors { first } else { second }
    };
    // A lookup table of pairs, or the input's sums for many segments, pay off over more weights.
    let shares = pairing.listed() > 0 || (pairing.format.has_offset() && chunk.segments > 2);
    match (scaling, inputs) {
        (Scaling::Chunks { .. }, _) if chunk.cols >= 64 => {
            let weights = 1 + usize::from(shares);
            if_fills(tile(weights, 1, 4, 1), 12 / weights, tile(1, 1, 8, 1))
        }
        (Scaling::Chunks { .. }, _) => if_fills(tile(1, 1, 4, 2), 12, tile(1, 1, 8, 2)),
        (Scaling::Decoded, 1 | 2) if parts > 1 => if_fills(tile(2, 2, 4, 1), 3, tile(1, 2, 4, 1)),
        (Scaling::KTiles, 1 | 2) => if_fills(tile(2, 2, 4, 2 / parts), 3, tile(1, 2, 8 / parts, 1)),
        (_, 1 | 2) => if_fills(tile(2, 2, 8, 1), 3, tile(1, 2, 8, 1)),
        (_, 4) => if_fills(tile(2, 2, 4, 1), 3, tile(1, 2, 4, 1)),
        (Scaling::Weights, _) => if_fills(tile(2, 4, 1, 1), 6, tile(2, 8, 1, 1)),
        _ => tile(2, 8, 1, 1),
    }
}

/// The same for Hopper's warpgroups, where they were faster than single planes.
fn warpgroup_tile(
    kernel: Kernel,
    batch: Batch<'_>,
    layout: &Layout,
    processors: usize,
) -> Option<Tile> {
    let Kernel { scaling, parts, pairing, chunk, .. } = kernel;
    let tile = |warpgroups: usize, weights, inputs, depth, batch| Tile {
        weights,
        inputs,
        depth,
        across: 4 * warpgroups,
        along: 1,
        batch,
    };
    let fills = |tile: &Tile| {
        let splits = (tile.steps(chunk, layout) / SPLIT_STEPS).max(1);
        4 * splits * tile.cubes(batch) >= 3 * processors
    };
    let wide = |tile: Tile| Some(tile).filter(|tile| batch.rows > 64 && fills(tile));
    let deep = Some(tile(4, 1, 8, 2, 1)).filter(fills);
    // A second set of sums, a second part or a longer piece takes registers, so fewer warpgroups
    // fit.
    let is_plain = scaling.is_in_weights() && parts == 1;
    match (is_plain, chunk.cols, pairing.gap()) {
        (true, 32, ..=4) => wide(tile(4, 1, 16, 1, 1)).or(deep).or(Some(tile(4, 1, 8, 1, 4))),
        (true, 32, 8) => wide(tile(2, 2, 16, 1, 1)),
        (true, 16, _) => wide(tile(2, 2, 16, 1, 1)).or(deep),
        (false, 32, ..=4) => wide(tile(2, 1, 16, 1, 4 / parts)),
        _ => None,
    }
}
