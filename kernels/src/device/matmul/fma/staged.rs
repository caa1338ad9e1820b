//! For GPUs: a cube's teams share the input through shared memory, as `[row][vec4 of a
//! chunk][lane]`, and multiply it while the next pass loads.

use cubecl::{calculate_cube_count_elemwise, prelude::*};

use super::{
    chunk_shape, longest_chunk,
    sums::{ChunkSums, Tile, store},
};
use crate::device::{
    io::{
        codec::Codec,
        input::Input,
        registers::{Vec4, zeroed},
    },
    launch::{
        geometry::{Divisor, divisor},
        operand::bind_tensor,
        teams::widest_team,
    },
    matmul::{
        Product,
        epilogue::{self, Epilogue},
        routes::Routes,
        weight::{self, ChunkShape, Chunks, Weight},
    },
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::device::matmul) struct Plan {
    tile: Tile,
    chunk: ChunkShape,
    units: usize,
}

impl Plan {
    pub fn all(Product { client, weight, batch, fused, .. }: Product<'_>) -> Vec<Self> {
        let hardware = &client.properties().hardware;
        let (chunk, uniform) = chunk_shape(&weight.layout, longest_chunk(batch));
        let tile = Tile::new(batch.rows, chunk, uniform, fused);
        // Sixteen rows share each decoded weight, and leave no registers for a second set of sums.
        let tall = Tile { input_rows: 16, scales_weights: true, ..tile };
        // Eight lanes already read whole memory sectors. More are for filling the device.
        let options: &[_] = match batch.rows {
            ..=2 => &[(tile, 32, 256), (tile, 16, 128)],
            3..=8 => &[(tile, 16, 128), (tile, 16, 256)],
            rows if rows <= 32 || !uniform || chunk.cols > 16 => &[(tile, 8, 128)],
            _ => &[(tile, 8, 128), (tall, 8, 128)],
        };
        let plan = |&(tile, lanes, units): &(Tile, usize, usize)| Self {
            tile: Tile { lanes: widest_team(client).min(lanes), ..tile },
            chunk,
            units: units.min(hardware.max_units_per_cube as usize),
        };
        let mut all = Vec::from_iter(options.iter().map(plan));
        let first = all[0];
        all.retain(|plan| *plan == first || plan.shared_bytes() < hardware.max_shared_memory_size);
        all.dedup();
        all
    }

    /// With room for a codebook.
    fn shared_bytes(&self) -> usize {
        4 * self.tile.input_rows * self.chunk.cols * (self.tile.lanes | 1) + 2048
    }

    pub fn sizes(&self) -> [usize; 3] {
        let Tile { lanes, weight_rows, input_rows, .. } = self.tile;
        [input_rows, self.units / lanes * weight_rows, lanes]
    }
}

/// The input row and the vec4 of a pass that this unit moves in a turn. Spare units repeat others.
#[cube]
fn staged_vec4(
    #[comptime] turn: usize,
    #[comptime] vec4s: usize,
    #[comptime] units: usize,
    #[comptime] tile: Tile,
) -> (usize, usize) {
    let index = UNIT_POS_X as usize + comptime![turn * units];
    (index / comptime![tile.lanes * vec4s] % tile.input_rows, index % comptime![tile.lanes * vec4s])
}

#[cube(launch_unchecked)]
fn matmul_staged<F: Float, N: Size, W: Size, S: Int>(
    input: &Input<F, N>,
    weight: &Weight<W, S>,
    routes: &Routes,
    epilogue: &Epilogue<F>,
    output: &mut [F],
    input_tiles: Divisor,
    passes: usize,
    #[comptime] units: usize,
    #[comptime] tile: Tile,
    #[define(F, S)] _types: [ElemType; 2],
) {
    let codec = Codec::new(weight.format);
    let vec4s = comptime![weight.chunk.cols / 4];
    let turns = comptime![(tile.input_rows * tile.lanes * vec4s).div_ceil(units)];
    // Odd, so that neighbouring units store to different banks.
    let pitch = comptime![tile.lanes | 1];
    let (team, lane) = (UNIT_POS_X as usize / tile.lanes, UNIT_POS_X as usize % tile.lanes);
    let (weight_cube, input_tile) = input_tiles.div_mod(CUBE_POS);
    let first_weight = (weight_cube * comptime![units / tile.lanes] + team) * tile.weight_rows;
    routes.end_if_empty(input_tile);
    let rows =
        weight.rows_from(routes.first_weight(input_tile) + first_weight, tile.weight_rows, 1usize);

    let mut shared = Shared::<[Vec4]>::new_slice(comptime![tile.input_rows * vec4s * pitch]);
    let mut next_input = Array::<Vector<F, Const<4>>>::new(turns);
    let mut next = Chunks::new(weight, tile.weight_rows);
    next.load(weight, &rows, lane);
    let mut input_rows = Sequence::<usize>::new();
    #[unroll]
    for turn in 0..turns {
        let (row, vec4) = staged_vec4(turn, vec4s, units, tile);
        input_rows.push(routes.input_row(input_tile, row));
        next_input[turn] = input.vec4(input_rows[turn], vec4);
    }
    let mut sums = zeroed(comptime![tile.weight_rows * tile.input_rows]);
    for pass in 0..passes {
        let index = pass * tile.lanes + lane;
        let chunks = next.arrived(weight, &rows, index);
        #[unroll]
        for turn in 0..turns {
            let (row, vec4) = staged_vec4(turn, vec4s, units, tile);
            shared[(row * vec4s + vec4 % vec4s) * pitch + vec4 / vec4s] =
                Vec4::cast_from(next_input[turn]);
        }
        // The last pass loads itself again, because a GPU would wait at once for loads in a branch.
        let coming = (pass + 1).min(passes - 1);
        next.load(weight, &rows, coming * tile.lanes + lane);
        #[unroll]
        for turn in 0..turns {
            let (_, vec4) = staged_vec4(turn, vec4s, units, tile);
            next_input[turn] =
                input.vec4(input_rows[turn], coming * comptime![tile.lanes * vec4s] + vec4);
        }
        sync_cube();
        let mut chunk_sums = ChunkSums::new(weight, index, tile);
        #[unroll]
        for vec4 in 0..vec4s {
            let mut inputs = Sequence::<Vec4>::new();
            #[unroll]
            for row in 0..tile.input_rows {
                inputs.push(shared[comptime![(row * vec4s + vec4) * pitch] + lane]);
            }
            chunk_sums.add(weight, &codec, &rows, &chunks, &inputs, &mut sums, vec4);
        }
        chunk_sums.add_to(weight, &chunks, &mut sums);
        sync_cube();
    }
    store(output, epilogue, &sums, first_weight, routes, input_tile, tile);
}

pub(in crate::device::matmul) fn launch(product: Product<'_>, Plan { tile, chunk, units }: Plan) {
    let Product { client, input, weight, batch, fused, output, .. } = product;
    let input_tiles = batch.tiles(tile.input_rows);
    let teams = batch.outputs.div_ceil(tile.weight_rows);
    let passes = weight.layout.cols().div_ceil(tile.lanes * chunk.cols);
    let (width, dim) = (input.width(4), CubeDim::new_1d(units as u32));
    let count = input_tiles * (teams * tile.lanes).next_multiple_of(units);
    // SAFETY: the operands were checked against the layout, and the kernel clamps to their edges.
    unsafe {
        matmul_staged::launch_unchecked(
            client,
            calculate_cube_count_elemwise(client, count, dim),
            dim,
            width,
            chunk.word_width(weight),
            input.bind(width, passes * tile.lanes * chunk.cols),
            weight::bind(client, weight, chunk, fused.is_gated),
            batch.in_tiles(client, tile.input_rows).routes(),
            epilogue::bind(fused, batch.outputs),
            bind_tensor(output),
            divisor(input_tiles),
            passes,
            units,
            tile,
            [output.dtype, chunk.scale_unit(client, weight.layout.format())],
        );
    }
}
