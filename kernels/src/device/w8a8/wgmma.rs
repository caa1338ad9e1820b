//! The integer product by Hopper's `wgmma`.
//!
//! Both operands are copied to shared memory as they are, several steps of the K loop ahead. The
//! weights go on through registers, where they are made signed; the input's bytes are multiplied
//! unsigned.

use cubecl::prelude::*;

use super::{
    operands::{Bytes, Finish, Product, SIGNS},
    tiling::{TileSize, Tiling},
};
use crate::device::{
    hopper,
    io::registers::zeroed_sums,
    launch::{
        geometry::{Divisor, divisor},
        operand::bind_tensor,
        teams::{processors, team_sum},
    },
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Tile {
    /// Each has 64 weight rows.
    warpgroups: usize,
    /// The tiles of 8 input rows.
    inputs: usize,
    /// The panels of a step.
    depth: usize,
    /// The steps that shared memory holds.
    buffers: usize,
}

impl Tile {
    fn outputs(self) -> usize {
        64 * self.warpgroups
    }

    /// The rows of a panel: the weights', and then the input's.
    fn rows(self) -> usize {
        self.outputs() + 8 * self.inputs
    }

    fn buffer_size(self) -> usize {
        8 * self.depth * self.rows()
    }

    /// The rows that a cube copies at a time, a chunk for each unit. It is a multiple of 8.
    fn turn_rows(self) -> usize {
        16 * self.warpgroups / self.depth
    }
}

/// A unit's share of copying an operand.
#[derive(CubeType)]
struct Copier {
    buffer: u64,
    starts: Sequence<usize>,
    place: usize,
    #[cube(comptime)]
    tile: Tile,
}

#[cube]
impl Copier {
    /// Copies `rows` rows from `first` to the panel's rows from `panel_row`.
    fn new<N: Size>(
        bytes: &Bytes<N>,
        first: usize,
        #[comptime] rows: usize,
        #[comptime] panel_row: usize,
        #[comptime] tile: Tile,
    ) -> Copier {
        let chunks = comptime![8 * tile.depth];
        let row = UNIT_POS as usize / chunks;
        let mut starts = Sequence::<usize>::new();
        #[unroll]
        for turn in 0..comptime![rows / tile.turn_rows()] {
            starts.push(bytes.start(first + row + comptime![turn * tile.turn_rows()]));
        }
        let place =
            hopper::place(panel_row + row, UNIT_POS as usize % chunks, comptime![tile.rows()]);
        Copier { buffer: bytes.address(), starts, place, tile }
    }

    fn start<N: Size>(&self, bytes: &Bytes<N>, step: usize, buffer: usize) {
        let chunks = comptime![8 * self.tile.depth];
        let (chunk, count) = bytes.within_row(step * chunks + UNIT_POS as usize % chunks);
        #[unroll]
        for turn in 0..self.starts.len() {
            let from = self.buffer + 16 * (self.starts[turn] + chunk) as u64;
            let to = buffer + self.place + comptime![8 * turn * self.tile.turn_rows()];
            hopper::start_copy(from, to, count);
        }
    }
}

#[cube(launch_unchecked)]
fn multiply_warpgroups<F: Float, B: Float>(
    input: &Bytes<Const<4>>,
    weight: &Bytes<Const<4>>,
    finish: &Finish<B>,
    output: &mut [F],
    layers: &mut [i32],
    tiles_down: Divisor,
    steps: usize,
    #[comptime] tile: Tile,
    #[comptime] is_split: bool,
    #[define(F, B)] _types: [ElemType; 2],
) {
    let (lane, plane) = (UNIT_POS_X as usize, UNIT_POS_Y as usize);
    let (across, down) = tiles_down.div_mod(CUBE_POS_X as usize);
    let (outputs, rows) = (comptime![tile.outputs()], comptime![8 * tile.inputs]);
    let (size, ahead) = (comptime![tile.buffer_size()], comptime![tile.buffers - 1]);
    let panels = hopper::new_panels(comptime![tile.buffers * size]);
    let shared = hopper::shared_start(&panels);
    let weights = Copier::new(weight, across * outputs, outputs, 0usize, tile);
    let inputs = Copier::new(input, down * rows, rows, outputs, tile);

    let first_step = CUBE_POS_Y as usize * steps;
    for step in 0..ahead {
        if step < steps {
            weights.start(weight, first_step + step, shared + step * size);
            inputs.start(input, first_step + step, shared + step * size);
        }
        hopper::end_copies();
    }

    let mut sums = zeroed_sums::<i32>(tile.inputs);
    let mut code_sums = Array::<i32>::new(2usize);
    code_sums[0usize] = 0i32;
    code_sums[1usize] = 0i32;
    for step in 0..steps {
        hopper::await_copies(comptime![ahead - 1]);
        hopper::publish_panels();
        sync_cube();
        if step + ahead < steps {
            let free = shared + (step + ahead) % tile.buffers * size;
            weights.start(weight, first_step + step + ahead, free);
            inputs.start(input, first_step + step + ahead, free);
        }
        hopper::end_copies();

        let buffer = shared + step % tile.buffers * size;
        let (mut words, mut slices) = (Sequence::<u32>::new(), Sequence::<usize>::new());
        #[unroll]
        for slice in 0..comptime![4 * tile.depth] {
            let (row, chunk) = (16 * plane + lane % 16, comptime![2 * slice]);
            let lane_place = hopper::place(row, chunk + lane / 16, comptime![tile.rows()]);
            let codes = hopper::load_weights(buffer + lane_place);
            #[unroll]
            for i in 0..4usize {
                let half = comptime![i % 2];
                code_sums[half] = hopper::add_bytes(code_sums[half], codes[i]);
                words.push(codes[i] ^ SIGNS);
            }
            slices.push(buffer + hopper::place(outputs, chunk, comptime![tile.rows()]));
        }
        hopper::multiply::<i32>(&mut sums, &words, &slices, "k32.s32.s8.u8", true);
    }

    // Codes past a row's end were copied as zeros, so the first cube alone subtracts 128 for each
    // column.
    let bias = select(CUBE_POS_Y == 0, 128 * finish.terms, 0i32);
    let mut weight_sums = Sequence::<i32>::new();
    #[unroll]
    for half in 0..2usize {
        weight_sums.push(team_sum::<i32>(code_sums[half], 4usize) - bias);
    }
    #[unroll]
    for i in 0..comptime![4 * tile.inputs] {
        let (inputs, component, half) = (comptime![i / 4], comptime![i / 2 % 2], comptime![i % 2]);
        let row = down * rows + comptime![8 * inputs + component] + 2 * (lane % 4);
        let col = across * outputs + 16 * plane + comptime![8 * half] + lane / 4;
        let signed = sums.index(inputs)[half].extract(component) - 128 * weight_sums[half];
        let sum = finish.centred(signed, 0i32, weight_sums[half], row, col);
        finish.store_part(output, layers, sum, row, col, is_split);
    }
}

/// A weight's zero points would need the sums of the input, which never passes through registers.
/// Short rows gain nothing.
pub(super) fn is_suited(product: &Product<'_>) -> bool {
    let Product { client, layer, input, weight, .. } = product;
    hopper::is_present(client)
        && layer.groups == 1
        && !layer.weight.scheme().has_zero_points()
        && weight.cols >= 1024
        && input.width() == 4
        && weight.width() == 4
}

pub(super) fn launch(product: &Product<'_>) {
    let Product { client, input, weight, output, .. } = product;
    let processors = processors(client);
    let cubes =
        |tile: Tile| input.rows.div_ceil(8 * tile.inputs) * weight.rows.div_ceil(tile.outputs());
    // These were the fastest on an H100. Two cubes share a multiprocessor, where there are enough.
    let wide = [(2, 3), (1, 4)].map(|(warpgroups, buffers)| Tile {
        warpgroups,
        inputs: 16,
        depth: 1,
        buffers,
    });
    let inputs = input.rows.div_ceil(8).next_power_of_two().min(8);
    let narrow = Tile { warpgroups: 1, inputs, depth: 2, buffers: 3 };
    let fills = |tile: &Tile| input.rows > 64 && 2 * cubes(*tile) >= 3 * processors;
    let tile = wide.into_iter().find(fills).unwrap_or(match cubes(narrow) > processors {
        true => narrow,
        false => Tile { buffers: 6, ..narrow },
    });

    let all_steps = weight.cols.div_ceil(128 * tile.depth);
    let splits = (processors / cubes(tile)).min(all_steps / 4);
    let size = TileSize { input_rows: 8 * tile.inputs, weight_rows: tile.outputs() };
    let tiling = Tiling::new(product, size, all_steps, splits);
    let reach = 8 * tile.depth * tiling.steps * tiling.splits;
    // SAFETY: the operands were checked against the layer, and the kernel clamps to their edges.
    unsafe {
        multiply_warpgroups::launch_unchecked(
            client,
            tiling.cubes(),
            CubeDim::new_2d(32, 4 * tile.warpgroups as u32),
            input.bind(reach),
            weight.bind(reach),
            product.finish(),
            bind_tensor(output),
            bind_tensor(&tiling.layers),
            divisor(tiling.down),
            tiling.steps,
            tile,
            tiling.splits > 1,
            product.types(),
        );
    }
    tiling.finish(product);
}
