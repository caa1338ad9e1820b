//! The input in f16 parts, in the order in which units store the weights without sharing banks:
//!
//! ```text
//! [row][part][step][quad of a run][run]
//! ```

use cubecl::{calculate_cube_count_elemwise, prelude::*};

use super::{
    halves::{Halves, gain_for, part_of},
    plan::Plan,
};
use crate::device::{
    io::{
        input::{Input, Matrix},
        registers::Quad,
    },
    launch::{
        operand::{bind, bind_words, new_words},
        teams::team_max,
    },
};

#[derive(CubeLaunch, CubeType)]
pub(super) struct Prepared {
    quads: Box<[Halves]>,
    pub gains: Box<[f32]>,
    pub rows: usize,
    row_quads: usize,
}

/// The row and the quad of a step that this unit moves in a turn. Spare units repeat others.
#[cube]
fn own_quad(#[comptime] turn: usize, #[comptime] plan: Plan) -> (usize, usize) {
    let (index, quads) =
        (UNIT_POS as usize + comptime![turn * plan.units()], comptime![plan.quads()]);
    (index / quads % comptime![plan.input_rows()], index % quads)
}

#[cube]
impl Prepared {
    pub fn load(
        &self,
        loaded: &mut Array<Halves>,
        first_row: usize,
        step: usize,
        #[comptime] plan: Plan,
    ) {
        #[unroll]
        for i in 0..comptime![plan.parts * plan.turns()] {
            let (row, quad) = own_quad(comptime![i / plan.parts], plan);
            let part =
                (first_row + row).min(self.rows - 1) * plan.parts + comptime![i % plan.parts];
            loaded[i] = self.quads[part * self.row_quads + step * comptime![plan.quads()] + quad];
        }
    }
}

/// Stores what was loaded after the weights of each part.
#[cube]
pub(super) fn share(shared: &mut [Halves], loaded: &Array<Halves>, #[comptime] plan: Plan) {
    #[unroll]
    for i in 0..comptime![plan.parts * plan.turns()] {
        let (row, quad) = own_quad(comptime![i / plan.parts], plan);
        let place = (comptime![plan.weight_rows()] + row) * comptime![plan.pitch()] + quad;
        shared[comptime![i % plan.parts * plan.part_size()] + place] = loaded[i];
    }
}

/// The quads that a unit loads before it waits for one.
const BATCH: usize = 4;

/// A cube takes a row.
#[cube(launch_unchecked)]
fn split_rows<F: Float, N: Size>(
    input: &Input<F, N>,
    quads: &mut [Halves],
    gains: &mut [f32],
    row_quads: usize,
    #[comptime] plan: Plan,
    #[define(F)] _dtype: ElemType,
) {
    let row = CUBE_POS.min(input.rows - 1);
    let mut largest = 0.0f32;
    let rounds = row_quads.div_ceil(comptime![BATCH * plan.units()]);
    for round in 0..rounds {
        #[unroll]
        for turn in 0..BATCH {
            let values = input.floats(row, own_index(round, turn, row_quads, plan)).abs();
            #[unroll]
            for i in 0..4usize {
                largest = largest.max(values.extract(i));
            }
        }
    }
    let gain = gain_for(team_max::<f32>(largest, comptime![plan.units()]));
    gains[row] = gain;
    let (runs, step) = (comptime![plan.runs()], comptime![plan.quads()]);
    for round in 0..rounds {
        #[unroll]
        for turn in 0..BATCH {
            let index = own_index(round, turn, row_quads, plan);
            let from =
                index / step * step + index % runs * comptime![step / runs] + index % step / runs;
            let values = input.floats(row, from) * Quad::new(gain);
            #[unroll]
            for part in 0..plan.parts {
                quads[(row * plan.parts + part) * row_quads + index] =
                    part_of(values, part, plan.parts);
            }
        }
    }
}

/// Spare units repeat the last.
#[cube]
fn own_index(round: usize, #[comptime] turn: usize, count: usize, #[comptime] plan: Plan) -> usize {
    ((round * BATCH + turn) * comptime![plan.units()] + UNIT_POS as usize).min(count - 1)
}

pub(super) fn prepare(client: &Client, input: &Matrix, steps: usize, plan: Plan) -> PreparedLaunch {
    let (row_quads, width) = (steps * plan.quads(), input.width(4));
    let quads = new_words(client, 2 * input.rows * plan.parts * row_quads);
    let (gains, dim) = (new_words(client, input.rows), CubeDim::new_1d(plan.units() as u32));
    // SAFETY: the buffers have room for every row, and the input keeps to its edges.
    unsafe {
        split_rows::launch_unchecked(
            client,
            calculate_cube_count_elemwise(client, input.rows * plan.units(), dim),
            dim,
            width,
            input.bind(width, 4 * row_quads),
            bind(&quads, 2),
            bind_words(&gains),
            row_quads,
            plan,
            input.tensor.dtype,
        );
    }
    PreparedLaunch::new(bind(&quads, 2), bind_words(&gains), input.rows, row_quads)
}
