//! Batches on Hopper, by [`wgmma`](hopper).
//!
//! The input is prepared once, and the copy engine streams it through a ring of buffers. Each warpgroup
//! decodes its own weights and multiplies at its own pace, so that the tensor cores have another's
//! products to work on meanwhile.

pub(super) mod bytes;
mod input;

use cubecl::prelude::*;

use super::{
    kernel::Kernel,
    multiply::operands,
    pairs::{Decoder, Pair},
    plan::Plan,
    prescale::RowPrescales,
    stream::WeightStream,
};
use crate::{
    device::{
        hopper::{self, Ring},
        io::registers::{Sums, UVec4, zeroed_sums},
        launch::{
            geometry::{Divisor, divisor},
            operand::{bind_tensor, bind_words},
        },
        matmul::{
            Product,
            epilogue::{self, Epilogue},
            routes::{Routes, Tiles},
            weight::{self, ReadyChunks, Weight},
        },
    },
    format::element::Minifloat,
};

/// The vectors of a chunk that are decoded and multiplied between two waits for the tensor cores.
const TURN_VECTORS: usize = 2;

#[cube(launch_unchecked)]
fn matmul_warpgroups<F: Float, A: Float, O: Float, V: Size, W: Size, S: Int>(
    panels: &[UVec4],
    factors: &ComptimeOption<Box<[f32]>>,
    weight: &Weight<W, S>,
    routes: &Routes,
    epilogue: &Epilogue<F>,
    output: &mut [Vector<O, V>],
    input_tiles: Divisor,
    steps: usize,
    #[comptime] kernel: Kernel,
    #[define(F, A, O, S)] _types: [ElemType; 4],
) {
    let (tile, size) = (comptime![kernel.tile], comptime![kernel.buffer_size()]);
    let (lane, plane) = (UNIT_POS_X as usize, UNIT_POS_Y as usize);
    let (weight_tile, input_tile) = input_tiles.div_mod(CUBE_POS_X as usize);
    routes.end_if_empty(input_tile);
    // A lane's two rows are neighbours, so that it can write their outputs as a vector.
    let first_weight = weight_tile * comptime![tile.weight_rows()] + 16 * plane + lane / 4 * 2;
    let rows = weight.rows_from(routes.first_weight(input_tile) + first_weight, 2usize, 1usize);

    let first_step = CUBE_POS_Y as usize * steps;
    let mut stream = WeightStream::new(weight, rows, lane % 4, first_step, tile);
    let before = input_tile * CUBE_COUNT_Y as usize * steps + first_step;
    let source = hopper::global_start(panels) + before as u64 * comptime![16 * size as u64];
    let ring = Ring::new(source, steps, size, tile.buffers, comptime![tile.planes()]);
    let decoder = Decoder::new::<A>(kernel.pairing, comptime![32 * tile.planes()]);
    sync_cube();

    let mut sums = zeroed_sums::<f32>(tile.inputs);
    let mut unscaled = zeroed_sums::<f32>(comptime![kernel.part_inputs()]);
    let mut prescales = RowPrescales::new(kernel);
    for step in 0..steps {
        let current = stream.arrived(weight, first_step + step);
        if step + 1 < steps {
            stream.load(weight, first_step + step + 1);
        }
        prescales.admit(&current, &mut sums);
        let buffer = ring.acquire(step);
        #[unroll]
        for slot in 0..tile.depth {
            let chunks = prescales.applied(&current[slot]);
            if comptime![kernel.bytes.is_some()] {
                bytes::multiply_k_tile(&chunks, buffer, &mut unscaled, &mut sums, slot, kernel);
            } else {
                multiply_k_tile::<A>(&decoder, &chunks, buffer, &mut sums, slot, kernel);
            }
        }
        ring.release(step);
    }
    prescales.remove_from(&mut sums);
    store(output, factors, routes, epilogue, &sums, first_weight, input_tile, kernel);
}

#[cube]
fn multiply_k_tile<A: Float>(
    decoder: &Decoder,
    chunks: &ReadyChunks,
    buffer: usize,
    sums: &mut Sums<f32>,
    #[comptime] slot: usize,
    #[comptime] kernel: Kernel,
) {
    let (vectors, rows) = (comptime![kernel.vectors()], comptime![kernel.tile.input_rows()]);
    let kind = comptime![if kernel.pairing.half == Minifloat::F16 {
        "k16.f32.f16.f16"
    } else {
        "k16.f32.bf16.bf16"
    }];
    #[unroll]
    for turn in 0..comptime![vectors / TURN_VECTORS] {
        let (mut words, mut slices) = (Sequence::<u32>::new(), Sequence::<usize>::new());
        #[unroll]
        for i in 0..TURN_VECTORS {
            let vector = comptime![turn * TURN_VECTORS + i];
            let decoded = operands::<A>(decoder, chunks, vector, kernel);
            #[unroll]
            for product in 0..2usize {
                #[unroll]
                for register in 0..4usize {
                    words.push(u32::reinterpret(decoded.index(product)[register]));
                }
                let col = comptime![4 * (slot * vectors + vector) + 2 * product];
                slices.push(buffer + hopper::place(0usize, col, rows));
            }
        }
        hopper::multiply::<f32>(sums, &words, &slices, kind, true);
    }
}

/// Writes a lane's outputs from its registers. `first_weight` is its first row.
#[cube]
fn store<F: Float, O: Float, V: Size>(
    output: &mut [Vector<O, V>],
    factors: &ComptimeOption<Box<[f32]>>,
    routes: &Routes,
    epilogue: &Epilogue<F>,
    sums: &Sums<f32>,
    first_weight: usize,
    input_tile: usize,
    #[comptime] kernel: Kernel,
) {
    let (tile, each, width) =
        (comptime![kernel.tile], comptime![epilogue.sums], V::value().comptime());
    #[unroll]
    for i in 0..comptime![2 * tile.inputs] {
        let row = 2 * (UNIT_POS_X as usize % 4) + comptime![i / 2 * 8 + i % 2];
        let output_row = routes.output_row(input_tile, row);
        let mut both = Pair::<f32>::empty();
        #[unroll]
        for weight in 0..2usize {
            both.insert(weight, sums.index(comptime![i / 2])[weight].extract(comptime![i % 2]));
        }
        #[comptime]
        if let ComptimeOption::Some(factors) = factors {
            both *= Pair::<f32>::new(factors[input_tile * comptime![tile.input_rows()] + row]);
        }
        #[unroll]
        for vector in 0..comptime![2 / each / width] {
            let col = first_weight / each + vector;
            let mut values = Vector::<f32, V>::empty();
            #[unroll]
            for lane in 0..width {
                let (sum, up) = (both.extract(comptime![vector + lane]), both.extract(1usize));
                // Outside the branch, the epilogue's loads can all be in flight together.
                let value = epilogue.apply(
                    sum,
                    up,
                    output_row.min(routes.rows - 1),
                    (col + lane).min(epilogue.cols - 1),
                );
                values.insert(lane, routes.checked(input_tile, value));
            }
            if output_row < routes.rows && col < epilogue.cols {
                let layer = CUBE_POS_Y as usize * routes.rows;
                output[((layer + output_row) * epilogue.cols + col) / width] =
                    Vector::cast_from(values);
            }
        }
    }
}

/// The product's output may be the partial sums of a split K.
pub(super) fn launch(product: Product<'_>, tiles: &Tiles<'_>, plan: &Plan) {
    let Product { client, input, weight, fused, output: layers, .. } = product;
    let (Plan { kernel, splits, steps }, outputs) = (*plan, tiles.batch.outputs);
    let prepared = input::prepare(client, input, tiles.routes(), tiles.count, plan.cols(), kernel);
    let width = if fused.is_gated || !outputs.is_multiple_of(2) { 1 } else { 2 };
    // SAFETY: the operands were checked against the layout, and the kernel clamps to their edges.
    unsafe {
        matmul_warpgroups::launch_unchecked(
            client,
            CubeCount::new_2d(
                (tiles.count * outputs.div_ceil(kernel.tile.weight_rows())) as u32,
                splits as u32,
            ),
            CubeDim::new_2d(32, kernel.tile.planes() as u32),
            width,
            kernel.chunk.word_width(weight),
            bind_words(&prepared.panels),
            prepared.factors.as_ref().map(bind_words).into(),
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
