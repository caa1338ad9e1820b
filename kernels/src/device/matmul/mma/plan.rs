//! Whether the tensor cores can take a matmul, and in which tiles.

use cubecl::{features::MmaConfig, ir::FloatKind, prelude::*};

use super::{
    kernel::{Kernel, Scaling},
    pairs::Pairing,
    tile::Tile,
    tile_options::{plane_tiles, warpgroup_tiles, with_long_chunks},
    warpgroups::bytes,
};
use crate::{
    Layout,
    device::{
        hopper,
        launch::{operand::check_floats, teams::processors},
        matmul::{Product, weight::ChunkShape},
    },
    format::element::Minifloat,
};

/// The fewest steps that are worth a separate cube.
const SPLIT_STEPS: usize = 4;
/// From this many weights, a launch that prepares a small batch's input pays.
const LARGE: usize = 1 << 23;

/// With fewer input rows the weights' memory sets the pace, and not the products.
const FEWEST_FOR_BYTES: usize = 65;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::device::matmul) struct Plan {
    pub(super) kernel: Kernel,
    /// How many cubes divide the columns of an output. Each takes `steps` steps.
    pub(super) splits: usize,
    pub(super) steps: usize,
}

impl Plan {
    pub fn for_planes(product: Product<'_>) -> Vec<Self> {
        Self::of_all(product, for_planes(product).unwrap_or_default())
    }

    pub fn for_warpgroups(product: Product<'_>) -> Vec<Self> {
        Self::of_all(product, for_warpgroups(product).unwrap_or_default())
    }

    fn of_all(product: Product<'_>, kernels: Vec<Kernel>) -> Vec<Self> {
        let mut plans = Vec::<Self>::new();
        for plan in kernels.into_iter().filter_map(|kernel| Self::new(product, kernel)) {
            if plans.iter().all(|other| other.sizes() != plan.sizes()) {
                plans.push(plan);
            }
        }
        plans
    }

    fn new(Product { client, weight, batch, .. }: Product<'_>, kernel: Kernel) -> Option<Self> {
        let (a_type, cd_type) = (kernel.pairing.dtype(), ElemType::Float(FloatKind::F32));
        let config = MmaConfig { a_type, b_type: a_type, cd_type, m: 16, n: 8, k: 16 };
        let layout = &weight.layout;
        if layout.format().element.overflows() || !client.features().matmul.mma.contains(&config) {
            return None;
        }
        // Split-K costs a second launch, which pays only for a batch.
        let (tile, steps) = (kernel.tile, kernel.tile.steps(kernel.chunk, layout));
        // A multiprocessor has room for two of the narrower cubes of warpgroups.
        let is_small = tile.uses_warpgroups() && tile.inputs <= 8;
        let room = processors(client) * if is_small { 2 } else { 1 };
        let splits = match tile.along {
            1 => (room / tile.cubes(batch)).min(steps / SPLIT_STEPS).max(1),
            _ => 1,
        };
        let steps_each = steps.div_ceil(splits);
        Some(Self { kernel, splits: steps.div_ceil(steps_each), steps: steps_each })
    }

    pub fn kernel_name(&self) -> &'static str {
        match self.kernel.bytes {
            Some(_) if self.kernel.sums_integers() => "wgmma_int8",
            Some(_) => "wgmma_fp8",
            None if self.kernel.tile.uses_warpgroups() => "wgmma",
            None => "mma",
        }
    }

    pub fn sizes(&self) -> [usize; 3] {
        let tile = self.kernel.tile;
        [tile.input_rows(), tile.weight_rows(), tile.along * self.splits]
    }

    /// The columns that its steps cover.
    pub(super) fn cols(&self) -> usize {
        self.splits * self.steps * self.kernel.tile.k_tiles() * 4 * self.kernel.chunk.cols
    }
}

/// Whether there are rows enough to repay the launch that prepares them.
pub(in crate::device::matmul) fn suits_warpgroups(product: Product<'_>) -> bool {
    let Product { weight, batch, .. } = product;
    let repays = batch.rows > if weight.layout.elements() >= LARGE { 16 } else { 32 };
    can_take_warpgroups(product) && (batch.is_gathered() || repays)
}

fn can_take_warpgroups(Product { client, input, weight, batch, .. }: Product<'_>) -> bool {
    // Fewer rows keep more precision than this kernel has.
    let fewest = if input.tensor.dtype.size() == 4 { 17 } else { 3 };
    hopper::is_present(client)
        && batch.rows >= if batch.is_gathered() { 2 } else { fewest }
        && input.tensor.dtype.size() <= 4
        && weight.layout.format().bits() <= 8
}

/// Whether the tensor cores are to get the rounded input in its 8 bits.
pub(in crate::device::matmul) fn multiplies_bytes(product: Product<'_>) -> bool {
    product.batch.rows >= FEWEST_FOR_BYTES && !Plan::for_warpgroups(product).is_empty()
}

/// Whether the levels lose no more than a rounding in the pairs' type.
fn has_close_levels(levels: Pairing) -> bool {
    let overflows =
        levels.half == Minifloat::F16 && levels.format.element.reach() > half::f16::MAX.to_f32();
    !overflows && levels.level_error() <= 1.0 / (2 << levels.half.mantissa) as f32
}

/// Whether the levels are scaled in the pairs' type, which takes half the instructions of `f32`.
fn scales_levels(levels: Pairing) -> bool {
    let is_exact = levels.format.has_exact_qparams(levels.half) && levels.level_error() == 0.0;
    // Large levels would leave their scales too little of the range of f16.
    let has_range = levels.half != Minifloat::F16 || levels.format.element.reach() <= 128.0;
    let is_close = levels.format.may_round_qparams() && has_range && has_close_levels(levels);
    is_exact || (is_close && levels.is_direct())
}

fn for_warpgroups(product: Product<'_>) -> Option<Vec<Kernel>> {
    let Product { client, input, input_format: bytes, weight, batch, .. } = product;
    can_take_warpgroups(product).then_some(())?;
    let (layout, is_bf16) = (&weight.layout, input.tensor.dtype == FloatKind::BF16.into());
    let (format, half) = (layout.format(), if is_bf16 { Minifloat::BF16 } else { Minifloat::F16 });
    let levels = Pairing::new(format, half);
    let options = [
        (Scaling::KTiles, levels, bytes.is_some_and(|bytes| bytes::holds(bytes, layout))),
        (Scaling::Weights, levels, bytes.is_none() && scales_levels(levels)),
        (Scaling::Decoded, Pairing::scaled(format, half), bytes.is_none()),
    ];
    // Long chunks of wide codes take too many registers.
    let longest = if format.bits() < 8 || bytes.is_some() { bytes::K_TILE / 4 } else { 16 };
    let kernel =
        options.into_iter().filter(|option| option.2).find_map(|(scaling, pairing, _)| {
            let chunk =
                longest_chunk(layout, scaling, pairing, longest).filter(|it| it.cols >= 16)?;
            Some(Kernel { pairing, scaling, tile: Tile::default(), chunk, parts: 1, bytes })
        })?;
    // The prepared input is padded to whole tiles and steps, and must fit in a buffer.
    let fits = |tile: &Tile| {
        let rows = batch.tiles(tile.input_rows()) * tile.input_rows();
        let padded = [rows, 2 * layout.cols().next_multiple_of(256)];
        check_floats(client, "input", &padded, kernel.pairing.dtype()).is_ok()
    };
    let tiles = warpgroup_tiles(kernel, batch, layout, processors(client));
    let tiled = |tile: Tile| with_long_chunks(Kernel { tile, ..kernel }, layout);
    Some(tiles.into_iter().filter(fits).map(tiled).collect())
}

fn for_planes(Product { client, input, weight, batch, .. }: Product<'_>) -> Option<Vec<Kernel>> {
    let layout = &weight.layout;
    let (format, dtype) = (layout.format(), input.tensor.dtype);
    let is_f16 = dtype == FloatKind::F16.into();
    let levels = Pairing::new(format, if is_f16 { Minifloat::F16 } else { Minifloat::BF16 });
    let parts = |pairing: Pairing| if dtype == pairing.dtype() { 1 } else { 2 };
    let is_exact = levels.level_error() == 0.0;
    // A codebook's levels may be rounded as the input was.
    let is_close = parts(levels) == 1 && has_close_levels(levels);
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
    let kernel =
        options.into_iter().filter(|option| option.2).find_map(|(scaling, pairing, _)| {
            let (chunk, tile) =
                (longest_chunk(layout, scaling, pairing, longest)?, Tile::default());
            Some(Kernel { pairing, scaling, tile, chunk, parts: parts(pairing), bytes: None })
        })?;
    let fitted = |tile: Tile| {
        let mut kernel = with_long_chunks(Kernel { tile, ..kernel }, layout);
        if batch.is_gathered() {
            let most = layout.cols().div_ceil(4 * kernel.chunk.cols * tile.depth);
            kernel.tile.along = kernel.tile.along.min(most);
        }
        let table = format.element.table().len() + 32 * kernel.pairing.listed() + 8;
        while 2 * 16 * kernel.buffer_size() + 4 * (kernel.tile.sums_size() + table)
            > client.properties().hardware.max_shared_memory_size
        {
            kernel.tile.along = Some(kernel.tile.along / 2).filter(|&along| along > 0)?;
        }
        Some(kernel)
    };
    Some(plane_tiles(kernel, batch, processors(client)).into_iter().filter_map(fitted).collect())
}

/// Whether a launch that pads the input's rows would save more time than it takes.
pub(in crate::device::matmul) fn repays_padding(product: Product<'_>) -> bool {
    let Product { client, input, weight, batch, .. } = product;
    let is_large = batch.rows > 8 && weight.layout.elements() >= LARGE;
    is_large
        && !suits_warpgroups(product)
        && !input.has_widest_vectors()
        && hopper::is_present(client)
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
