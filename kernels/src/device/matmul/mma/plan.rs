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
        launch::{operand::check_floats, teams::processors},
        matmul::{routes::Batch, weight::ChunkShape},
    },
    format::element::Minifloat,
};

/// The fewest steps that are worth a separate cube.
const SPLIT_STEPS: usize = 4;
/// From this many weights, a launch that prepares a small batch's input pays.
const LARGE: usize = 1 << 23;

#[derive(Clone, Copy)]
pub(in crate::device::matmul) struct Plan {
    pub(super) kernel: Kernel,
    /// How many cubes divide the columns of an output. Each takes `steps` steps.
    pub(super) splits: usize,
    pub(super) steps: usize,
}

impl Plan {
    pub fn new(client: &Client, input: &Matrix, layout: &Layout, batch: Batch<'_>) -> Option<Self> {
        let by_warpgroups = takes_warpgroups(client, input, layout, batch)
            .then(|| for_warpgroups(client, input, layout, batch));
        let kernel =
            by_warpgroups.flatten().or_else(|| for_planes(client, input, layout, batch))?;
        let (a_type, cd_type) = (kernel.pairing.dtype(), ElemType::Float(FloatKind::F32));
        let config = MmaConfig { a_type, b_type: a_type, cd_type, m: 16, n: 8, k: 16 };
        if layout.format().element.overflows() || !client.features().matmul.mma.contains(&config) {
            return None;
        }
        // Split-K costs a second launch, which pays only for a batch.
        let (tile, steps) = (kernel.tile, kernel.tile.steps(kernel.chunk, layout));
        // A multiprocessor has room for two of the narrower cubes of warpgroups.
        let room =
            processors(client) * if tile.uses_warpgroups && tile.inputs <= 8 { 2 } else { 1 };
        let splits = match tile.along {
            1 => (room / tile.cubes(batch)).min(steps / SPLIT_STEPS).max(1),
            _ => 1,
        };
        let steps_each = steps.div_ceil(splits);
        Some(Self { kernel, splits: steps.div_ceil(steps_each), steps: steps_each })
    }

    /// The columns that its steps cover.
    pub(super) fn cols(&self) -> usize {
        self.splits * self.steps * self.kernel.tile.k_tiles() * 4 * self.kernel.chunk.cols
    }
}

fn takes_warpgroups(client: &Client, input: &Matrix, layout: &Layout, batch: Batch<'_>) -> bool {
    let has_rows = match batch.is_gathered() {
        true => batch.rows > 1,
        false => batch.rows > if layout.elements() >= LARGE { 16 } else { 32 },
    };
    hopper::is_present(client)
        && has_rows
        && input.tensor.dtype.size() <= 4
        && layout.format().bits() <= 8
}

/// Whether a level times its scale is rounded only once in the pairs' type.
fn scales_levels(levels: Pairing) -> bool {
    let has_short_scales = match levels.format.scale_type() {
        Some(ScaleType::Bf16 | ScaleType::E8M0 | ScaleType::PlainE4M3) => true,
        Some(ScaleType::F16) => levels.half == Minifloat::F16,
        _ => false,
    };
    has_short_scales && levels.level_error() == 0.0 && !levels.format.has_offset()
}

fn for_warpgroups(
    client: &Client,
    input: &Matrix,
    layout: &Layout,
    batch: Batch<'_>,
) -> Option<Kernel> {
    let is_bf16 = input.tensor.dtype == FloatKind::BF16.into();
    let (format, half) = (layout.format(), if is_bf16 { Minifloat::BF16 } else { Minifloat::F16 });
    let levels = Some((Scaling::Weights, Pairing::new(format, half)))
        .filter(|option| scales_levels(option.1));
    let kernel = levels
        .into_iter()
        .chain([(Scaling::Decoded, Pairing::scaled(format, half))])
        .find_map(|(scaling, pairing)| {
            // Long chunks of wide codes take too many registers.
            let longest = if format.bits() < 8 { 32 } else { 16 };
            let chunk = longest_chunk(layout, scaling, pairing, longest)
                .filter(|chunk| chunk.cols >= 16)?;
            Some(Kernel { pairing, scaling, tile: Tile::default(), chunk, parts: 1 })
        })?;
    let tile = warpgroup_tile(kernel.chunk, batch, layout, processors(client));
    // The prepared input is padded to whole tiles and steps, and must fit in a buffer.
    let padded = [
        batch.tiles(tile.input_rows()) * tile.input_rows(),
        2 * layout.cols().next_multiple_of(256),
    ];
    check_floats(client, "input", &padded, kernel.pairing.dtype()).ok()?;
    Some(Kernel { tile, ..kernel })
}

fn for_planes(
    client: &Client,
    input: &Matrix,
    layout: &Layout,
    batch: Batch<'_>,
) -> Option<Kernel> {
    let (format, dtype) = (layout.format(), input.tensor.dtype);
    let is_f16 = dtype == FloatKind::F16.into();
    let levels = Pairing::new(format, if is_f16 { Minifloat::F16 } else { Minifloat::BF16 });
    let parts = |pairing: Pairing| if dtype == pairing.dtype() { 1 } else { 2 };
    let is_exact = levels.level_error() == 0.0;
    // A codebook's levels may be rounded as the input was.
    let is_close =
        parts(levels) == 1 && levels.level_error() <= 1.0 / (2 << levels.half.mantissa) as f32;
    let options = [
        (Scaling::Chunks { rows: batch.rows }, levels, batch.rows <= 2 && (is_exact || is_close)),
        (Scaling::Weights, levels, batch.rows > 2 && scales_levels(levels) && parts(levels) == 1),
        (Scaling::KTiles, levels, batch.rows > 2 && is_exact && !format.has_offset()),
        // Without a prescale, scaled values need the range of bf16.
        (Scaling::Decoded, Pairing::scaled(format, Minifloat::BF16), batch.rows > 2),
    ];
    // Long chunks take registers, which a batch lacks if its codes are wide or its input is read
    // value by value.
    let is_cramped =
        (batch.rows > 2 && format.bits() >= 8) || (batch.rows > 32 && input.width(8) == 1);
    // One long row is bound by the number of loads, which long chunks make fewer.
    let has_long_rows =
        layout.cols() >= 2048 || (batch.is_gathered() && layout.cols().is_multiple_of(256));
    let is_long = batch.rows <= 2 && has_long_rows && format.bits() < 7;
    let longest = match (is_long, is_cramped) {
        (true, _) => (128 / format.bits()).max(64),
        (_, true) => format.chunk_cols().max(16),
        _ => 32,
    };
    let mut kernel =
        options.into_iter().filter(|option| option.2).find_map(|(scaling, pairing, _)| {
            let chunk = longest_chunk(layout, scaling, pairing, longest)?;
            Some(Kernel { pairing, scaling, tile: Tile::default(), chunk, parts: parts(pairing) })
        })?;
    kernel.tile = plane_tile(kernel, batch, processors(client));
    if batch.is_gathered() {
        kernel.tile.along = kernel
            .tile
            .along
            .min(layout.cols().div_ceil(4 * kernel.chunk.cols * kernel.tile.depth));
    }
    let table = format.element.table().len() + 32 * kernel.pairing.listed() + 8;
    while 2 * 16 * kernel.buffer_size() + 4 * (kernel.tile.sums_size() + table)
        > client.properties().hardware.max_shared_memory_size
    {
        kernel.tile.along = Some(kernel.tile.along / 2).filter(|&along| along > 0)?;
    }
    Some(kernel)
}

/// Whether a launch that pads the input's rows would save more time than it takes.
pub(in crate::device::matmul) fn repays_padding(
    client: &Client,
    input: &Matrix,
    layout: &Layout,
    batch: Batch<'_>,
) -> bool {
    let is_large = batch.rows > 8
        && layout.elements() >= LARGE
        && !takes_warpgroups(client, input, layout, batch);
    is_large && !input.has_widest_vectors() && hopper::is_present(client)
}

fn longest_chunk(
    layout: &Layout,
    scaling: Scaling,
    pairing: Pairing,
    longest: usize,
) -> Option<ChunkShape> {
    let format = layout.format();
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
    let tile = |weights, across, along, depth| Tile {
        weights,
        inputs,
        depth,
        across,
        along,
        uses_warpgroups: false,
    };
    // `first` if it gives each multiprocessor at least `quarters / 4` cubes, else `second`.
    let if_fills = |first: Tile, quarters: usize, second: Tile| {
        if 4 * first.cubes(batch) >= quarters * processors { first } else { second }
    };
    // A lookup table of pairs, or the input's sums for many segments, pay off over more weights.
    let shares = pairing.listed() > 0 || (pairing.format.has_offset() && chunk.segments > 2);
    match (scaling, inputs) {
        (Scaling::Chunks { .. }, _) if chunk.cols >= 64 => {
            let weights = 1 + usize::from(shares);
            if_fills(tile(weights, 1, 4, 1), 10 / weights, tile(1, 1, 8, 1))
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

/// The same for two of Hopper's warpgroups. The more input rows share a decoded weight the better, while
/// there are cubes or columns enough to fill the device.
fn warpgroup_tile(chunk: ChunkShape, batch: Batch<'_>, layout: &Layout, processors: usize) -> Tile {
    let tile = |most_rows: usize| {
        let rows =
            batch.rows.div_ceil(batch.rows.div_ceil(most_rows)).next_multiple_of(most_rows / 4);
        let depth = if most_rows > 128 { 32 } else { 64 } / chunk.cols;
        Tile { weights: 1, inputs: rows / 8, depth, across: 8, along: 1, uses_warpgroups: true }
    };
    let fills = |tile: &Tile, split_cols: usize| {
        4 * tile.cubes(batch) * (layout.cols() / split_cols).max(1) >= 3 * processors
    };
    let options = [(256, 4096), (128, 1024)].into_iter().filter(|option| 2 * batch.rows > option.0);
    options
        .map(|(rows, cols)| (tile(rows), cols))
        .find(|(tile, cols)| fills(tile, *cols))
        .map_or(tile(64), |option| option.0)
}
