//! The matmul on cooperative matrices, which is how Vulkan offers tensor cores.
//!
//! They load f16 matrices from shared memory, so a first launch converts the input to that type. In
//! each *step* of the K loop, every unit then decodes one chunk of a weight row, and the planes
//! multiply while the next step's weights and input load.

mod halves;
mod input;
mod multiply;
mod plan;

use cubecl::prelude::*;

pub(super) use self::plan::{Plan, is_worthwhile};
use self::{
    halves::{Halves, part_of, prescale_for},
    input::Prepared,
    multiply::Sums,
    plan::PLANES,
};
use super::{
    Product, epilogue,
    weight::{self, Chunks, ReadyChunks, Row, Weight, value},
};
use crate::{
    device::{
        io::{codec::Codec, registers::Vec4},
        launch::{
            geometry::{Divisor, divisor},
            operand::bind_tensor,
            teams::team_max,
        },
    },
    format::qparams::QParams,
};

/// How many blocks' qparams a unit loads before it uses the first.
const SCANNED: usize = 8;

/// The prescale of a weight row, from a bound on its largest value. The row's units share the scan.
#[cube]
fn row_prescale<W: Size, S: Int>(weight: &Weight<W, S>, row: Row, #[comptime] plan: Plan) -> f32 {
    let chunks = comptime![plan.chunks()];
    let mut bound = 0.0f32;
    for round in 0..weight.grid_cols.div_ceil(comptime![SCANNED * chunks]) {
        #[unroll]
        for turn in 0..SCANNED {
            let block = (round * SCANNED + turn) * chunks + UNIT_POS as usize % chunks;
            let qparams =
                weight.qparams(row, block.min(weight.grid_cols - 1) * weight.block_cols.value);
            // A zero point can double a level.
            let mut size = qparams.scale.abs() * comptime![2.0 * weight.format.element.reach()];
            if comptime![weight.format.has_offset()] {
                size += qparams.zero_point.abs();
            }
            bound = bound.max(size);
        }
    }
    prescale_for(team_max::<f32>(bound, chunks))
}

/// Decodes this unit's chunk into shared memory, where the weights are the first rows of each part.
#[cube]
fn share_weights(
    shared: &mut [Halves],
    codec: &Codec,
    chunk: &ReadyChunks,
    prescale: f32,
    #[comptime] plan: Plan,
) {
    let chunks = comptime![plan.chunks()];
    let first = UNIT_POS as usize / chunks * comptime![plan.pitch()] + UNIT_POS as usize % chunks;
    #[unroll]
    for vec4 in 0..comptime![plan.chunk.cols / 4] {
        let unscaled = chunk.qparams[comptime![4 * vec4 / plan.chunk.segment_cols()]];
        let zero_point = if comptime![codec.format.has_offset()] {
            unscaled.zero_point * prescale
        } else {
            unscaled.zero_point
        };
        let qparams = QParams { scale: unscaled.scale * prescale, zero_point };
        let mut values = Vec4::empty();
        #[unroll]
        for i in 0..4usize {
            values.insert(i, value(codec, &chunk.codes, qparams, comptime![4 * vec4 + i]));
        }
        #[unroll]
        for part in 0..plan.parts {
            shared[first + comptime![part * plan.part_size() + vec4 * chunks]] =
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
    let (unit, chunks) = (UNIT_POS as usize, comptime![plan.chunks()]);
    let (weight_tile, input_tile) = input_tiles.div_mod(CUBE_POS);
    let first_weight = weight_tile * comptime![plan.weight_rows()];
    let first_input = input_tile * comptime![plan.input_rows()];
    let rows = weight.rows_from(first_weight + unit / chunks, 1usize, 1usize);
    let mut next = Chunks::new(weight, 1usize);
    next.load(weight, &rows, unit % chunks);
    let mut next_input = Array::<Halves>::new(comptime![plan.parts * plan.turns()]);
    input.load(&mut next_input, first_input, 0usize, plan);

    let (codec, prescale) = (Codec::new(weight.format), row_prescale(weight, rows[0usize], plan));
    let mut prescales = Shared::<[f32]>::new_slice(comptime![plan.weight_rows()]);
    prescales[unit / chunks] = prescale;
    let size = comptime![plan.parts * plan.part_size()];
    let mut shared = Shared::<[Halves]>::new_aligned_slice(size, 32usize);
    let mut sums = Sums::new(plan);
    let mut step = 0usize;
    while step < steps {
        let index = step * chunks + unit % chunks;
        // The factor is 1. If it did not depend on the step, a compiler would decode each chunk as
        // soon as it is loaded, and wait there.
        let chunk = next.arrived_times(weight, &rows, index, (CUBE_POS_Z & index as u32) + 1);
        input::share(&mut shared, &next_input, plan);
        if step + 1 < steps {
            next.load(weight, &rows, index + chunks);
            input.load(&mut next_input, first_input, step + 1, plan);
        }
        share_weights(&mut shared, &codec, &chunk, prescale, plan);
        sync_cube();
        sums.add(&shared);
        sync_cube();
        // This is 1. A compiler that knew would unroll the loop, and take twice the registers.
        step += CUBE_POS_Z as usize + 1;
    }
    sums.store(output, input, &prescales, first_input, first_weight, weight.rows);
}

pub(super) fn launch(product: Product<'_>, plan: Plan) {
    if product.fused.has_epilogue() {
        epilogue::after(product, 1, |product| launch_sums(product, plan));
    } else {
        launch_sums(product, plan);
    }
}

fn launch_sums(Product { client, input, weight, output, .. }: Product<'_>, plan: Plan) {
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
            plan.chunk.word_width(weight),
            input::prepare(client, input, steps, plan),
            weight::bind(client, weight, plan.chunk, false),
            bind_tensor(output),
            divisor(input_tiles),
            steps,
            plan,
            [output.dtype, plan.chunk.scale_unit(client, layout.format())],
        );
    }
}
