//! The matmul without matrix units, for any format on any device.
//!
//! A team of units takes a few weight rows and a few input rows. Its lanes walk along the columns
//! side by side, a chunk each in a pass, decoding each weight once for all of those input rows.

mod direct;
mod resident;
mod staged;
mod sums;

use self::{direct::matmul_direct, sums::Tile};
pub(super) use self::{
    resident::{Plan as ResidentPlan, is_worthwhile as suits_resident, launch as launch_resident},
    staged::{Plan as StagedPlan, launch as launch_staged},
};
use super::{
    Product, epilogue, norm,
    routes::Batch,
    weight::{self, ChunkShape},
};
use crate::{
    Layout,
    device::{
        io::input::Matrix,
        launch::{
            geometry::divisor,
            operand::bind_tensor,
            teams::{Dispatch, dispatch_in, widest_team},
        },
    },
};

/// The longest chunk of up to `most` columns whose segments each lie in one block, and `true`. If
/// there is none, the shortest chunk and `false`.
fn chunk_shape(layout: &Layout, most: usize) -> (ChunkShape, bool) {
    let format = layout.format();
    let longest = (128 / format.bits()).min(most);
    let lengths =
        [32, 16, 8].into_iter().filter(|chunk| (format.chunk_cols()..=longest).contains(chunk));
    let found =
        lengths.chain([format.chunk_cols()]).find_map(|chunk| ChunkShape::new(layout, chunk));
    (found.unwrap_or(ChunkShape { cols: format.chunk_cols(), segments: 1 }), found.is_some())
}

/// Longer chunks share a scale among more weights, but unroll into more code for each input row.
fn longest_chunk(batch: Batch<'_>) -> usize {
    if batch.rows <= 2 { 32 } else { 16 }
}

/// On a GPU, the largest weight that [`launch_direct`] takes, and its longest rows.
const DIRECT_ELEMENTS: usize = 1 << 22;
const DIRECT_COLS: usize = 2048;
/// The most chunks of a row that a lane of that kernel loads at once.
const DIRECT_DEPTH: usize = 8;

/// Whether [`launch_direct`] is the best way to run a matmul with the steps around it.
pub(super) fn is_direct(product: Product<'_>) -> bool {
    let Product { client, input_format, weight, fused, .. } = product;
    let layout = &weight.layout;
    let is_small = layout.elements() <= DIRECT_ELEMENTS && layout.cols() <= DIRECT_COLS;
    let is_fused = fused.norm.is_some() || fused.has_epilogue();
    client.properties().hardware.num_cpu_cores.is_some()
        || (can_run_direct(product) && is_small && is_fused && input_format.is_none())
}

pub(super) fn can_run_direct(Product { client, batch, .. }: Product<'_>) -> bool {
    client.properties().hardware.num_cpu_cores.is_some()
        || (batch.rows == 1 && widest_team(client) > 1)
}

pub(super) fn launch_direct(product: Product<'_>) {
    let Product { client, input, weight, batch, fused, output, .. } = product;
    let (layout, on_cpu) = (&weight.layout, client.properties().hardware.num_cpu_cores.is_some());
    let (chunk, uniform) = chunk_shape(layout, if on_cpu { longest_chunk(batch) } else { 8 });
    let mut tile = Tile::new(batch.rows, chunk, uniform, fused);
    if !on_cpu {
        // A small weight leaves most of the device idle, so each lane gets as little as it can.
        tile = Tile { lanes: widest_team(client), weight_rows: fused.sums_per_output(), ..tile };
    }
    let lane_chunks = layout.cols().div_ceil(tile.lanes * chunk.cols);
    let depth = if on_cpu { 1 } else { lane_chunks.div_ceil(lane_chunks.div_ceil(DIRECT_DEPTH)) };
    let passes = lane_chunks.div_ceil(depth);
    let reach = passes * depth * tile.lanes * chunk.cols;
    let gain = fused.norm.as_ref().map(|(gain, epsilon)| (Matrix::new(client, gain), *epsilon));
    let width = gain.as_ref().map_or(input.width(4), |(gain, _)| norm::width(input, gain));
    let input_tiles = batch.tiles(tile.input_rows);
    let teams = input_tiles * batch.outputs.div_ceil(tile.weight_rows);
    let Dispatch { cubes, units, spread } = dispatch_in(client, teams * tile.lanes, 1, 128);
    // SAFETY: the operands were checked against the layout, and the kernel clamps to their edges.
    unsafe {
        matmul_direct::launch_unchecked(
            client,
            cubes,
            units,
            width,
            chunk.word_width(weight),
            input.bind(width, reach),
            gain.map(|(gain, epsilon)| norm::bind(&gain, epsilon, width, reach)).into(),
            weight::bind(client, weight, chunk, fused.is_gated),
            batch.in_tiles(client, tile.input_rows).routes(),
            epilogue::bind(fused, batch.outputs),
            bind_tensor(output),
            spread,
            divisor(input_tiles),
            passes,
            depth,
            tile,
            [output.dtype, chunk.scale_unit(client, layout.format())],
        );
    }
}
