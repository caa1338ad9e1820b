//! The matmul on tensor cores, by `mma.sync` or for batches on Hopper by [`warpgroups`].
//!
//! The weights are the 16-row operand of a 16x8x16 product, which wastes the least when there are
//! few input rows. Four lanes share a weight row and take a K-tile of it, a chunk each. In each
//! *step* of the K loop a cube puts some K-tiles of the input in shared memory, and multiplies them
//! while the next step's weights and input load.

mod kernel;
mod multiply;
mod output;
mod pairs;
mod plan;
mod prescale;
mod scaled;
mod stage;
mod stream;
mod tile;
mod tile_options;
mod warpgroups;

use cubecl::prelude::*;

pub(super) use self::plan::{Plan, multiplies_bytes, repays_padding, suits_warpgroups};
use self::{
    kernel::Kernel, multiply::multiply_k_tile, output::store_sums, pairs::Decoder,
    prescale::RowPrescales, stage::Stage, stream::WeightStream,
};
use super::{
    Product,
    epilogue::{self, Epilogue},
    routes::{Routes, Tiles},
    weight::{self, Weight},
};
use crate::device::{
    io::{input::Input, registers::zeroed_sums},
    launch::{
        geometry::{Divisor, divisor},
        operand::bind_tensor,
    },
};

/// Split-K: cubes with the same `CUBE_POS_X` divide the columns, and each writes one layer of
/// partial sums.
#[cube(launch_unchecked)]
fn matmul_mma<F: Float, N: Size, A: Float, O: Float, W: Size, S: Int>(
    input: &Input<F, N>,
    weight: &Weight<W, S>,
    routes: &Routes,
    epilogue: &Epilogue<F>,
    output: &mut [O],
    input_tiles: Divisor,
    steps: usize,
    #[comptime] kernel: Kernel,
    #[define(F, A, O, S)] _types: [ElemType; 4],
) {
    let tile = comptime![kernel.tile];
    let (lane, plane) = (UNIT_POS_X as usize, UNIT_POS_Y as usize);
    let (weight_tile, input_tile) = input_tiles.div_mod(CUBE_POS_X as usize);
    let first_weight = weight_tile * comptime![tile.weight_rows()];
    routes.end_if_empty(input_tile);
    let lane_row = first_weight + plane % tile.across * comptime![16 * tile.weights] + lane / 4;
    let rows = weight.rows_from(
        routes.first_weight(input_tile) + lane_row,
        comptime![2 * tile.weights],
        8usize,
    );

    let first_step = CUBE_POS_Y as usize * steps;
    let mut stage = Stage::<F, N>::new(routes, input_tile, kernel);
    stage.load(input, first_step);
    let mut stream =
        WeightStream::new(weight, rows, plane / tile.across * 4 + lane % 4, first_step, tile);

    let decoder = Decoder::new::<A>(kernel.pairing, comptime![32 * tile.planes()]);
    let mut sums = zeroed_sums::<f32>(comptime![tile.weights * tile.inputs]);
    let mut prescales = RowPrescales::new(kernel);
    for step in first_step..first_step + steps {
        stage.share::<A>(step);
        let current = stream.arrived(weight, step);
        if step + 1 < first_step + steps {
            stream.load(weight, step + 1);
            stage.load(input, step + 1);
        }
        prescales.admit(&current, &mut sums);
        sync_cube();
        #[unroll]
        for slot in 0..tile.depth {
            let (chunks, k_tile) = (prescales.applied(&current[slot]), stage.k_tile(step, slot));
            multiply_k_tile::<F, N, A>(&decoder, &chunks, &stage, k_tile, &mut sums, kernel);
        }
    }
    prescales.remove_from(&mut sums);
    store_sums(output, epilogue, &sums, first_weight, routes, input_tile, kernel);
}

pub(super) fn launch(product: Product<'_>, plan: Plan) {
    let Product { client, batch, .. } = product;
    let tiles = &batch.in_tiles(client, plan.kernel.tile.input_rows());
    let multiply =
        if plan.kernel.tile.uses_warpgroups() { warpgroups::launch } else { launch_planes };
    match plan.splits {
        1 => multiply(product, tiles, &plan),
        splits => epilogue::after(product, splits, |product| multiply(product, tiles, &plan)),
    }
}

/// The product's output may be the partial sums of a split K.
fn launch_planes(product: Product<'_>, tiles: &Tiles<'_>, plan: &Plan) {
    let Product { client, input, weight, fused, output: layers, .. } = product;
    let (Plan { kernel, splits, steps }, outputs, width) =
        (*plan, tiles.batch.outputs, input.width(8));
    // SAFETY: the operands were checked against the layout, and the kernel clamps to their edges.
    unsafe {
        matmul_mma::launch_unchecked(
            client,
            CubeCount::new_2d(
                (tiles.count * outputs.div_ceil(kernel.tile.weight_rows())) as u32,
                splits as u32,
            ),
            CubeDim::new_2d(32, kernel.tile.planes() as u32),
            width,
            kernel.chunk.word_width(weight),
            input.bind(width, plan.cols()),
            weight::bind(client, weight, kernel.chunk, fused.is_gated),
            tiles.routes(),
            epilogue::bind(fused, outputs),
            bind_tensor(layers),
            divisor(tiles.count),
            steps,
            kernel,
            [
                input.tensor.dtype,
                kernel.pairing.dtype(),
                layers.dtype,
                kernel.chunk.scale_unit(client, kernel.pairing.format),
            ],
        );
    }
}
