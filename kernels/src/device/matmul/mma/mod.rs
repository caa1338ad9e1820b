//! The matmul on tensor cores, by `mma.sync` or on Hopper by [`wgmma`](crate::device::hopper).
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
mod stage;
mod tile;

use cubecl::{ir::FloatKind, prelude::*, server::Handle, std::tensor::TensorHandle};

pub(super) use self::plan::{Plan, repays_padding};
use self::{
    kernel::Kernel, multiply::multiply_k_tile, output::store_sums, pairs::Decoder,
    prescale::RowPrescales, stage::Stage,
};
use super::{
    epilogue::{self, Epilogue},
    routes::{Batch, Routes},
    weight::{self, Chunks, ReadyChunks, Weight},
};
use crate::{
    Fused, Packed,
    device::{
        io::{
            input::{Input, Matrix},
            registers::zeroed_sums,
        },
        launch::{
            geometry::{Divisor, divisor},
            operand::{bind_tensor, new_tensor},
        },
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
    let step_chunks = comptime![4 * tile.k_tiles()];
    let lane_chunk = plane / tile.across * 4 + lane % 4;
    let mut stage = Stage::<F, N>::new(routes, input_tile, kernel);
    stage.load(input, first_step);
    let mut next = Sequence::<Chunks>::new();
    #[unroll]
    for slot in 0..tile.depth {
        let mut chunks = Chunks::new(weight, comptime![2 * tile.weights]);
        chunks.load(
            weight,
            &rows,
            first_step * step_chunks + lane_chunk + comptime![4 * tile.along * slot],
        );
        next.push(chunks);
    }

    let decoder = Decoder::new::<A>(kernel.pairing, comptime![32 * tile.planes()]);
    let mut sums = zeroed_sums::<f32>(comptime![tile.weights * tile.inputs]);
    let mut prescales = RowPrescales::new(kernel);
    for step in first_step..first_step + steps {
        let first_chunk = step * step_chunks + lane_chunk;
        stage.share::<A>(step);
        let mut current = Sequence::<ReadyChunks>::new();
        #[unroll]
        for slot in 0..tile.depth {
            let index = first_chunk + comptime![4 * tile.along * slot];
            current.push(next.index(slot).arrived(weight, &rows, index));
        }
        if step + 1 < first_step + steps {
            #[unroll]
            for slot in 0..tile.depth {
                let index = first_chunk + comptime![step_chunks + 4 * tile.along * slot];
                next.index_mut(slot).load(weight, &rows, index);
            }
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

pub(super) fn launch(
    client: &Client,
    input: &Matrix,
    weight: &Packed<Handle>,
    batch: Batch<'_>,
    fused: &Fused<TensorHandle>,
    output: &TensorHandle,
    Plan { kernel, splits, steps }: Plan,
) {
    let (tile, rows) = (kernel.tile, batch.outputs);
    let layers = match splits {
        1 => output.clone(),
        _ => new_tensor(
            client,
            &[splits, batch.output_rows(), rows],
            ElemType::Float(FloatKind::F32),
        ),
    };
    let plain = Fused::default();
    let in_kernel = if splits == 1 { fused } else { &plain };
    let input_tiles = batch.tiles(tile.input_rows());
    let cubes = input_tiles * rows.div_ceil(tile.weight_rows());
    let width = input.width(8);
    // SAFETY: the operands were checked against the layout, and the kernel clamps to their edges.
    unsafe {
        matmul_mma::launch_unchecked(
            client,
            CubeCount::new_2d(cubes as u32, splits as u32),
            CubeDim::new_2d(32, tile.planes() as u32),
            width,
            kernel.chunk.word_width(weight),
            input.bind(width, splits * steps * tile.k_tiles() * 4 * kernel.chunk.cols),
            weight::bind(client, weight, kernel.chunk, in_kernel.is_gated),
            batch.routes(client, tile.input_rows()),
            epilogue::bind(in_kernel, rows),
            bind_tensor(&layers),
            divisor(input_tiles),
            steps,
            kernel,
            [
                output.dtype,
                kernel.pairing.dtype(),
                layers.dtype,
                kernel.chunk.scale_unit(client, kernel.pairing.format),
            ],
        );
    }
    if splits > 1 {
        epilogue::launch(client, &layers, fused, output);
    }
}
