//! The matmul in plain `f32` arithmetic, for any format on any device.
//!
//! A team of units takes a few weight rows and a few input rows. Its lanes walk along the columns
//! side by side, decoding each weight once for all of those input rows.

use cubecl::{prelude::*, server::Handle, std::tensor::TensorHandle};

use super::{
    Input, Matrix,
    weight::{self, Row, Runs, Weight, level},
};
use crate::{
    Packed,
    device::{
        geometry::{Divisor, divisor},
        operand::bind_tensor,
        spread::{Dispatch, Spread, busy_units, dispatch_in, team_sum, widest_team},
    },
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Tile {
    lanes: usize,
    weight_rows: usize,
    input_rows: usize,
    /// Whether a run has one scale, which is then applied to its sum.
    uniform: bool,
}

#[cube(launch_unchecked)]
fn matmul_fma<F: Float, N: Size, W: Size, S: Int>(
    input: &Input<F, N>,
    weight: &Weight<W, S>,
    output: &mut [F],
    spread: Spread,
    input_tiles: Divisor,
    passes: usize,
    #[comptime] tile: Tile,
    #[define(F, S)] _types: [ElemType; 2],
) {
    for round in 0..spread.rounds() {
        let unit = spread.item(round, 0usize);
        let lane = unit % tile.lanes;
        let (weight_tile, input_tile) = input_tiles.div_mod(unit / tile.lanes);
        let (first_weight, first_input) =
            (weight_tile * tile.weight_rows, input_tile * tile.input_rows);
        let mut rows = Sequence::<Row>::new();
        #[unroll]
        for row in 0..tile.weight_rows {
            rows.push(weight.row(first_weight + row));
        }
        let mut sums = Array::<f32>::new(comptime![tile.weight_rows * tile.input_rows]);
        #[unroll]
        for i in 0..comptime![tile.weight_rows * tile.input_rows] {
            sums[i] = 0.0f32;
        }

        for pass in 0..passes {
            let index = pass * tile.lanes + lane;
            let mut runs = Runs::new(weight, tile.weight_rows);
            runs.load(weight, &rows, index);
            let values = load_inputs(input, first_input, index, weight.run, tile);
            #[unroll]
            for row in 0..tile.weight_rows {
                let products = multiply_run(weight, &rows, index, &runs, &values, row, tile);
                #[unroll]
                for i in 0..tile.input_rows {
                    sums[comptime![row * tile.input_rows + i]] += products[i];
                }
            }
        }

        #[unroll]
        for i in 0..comptime![tile.weight_rows * tile.input_rows] {
            let sum = team_sum(sums[i], tile.lanes);
            let weight_row = first_weight + comptime![i / tile.input_rows];
            let input_row = first_input + comptime![i % tile.input_rows];
            if lane == comptime![i % tile.lanes]
                && weight_row < weight.rows
                && input_row < input.rows
            {
                output[input_row * weight.rows + weight_row] = F::cast_from(sum);
            }
        }
    }
}

/// The run at `index` of each of the tile's input rows.
#[cube]
fn load_inputs<F: Float, N: Size>(
    input: &Input<F, N>,
    first_row: usize,
    index: usize,
    #[comptime] run: usize,
    #[comptime] tile: Tile,
) -> Sequence<f32> {
    let width = N::value().comptime();
    let vectors = comptime![run / width];
    let mut values = Sequence::new();
    #[unroll]
    for i in 0..comptime![tile.input_rows * vectors] {
        let vector = input
            .vector(first_row + comptime![i / vectors], index * vectors + comptime![i % vectors]);
        #[unroll]
        for lane in 0..width {
            values.push(f32::cast_from(vector.extract(lane)));
        }
    }
    values
}

/// The dot products of one row's run of weights with each input row's.
#[cube]
fn multiply_run<W: Size, S: Int>(
    weight: &Weight<W, S>,
    rows: &Sequence<Row>,
    index: usize,
    runs: &Runs,
    values: &Sequence<f32>,
    #[comptime] row: usize,
    #[comptime] tile: Tile,
) -> Array<f32> {
    let run = comptime![weight.run];
    let (scale, zero) = runs.step(weight, rows, index, row);
    let mut products = Array::<f32>::new(tile.input_rows);
    #[unroll]
    for k in 0..run {
        let value = if comptime![tile.uniform] {
            level(&runs.codes, zero, comptime![row * run + k], weight.format)
        } else {
            let (own_scale, own_zero) = weight.step(rows[row], index * run + k);
            level(&runs.codes, own_zero, comptime![row * run + k], weight.format) * own_scale
        };
        #[unroll]
        for i in 0..tile.input_rows {
            let input = values[comptime![i * run + k]];
            products[i] =
                if comptime![k == 0] { value * input } else { fma(value, input, products[i]) };
        }
    }
    if comptime![tile.uniform] {
        #[unroll]
        for i in 0..tile.input_rows {
            products[i] *= scale;
        }
    }
    products
}

pub(super) fn launch(
    client: &Client,
    input: &Matrix,
    weight: &Packed<Handle>,
    output: &TensorHandle,
) {
    let layout = &weight.layout;
    let format = layout.format();

    // Longer runs share a scale among more weights, but a batch has no registers for them.
    let suits = |&run: &usize| {
        input.rows == 1
            && run > format.run()
            && run * format.bits() <= 128
            && layout.keeps_together(run)
    };
    let run = [32, 16].into_iter().find(suits).unwrap_or(format.run());
    let uniform = layout.keeps_together(run);
    let input_rows = input.rows.next_power_of_two().min(if run > 8 { 2 } else { 8 });
    let weight_rows = if uniform { 4 } else { 1 };
    let input_tiles = input.rows.div_ceil(input_rows);
    let teams = input_tiles * layout.rows().div_ceil(weight_rows);
    // Eight lanes already read whole memory sectors. More are for filling the device.
    let runs = layout.cols().div_ceil(run);
    let lanes = busy_units(client).div_ceil(teams).clamp(8, runs.max(8)).next_power_of_two();
    let lanes = lanes.min(widest_team(client));
    let passes = runs.div_ceil(lanes);

    let tile = Tile { lanes, weight_rows, input_rows, uniform };
    let Dispatch { cubes, units, spread } = dispatch_in(client, teams * lanes, 1, 128);
    let width = input.width(run.min(client.properties().hardware.max_vector_size));
    // SAFETY: the operands were checked against the layout, and the kernel clamps to their edges.
    unsafe {
        matmul_fma::launch_unchecked(
            client,
            cubes,
            units,
            width,
            weight::word_width(weight, run),
            input.bind(width, passes * lanes * run),
            weight::bind(client, weight, run),
            bind_tensor(output),
            spread,
            divisor(input_tiles),
            passes,
            tile,
            [output.dtype, weight::scale_unit(client, format)],
        );
    }
}
