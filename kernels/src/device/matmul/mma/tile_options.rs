//! The tiles that are worth trying for a kernel, the likeliest first.

use super::{
    kernel::{Kernel, Scaling},
    tile::Tile,
};
use crate::{
    Layout,
    device::matmul::{routes::Batch, weight::ChunkShape},
};

/// Few input rows are bound by memory, so their planes split the columns to have more loads in
/// flight. A batch shares its input among more weights.
pub(super) fn plane_tiles(kernel: Kernel, batch: Batch<'_>, processors: usize) -> [Tile; 2] {
    let Kernel { scaling, parts, pairing, chunk, .. } = kernel;
    let inputs = batch.rows.div_ceil(8).next_power_of_two().min(8);
    let tile =
        |weights, across, along, depth| Tile { weights, inputs, depth, across, along, buffers: 0 };
    // `first` stays first if it gives each multiprocessor at least `quarters / 4` cubes.
    let if_fills = |first: Tile, quarters: usize, second: Tile| {
        if 4 * first.cubes(batch) >= quarters * processors {
            [first, second]
        } else {
            [second, first]
        }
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
        _ => [tile(2, 8, 1, 1), tile(2, 4, 1, 1)],
    }
}

/// The same for Hopper's warpgroups. The more input rows share a decoded weight the better, while
/// there are cubes or columns enough to fill the device.
pub(super) fn warpgroup_tiles(
    kernel: Kernel,
    batch: Batch<'_>,
    layout: &Layout,
    processors: usize,
) -> Vec<Tile> {
    let tile = |most_rows: usize| {
        let rows = batch.rows.div_ceil(batch.rows.div_ceil(most_rows));
        let rows = rows.next_multiple_of(most_rows / 4);
        let depth = if most_rows > 128 { 32 } else { 64 } / kernel.chunk.cols;
        let buffers = if kernel.bytes.is_some() { 6 } else { 3 };
        Tile { weights: 1, inputs: rows / 8, depth, across: 8, along: 1, buffers }
    };
    let fills = |tile: &Tile, split_cols: usize| {
        4 * tile.cubes(batch) * (layout.cols() / split_cols).max(1) >= 3 * processors
    };
    let wide = [(256, 4096), (128, 1024)].into_iter().filter(|option| 2 * batch.rows > option.0);
    let (filling, others): (Vec<_>, Vec<_>) =
        wide.map(|(rows, cols)| (tile(rows), cols)).partition(|(tile, cols)| fills(tile, *cols));
    let [filling, others] = [filling, others].map(|all| all.into_iter().map(|option| option.0));
    filling.chain([tile(64)]).chain(others).take(2).collect()
}

/// Where a lane has two chunks of 32 columns in a step, one of 64 takes half the loads of qparams.
pub(super) fn with_long_chunks(kernel: Kernel, layout: &Layout) -> Kernel {
    let tile = match kernel.tile {
        tile @ Tile { depth: 2, .. } if tile.uses_warpgroups() => Tile { depth: 1, ..tile },
        tile @ Tile { weights: 2, along: 8, .. } => {
            Tile { weights: 1, across: 4, along: 4, ..tile }
        }
        _ => return kernel,
    };
    let is_short = kernel.chunk.cols == 32 && kernel.scaling.is_in_weights();
    match ChunkShape::new(layout, 64) {
        Some(chunk) if is_short => Kernel { tile, chunk, ..kernel },
        _ => kernel,
    }
}
