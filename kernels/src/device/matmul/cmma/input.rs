//! The input, converted to f16 parts. Its columns are reordered to match the weights, which units
//! store in an order that avoids bank conflicts:
//!
//! ```text
//! [row][part][step][vec4 of a chunk][chunk]
//! ```

use cubecl::{calculate_cube_count_elemwise, prelude::*};

use super::{
    halves::{Halves, part_of, prescale_for},
    plan::Plan,
};
use crate::device::{
    io::{
        input::{Input, Matrix},
        registers::Vec4,
    },
    launch::{
        operand::{bind, bind_words, new_words},
        teams::team_max,
    },
};

#[derive(CubeLaunch, CubeType)]
pub(super) struct Prepared {
    vec4s: Box<[Halves]>,
    pub prescales: Box<[f32]>,
    pub rows: usize,
    row_vec4s: usize,
}

/// The row and the vec4 of a step that this unit moves in a turn. Spare units repeat others.
#[cube]
fn staged_vec4(#[comptime] turn: usize, #[comptime] plan: Plan) -> (usize, usize) {
    let (index, vec4s) =
        (UNIT_POS as usize + comptime![turn * plan.units()], comptime![plan.vec4s()]);
    (index / vec4s % comptime![plan.input_rows()], index % vec4s)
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
            let (row, vec4) = staged_vec4(comptime![i / plan.parts], plan);
            let part =
                (first_row + row).min(self.rows - 1) * plan.parts + comptime![i % plan.parts];
            loaded[i] = self.vec4s[part * self.row_vec4s + step * comptime![plan.vec4s()] + vec4];
        }
    }
}

/// Stores the loaded input in shared memory, after the weights of each part.
#[cube]
pub(super) fn share(shared: &mut [Halves], loaded: &Array<Halves>, #[comptime] plan: Plan) {
    #[unroll]
    for i in 0..comptime![plan.parts * plan.turns()] {
        let (row, vec4) = staged_vec4(comptime![i / plan.parts], plan);
        let place = (comptime![plan.weight_rows()] + row) * comptime![plan.pitch()] + vec4;
        shared[comptime![i % plan.parts * plan.part_size()] + place] = loaded[i];
    }
}

/// How many vec4s a unit loads before it uses the first.
const BATCH: usize = 4;

/// A cube takes a row.
#[cube(launch_unchecked)]
fn split_rows<F: Float, N: Size>(
    input: &Input<F, N>,
    vec4s: &mut [Halves],
    prescales: &mut [f32],
    row_vec4s: usize,
    #[comptime] plan: Plan,
    #[define(F)] _dtype: ElemType,
) {
    let row = CUBE_POS.min(input.rows - 1);
    let mut largest = 0.0f32;
    let rounds = row_vec4s.div_ceil(comptime![BATCH * plan.units()]);
    for round in 0..rounds {
        #[unroll]
        for turn in 0..BATCH {
            let values = input.floats(row, unit_index(round, turn, row_vec4s, plan)).abs();
            #[unroll]
            for i in 0..4usize {
                largest = largest.max(values.extract(i));
            }
        }
    }
    let prescale = prescale_for(team_max::<f32>(largest, comptime![plan.units()]));
    prescales[row] = prescale;
    let (chunks, step_vec4s) = (comptime![plan.chunks()], comptime![plan.vec4s()]);
    for round in 0..rounds {
        #[unroll]
        for turn in 0..BATCH {
            let index = unit_index(round, turn, row_vec4s, plan);
            let from = index / step_vec4s * step_vec4s
                + index % chunks * comptime![step_vec4s / chunks]
                + index % step_vec4s / chunks;
            let values = input.floats(row, from) * Vec4::new(prescale);
            #[unroll]
            for part in 0..plan.parts {
                vec4s[(row * plan.parts + part) * row_vec4s + index] =
                    part_of(values, part, plan.parts);
            }
        }
    }
}

/// The vec4 of a row that this unit takes. Spare units repeat the last.
#[cube]
fn unit_index(
    round: usize,
    #[comptime] turn: usize,
    count: usize,
    #[comptime] plan: Plan,
) -> usize {
    ((round * BATCH + turn) * comptime![plan.units()] + UNIT_POS as usize).min(count - 1)
}

pub(super) fn prepare(client: &Client, input: &Matrix, steps: usize, plan: Plan) -> PreparedLaunch {
    let (row_vec4s, width) = (steps * plan.vec4s(), input.width(4));
    let vec4s = new_words(client, 2 * input.rows * plan.parts * row_vec4s);
    let (prescales, dim) = (new_words(client, input.rows), CubeDim::new_1d(plan.units() as u32));
    // SAFETY: the buffers have room for every row, and the input keeps to its edges.
    unsafe {
        split_rows::launch_unchecked(
            client,
            calculate_cube_count_elemwise(client, input.rows * plan.units(), dim),
            dim,
            width,
            input.bind(width, 4 * row_vec4s),
            bind(&vec4s, 2),
            bind_words(&prescales),
            row_vec4s,
            plan,
            input.tensor.dtype,
        );
    }
    PreparedLaunch::new(bind(&vec4s, 2), bind_words(&prescales), input.rows, row_vec4s)
}
