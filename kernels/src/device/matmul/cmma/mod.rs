//! The matmul on tensor cores whose registers are hidden, as Vulkan's cooperative matrices are.
//!
//! They multiply f16 matrices in shared memory. A first launch brings the input to that type. Then
//! a cube works in *steps*: each unit decodes one run of a weight row, and the planes multiply
//! while the next step's weights and input are on their way.

mod halves;
mod input;
mod multiply;
mod plan;

use cubecl::{prelude::*, server::Handle, std::tensor::TensorHandle};

pub(super) use self::plan::Plan;
use self::{
    halves::{Halves, gain_for, part_of},
    input::Prepared,
    multiply::Sums,
    plan::PLANES,
};
use super::weight::{self, Arrived, Row, Runs, Weight, value};
use crate::{
    Packed,
    device::{
        io::{codec::Codec, input::Matrix, registers::Quad},
        launch::{
            geometry::{Divisor, divisor},
            operand::bind_tensor,
            teams::team_max,
        },
    },
    format::qparams::QParams,
};

/// The blocks whose steps a unit loads before it waits for one.
const SCANNED: usize = 8;

/// The gain of a row, which this unit shares with its neighbours.
#[cube]
fn row_gain<W: Size, S: Int>(weight: &Weight<W, S>, row: Row, #[comptime] plan: Plan) -> f32 {
    let runs = comptime![plan.runs()];
    let mut bound = 0.0f32;
    for round in 0..weight.grid_cols.div_ceil(comptime![SCANNED * runs]) {
        #[unroll]
        for turn in 0..SCANNED {
            let block = (round * SCANNED + turn) * runs + UNIT_POS as usize % runs;
            let step = weight.step(row, block.min(weight.grid_cols - 1) * weight.block_cols.value);
            // A zero point can double a level.
            let mut size = step.scale.abs() * comptime![2.0 * weight.format.element.reach()];
            if comptime![weight.format.has_offset()] {
                size += step.zero_point.abs();
            }
            bound = bound.max(size);
        }
    }
    gain_for(team_max::<f32>(bound, runs))
}

/// Decodes this unit's run into the first rows of each part.
#[cube]
fn share_weights(
    shared: &mut [Halves],
    codec: &Codec,
    run: &Arrived,
    gain: f32,
    #[comptime] plan: Plan,
) {
    let runs = comptime![plan.runs()];
    let first = UNIT_POS as usize / runs * comptime![plan.pitch()] + UNIT_POS as usize % runs;
    #[unroll]
    for quad in 0..comptime![plan.run.cols / 4] {
        let own = run.steps[comptime![4 * quad / plan.run.segment_cols()]];
        let zero_point = if comptime![codec.format.has_offset()] {
            own.zero_point * gain
        } else {
            own.zero_point
        };
        let step = QParams { scale: own.scale * gain, zero_point };
        let mut values = Quad::empty();
        #[unroll]
        for i in 0..4usize {
            values.insert(i, value(codec, &run.codes, step, comptime![4 * quad + i]));
        }
        #[unroll]
        for part in 0..plan.parts {
            shared[first + comptime![part * plan.part_size() + quad * runs]] =
                part_of(values, part, plan.parts);
        }
    }
}

#[cube(launch_unchecked)]
fn matmul_cmma<F: Float, W: Size, S: Int>(
    input: &Prepared,
    weight: &Weight<W, S>,
    output: &mut [F],
    input_tiles: Divisor,
    steps: usize,
    #[comptime] plan: Plan,
    #[define(F, S)] _types: [ElemType; 2],
) {
    let (unit, runs) = (UNIT_POS as usize, comptime![plan.runs()]);
    let (weight_tile, input_tile) = input_tiles.div_mod(CUBE_POS);
    let first_weight = weight_tile * comptime![plan.weight_rows()];
    let first_input = input_tile * comptime![plan.input_rows()];
    let rows = weight.rows_from(first_weight + unit / runs, 1usize, 1usize);
    let mut next = Runs::new(weight, 1usize);
    next.load(weight, &rows, unit % runs);
    let mut next_input = Array::<Halves>::new(comptime![plan.parts * plan.turns()]);
    input.load(&mut next_input, first_input, 0usize, plan);

    let (codec, gain) = (Codec::new(weight.format), row_gain(weight, rows[0usize], plan));
    let mut gains = Shared::<[f32]>::new_slice(comptime![plan.weight_rows()]);
    gains[unit / runs] = gain;
    let size = comptime![plan.parts * plan.part_size()];
    let mut shared = Shared::<[Halves]>::new_aligned_slice(size, 32usize);
    let mut sums = Sums::new(plan);
    let mut step = 0usize;
    while step < steps {
        let index = step * runs + unit % runs;
        // With the same factor in each step, a compiler would decode a run where it is loaded.
        let run = next.arrived_times(weight, &rows, index, (CUBE_POS_Z & index as u32) + 1);
        input::share(&mut shared, &next_input, plan);
        if step + 1 < steps {
            next.load(weight, &rows, index + runs);
            input.load(&mut next_input, first_input, step + 1, plan);
        }
        share_weights(&mut shared, &codec, &run, gain, plan);
        sync_cube();
        sums.add(&shared);
        sync_cube();
        // This is 1. A compiler that knew would unroll the loop, and take twice the registers.
        step += CUBE_POS_Z as usize + 1;
    }
    sums.store(output, input, &gains, first_input, first_weight, weight.rows);
}

pub(super) fn launch(
    client: &Client,
    input: &Matrix,
    weight: &Packed<Handle>,
    output: &TensorHandle,
    plan: Plan,
) {
    let (layout, steps) = (&weight.layout, plan.steps(&weight.layout));
    let input_tiles = input.rows.div_ceil(plan.input_rows());
    let cubes = input_tiles * layout.rows().div_ceil(plan.weight_rows());
    let dim = CubeDim::new_2d((plan.units() / PLANES) as u32, PLANES as u32);
    // SAFETY: the operands were checked against the layout, and the kernel clamps to their edges.
    unsafe {
        matmul_cmma::launch_unchecked(
            client,
            cubecl::calculate_cube_count_elemwise(client, cubes * plan.units(), dim),
            dim,
            plan.run.word_width(weight),
            input::prepare(client, input, steps, plan),
            weight::bind(client, weight, plan.run, false),
            bind_tensor(output),
            divisor(input_tiles),
            steps,
            plan,
            [output.dtype, plan.run.scale_unit(client, layout.format())],
        );
    }
}
