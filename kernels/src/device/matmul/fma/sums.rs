//! A lane's sums over its tile of weight rows and input rows.

use cubecl::prelude::*;

use super::Tile;
use crate::{
    device::{
        matmul::weight::{Row, Runs, Weight, level},
        spread::team_sum,
    },
    element::Quad,
};

#[cube]
pub(super) fn zeroed(#[comptime] tile: Tile) -> Array<f32> {
    let mut sums = Array::<f32>::new(comptime![tile.weight_rows * tile.input_rows]);
    #[unroll]
    for i in 0..comptime![tile.weight_rows * tile.input_rows] {
        sums[i] = 0.0f32;
    }
    sums
}

/// The products of one run of each weight row, before its scale.
#[derive(CubeType)]
pub(super) struct RunSums {
    sums: Array<f32>,
    scales: Sequence<f32>,
    zeros: Sequence<f32>,
    index: usize,
    #[cube(comptime)]
    tile: Tile,
}

#[cube]
impl RunSums {
    pub fn new<W: Size, S: Int>(
        weight: &Weight<W, S>,
        rows: &Sequence<Row>,
        runs: &Runs,
        index: usize,
        #[comptime] tile: Tile,
    ) -> RunSums {
        let mut scales = Sequence::new();
        let mut zeros = Sequence::new();
        #[unroll]
        for row in 0..tile.weight_rows {
            let (scale, zero) = runs.step(weight, rows, index, row);
            scales.push(if comptime![tile.uniform] { scale } else { f32::new(1.0f32) });
            zeros.push(zero);
        }
        RunSums { sums: zeroed(tile), scales, zeros, index, tile }
    }

    /// `inputs` has the run's `quad`-th four values of each input row.
    pub fn add<W: Size, S: Int>(
        &mut self,
        weight: &Weight<W, S>,
        rows: &Sequence<Row>,
        runs: &Runs,
        inputs: &Sequence<Quad>,
        #[comptime] quad: usize,
    ) {
        let tile = comptime![self.tile];
        #[unroll]
        for i in 0..comptime![4 * tile.weight_rows] {
            let (row, side) = (comptime![i % tile.weight_rows], comptime![i / tile.weight_rows]);
            let field = comptime![row * weight.run + 4 * quad + side];
            let value = if comptime![tile.uniform] {
                level(&runs.codes, self.zeros[row], field, weight.format)
            } else {
                let (scale, zero) =
                    weight.step(rows[row], self.index * weight.run + comptime![4 * quad + side]);
                level(&runs.codes, zero, field, weight.format) * scale
            };
            #[unroll]
            for input in 0..tile.input_rows {
                let at = comptime![row * tile.input_rows + input];
                self.sums[at] = fma(value, inputs[input].extract(side), self.sums[at]);
            }
        }
    }

    pub fn add_to(&self, sums: &mut Array<f32>) {
        #[unroll]
        for i in 0..comptime![self.tile.weight_rows * self.tile.input_rows] {
            sums[i] = fma(self.sums[i], self.scales[comptime![i / self.tile.input_rows]], sums[i]);
        }
    }
}

/// Adds up a team's lanes, and writes the tile.
#[cube]
pub(super) fn store<F: Float>(
    output: &mut [F],
    sums: &Array<f32>,
    first_weight: usize,
    weight_rows: usize,
    first_input: usize,
    input_rows: usize,
    #[comptime] tile: Tile,
) {
    #[unroll]
    for i in 0..comptime![tile.weight_rows * tile.input_rows] {
        let sum = team_sum(sums[i], tile.lanes);
        let weight_row = first_weight + comptime![i / tile.input_rows];
        let input_row = first_input + comptime![i % tile.input_rows];
        let is_own = UNIT_POS_X as usize % tile.lanes == comptime![i % tile.lanes];
        if is_own && weight_row < weight_rows && input_row < input_rows {
            output[input_row * weight_rows + weight_row] = F::cast_from(sum);
        }
    }
}
