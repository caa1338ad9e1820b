//! Each team reads the input from global memory, with no barriers, and can apply the RMS norm too.
//!
//! That suits the CPU runtime. It also suits one row against a small weight on a GPU, which is
//! bound by latency: a lane starts all of its loads at once.

use cubecl::prelude::*;

use super::sums::{ChunkSums, Tile, store};
use crate::device::{
    io::{
        codec::Codec,
        input::Input,
        registers::{Vec4, zeroed},
    },
    launch::{
        geometry::Divisor,
        teams::{Spread, team_sum},
    },
    matmul::{
        epilogue::Epilogue,
        norm::{Norm, add_squares},
        routes::Routes,
        weight::{Chunks, Weight},
    },
};

/// A lane loads `depth` chunks of each row in a pass.
#[cube(launch_unchecked)]
pub(super) fn matmul_direct<F: Float, N: Size, W: Size, S: Int>(
    input: &Input<F, N>,
    norm: &ComptimeOption<Norm<F, N>>,
    weight: &Weight<W, S>,
    routes: &Routes,
    epilogue: &Epilogue<F>,
    output: &mut [F],
    spread: Spread,
    input_tiles: Divisor,
    passes: usize,
    #[comptime] depth: usize,
    #[comptime] tile: Tile,
    #[define(F, S)] _types: [ElemType; 2],
) {
    let codec = Codec::new(weight.format);
    let vec4s = comptime![weight.chunk.cols / 4];
    let lane = UNIT_POS_X as usize % tile.lanes;
    for round in 0..spread.rounds() {
        let (weight_tile, input_tile) =
            input_tiles.div_mod(spread.item(round, 0usize) / tile.lanes);
        let first_weight = weight_tile * tile.weight_rows;
        let rows = weight.rows_from(
            routes.first_weight(input_tile) + first_weight,
            tile.weight_rows,
            1usize,
        );
        let mut sums = zeroed(comptime![tile.weight_rows * tile.input_rows]);
        let mut squares = zeroed(tile.input_rows);
        for pass in 0..passes {
            let first = pass * comptime![depth * tile.lanes] + lane;
            let mut loaded = Sequence::<Chunks>::new();
            #[unroll]
            for slot in 0..depth {
                let mut chunks = Chunks::new(weight, tile.weight_rows);
                chunks.load(weight, &rows, first + comptime![slot * tile.lanes]);
                loaded.push(chunks);
            }
            #[unroll]
            for slot in 0..depth {
                let index = first + comptime![slot * tile.lanes];
                let chunks = loaded.index(slot).arrived_once(weight, &rows, index);
                let mut chunk_sums = ChunkSums::new(weight, index, tile);
                #[unroll]
                for vec4 in 0..vec4s {
                    let mut inputs = Sequence::<Vec4>::new();
                    #[unroll]
                    for row in 0..tile.input_rows {
                        let values =
                            input.floats(routes.input_row(input_tile, row), index * vec4s + vec4);
                        #[comptime]
                        match norm {
                            ComptimeOption::Some(norm) => {
                                squares[row] = add_squares(squares[row], values);
                                inputs
                                    .push(values * norm.gain.floats(0usize, index * vec4s + vec4));
                            }
                            ComptimeOption::None => inputs.push(values),
                        }
                    }
                    chunk_sums.add(weight, &codec, &rows, &chunks, &inputs, &mut sums, vec4);
                }
                chunk_sums.add_to(weight, &chunks, &mut sums);
            }
        }
        #[comptime]
        match norm {
            ComptimeOption::Some(norm) =>
            {
                #[unroll]
                for row in 0..tile.input_rows {
                    let factor = norm.factor(team_sum::<f32>(squares[row], tile.lanes));
                    #[unroll]
                    for i in 0..tile.weight_rows {
                        sums[comptime![i * tile.input_rows + row]] *= factor;
                    }
                }
            }
            ComptimeOption::None => {}
        }
        store(output, epilogue, &sums, first_weight, routes, input_tile, tile);
    }
}
