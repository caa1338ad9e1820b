//! The integer product on tensor cores.
//!
//! The weights are the 16-row operand of a 16x8x32 product. A dot product does not care about the
//! order of its terms, so each lane multiplies the chunks that it loaded, as they are. Four lanes'
//! chunks make a K-tile. Each *step* of the K loop passes some K-tiles of the input through shared
//! memory.

use cubecl::{cmma::MmaDefinition, features::MmaConfig, ir::IntKind, prelude::*};

use super::{
    operands::{Bytes, Chunk, Finish, ONES, Product, SIGNS},
    tiling::{TileSize, Tiling},
};
use crate::{
    W8A8Layer,
    device::{
        io::registers::zeroed_sums,
        launch::{
            geometry::{Divisor, divisor},
            operand::bind_tensor,
            teams::processors,
        },
    },
};

type Four = Vector<i8, Const<4>>;
type Two = Vector<i32, Const<2>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Tile {
    /// A plane's tiles of 16 weight rows, and of 8 input rows.
    weights: usize,
    inputs: usize,
    planes: usize,
    /// The K-tiles of a step.
    depth: usize,
}

impl Tile {
    fn outputs(self) -> usize {
        16 * self.weights * self.planes
    }

    fn rows(self) -> usize {
        8 * self.inputs
    }

    /// The input's chunks in a step.
    fn chunks(self) -> usize {
        4 * self.depth * self.rows()
    }

    fn turns(self) -> usize {
        self.chunks().div_ceil(32 * self.planes)
    }
}

/// The row and the chunk of a step that a unit brings to shared memory.
#[cube]
fn staged_chunk(#[comptime] turn: usize, #[comptime] tile: Tile) -> (usize, usize) {
    let index = (UNIT_POS as usize + comptime![turn * 32 * tile.planes]) % comptime![tile.chunks()];
    (index / comptime![4 * tile.depth], index % comptime![4 * tile.depth])
}

/// Neighbouring lanes read neighbouring chunks. Odd K-tiles swap neighbouring rows, so that two
/// K-tiles of a row are written to different banks.
#[cube]
fn shared_index(row: usize, k_tile: usize, lane: usize, #[comptime] tile: Tile) -> usize {
    4 * (k_tile * comptime![tile.rows()] + (row ^ (k_tile % 2))) + lane
}

/// Adds the products of two weight rows' chunks with one input row's.
#[cube]
fn accumulate(upper: Chunk, lower: Chunk, inputs: Chunk, sum: &mut Array<Two>) {
    let mma = MmaDefinition::<i8, i8, i32>::new(16usize, 8usize, 32usize);
    #[unroll]
    for half in 0..2usize {
        let mut a = Array::<Four>::new(4usize);
        let mut b = Array::<Four>::new(2usize);
        #[unroll]
        for i in 0..2usize {
            let word = comptime![2 * half + i];
            a[comptime![2 * i]] = Four::reinterpret(upper.extract(word));
            a[comptime![2 * i + 1]] = Four::reinterpret(lower.extract(word));
            b[i] = Four::reinterpret(inputs.extract(word));
        }
        mma.execute_inplace(&a, &b, sum);
    }
}

/// The next step's operands, whose loads may be in flight.
#[derive(CubeType)]
struct Loads {
    inputs: Array<Chunk>,
    weights: Array<Chunk>,
}

#[cube]
impl Loads {
    /// `starts` has where this unit's input rows start, and then its weight rows.
    fn start<N: Size, W: Size>(
        &mut self,
        input: &Bytes<N>,
        weight: &Bytes<W>,
        starts: &Sequence<usize>,
        step: usize,
        #[comptime] tile: Tile,
    ) {
        let first = step * comptime![4 * tile.depth];
        #[unroll]
        for i in 0..comptime![2 * tile.weights * tile.depth] {
            let chunk = first + comptime![4 * (i % tile.depth)] + UNIT_POS_X as usize % 4;
            self.weights[i] = weight.load(starts[comptime![tile.turns() + i / tile.depth]], chunk);
        }
        #[unroll]
        for turn in 0..comptime![tile.turns()] {
            let (_, chunk) = staged_chunk(turn, tile);
            self.inputs[turn] = input.load(starts[turn], first + chunk);
        }
    }
}

#[cube(launch_unchecked)]
fn multiply_tiles<F: Float, B: Float, N: Size, W: Size>(
    input: &Bytes<N>,
    weight: &Bytes<W>,
    finish: &Finish<B>,
    output: &mut [F],
    layers: &mut [i32],
    tiles_down: Divisor,
    steps: usize,
    #[comptime] tile: Tile,
    #[comptime] is_split: bool,
    #[define(F, B)] _types: [ElemType; 2],
) {
    let (team, lane) = (UNIT_POS_X as usize / 4, UNIT_POS_X as usize % 4);
    let (across, down) = tiles_down.div_mod(CUBE_POS_X as usize);
    let first_row = down * comptime![tile.rows()];
    let lane_output =
        (across * tile.planes + UNIT_POS_Y as usize) * comptime![16 * tile.weights] + team;
    let mut starts = Sequence::<usize>::new();
    #[unroll]
    for turn in 0..comptime![tile.turns()] {
        let (row, _) = staged_chunk(turn, tile);
        starts.push(input.start(first_row + row));
    }
    #[unroll]
    for i in 0..comptime![2 * tile.weights] {
        starts.push(weight.start(lane_output + comptime![8 * i]));
    }

    // An extra input tile and weight tile of ones give the sum of each operand's bytes.
    let pitch = comptime![tile.inputs + 1];
    let inputs = comptime![tile.inputs + usize::from(finish.input.has_zeros)];
    let weights = comptime![tile.weights + usize::from(finish.weight.has_zeros)];
    let mut sums = zeroed_sums::<i32>(comptime![(tile.weights + 1) * pitch]);

    let mut shared = Shared::<[Chunk]>::new_slice(comptime![2 * tile.chunks()]);
    let mut loads = Loads {
        inputs: Array::new(comptime![tile.turns()]),
        weights: Array::new(comptime![2 * tile.weights * tile.depth]),
    };
    let first_step = CUBE_POS_Y as usize * steps;
    loads.start(input, weight, &starts, first_step, tile);
    for step in first_step..first_step + steps {
        let (buffer, first) =
            (step % 2 * comptime![tile.chunks()], step * comptime![4 * tile.depth]);
        #[unroll]
        for turn in 0..comptime![tile.turns()] {
            let (row, chunk) = staged_chunk(turn, tile);
            let bytes = input.trimmed(loads.inputs[turn] ^ Chunk::new(SIGNS), first + chunk);
            shared[buffer + shared_index(row, chunk / 4, chunk % 4, tile)] = bytes;
        }
        let mut weight_chunks = Sequence::<Chunk>::new();
        #[unroll]
        for i in 0..comptime![2 * (tile.weights + 1) * tile.depth] {
            weight_chunks.push(if comptime![i < 2 * tile.weights * tile.depth] {
                loads.weights[i] ^ Chunk::new(SIGNS)
            } else {
                Chunk::new(ONES)
            });
        }
        if step + 1 < first_step + steps {
            loads.start(input, weight, &starts, step + 1, tile);
        }
        sync_cube();
        #[unroll]
        for i in 0..comptime![tile.depth * inputs] {
            let (k_tile, rows) = (comptime![i / inputs], comptime![i % inputs]);
            let bytes = if comptime![rows < tile.inputs] {
                shared[buffer + comptime![32 * rows] + shared_index(team, k_tile, lane, tile)]
            } else {
                input.trimmed(Chunk::new(ONES), first + comptime![4 * k_tile] + lane)
            };
            #[unroll]
            for tile_index in 0..weights {
                let upper = comptime![2 * tile_index * tile.depth + k_tile];
                let sum = sums.index_mut(comptime![tile_index * pitch + rows]);
                accumulate(
                    weight_chunks[upper],
                    weight_chunks[comptime![upper + tile.depth]],
                    bytes,
                    sum,
                );
            }
        }
    }

    #[unroll]
    for i in 0..comptime![2 * tile.inputs] {
        let (rows, component) = (comptime![i / 2], comptime![i % 2]);
        let row = first_row + comptime![8 * rows + component] + 2 * lane;
        let row_sum = sums.index(comptime![tile.weights * pitch + rows])[0usize].extract(component);
        #[unroll]
        for j in 0..comptime![2 * tile.weights] {
            let (first, half) = (comptime![j / 2 * pitch], comptime![j % 2]);
            let col = lane_output + comptime![8 * j];
            let products = sums.index(comptime![first + rows])[half].extract(component);
            let col_sum = sums.index(comptime![first + tile.inputs])[half].extract(0usize);
            let sum = finish.centred(products, row_sum, col_sum, row, col);
            finish.store_part(output, layers, sum, row, col, is_split);
        }
    }
}

pub(super) fn is_suited(client: &Client, layer: &W8A8Layer) -> bool {
    let (a_type, cd_type) = (IntKind::I8.into(), IntKind::I32.into());
    let config = MmaConfig { a_type, b_type: a_type, cd_type, m: 16, n: 8, k: 32 };
    layer.groups == 1 && client.features().matmul.mma.contains(&config)
}

pub(super) fn launch(product: &Product<'_>) {
    let Product { client, layer, input, weight, output, .. } = product;
    let processors = processors(client);
    let inputs = input.rows.div_ceil(8).next_power_of_two().min(8);
    let cubes =
        |tile: Tile| input.rows.div_ceil(tile.rows()) * weight.rows.div_ceil(tile.outputs());
    // These were the fastest on an H100.
    let narrow =
        Tile { weights: 1, inputs, planes: 4, depth: if weight.cols < 1024 { 1 } else { 4 } };
    let wide = Tile { weights: 2, inputs: 16, planes: 8, depth: 2 };
    let is_large = input.rows > 64 && weight.rows >= 256 && 4 * cubes(wide) >= 3 * processors;
    // The sums of a weight's zero points would leave the wide one too few registers.
    let tile = if is_large && !layer.weight.scheme().has_zero_points() { wide } else { narrow };

    let all_steps = weight.cols.div_ceil(64 * tile.depth);
    let splits = (8 * processors / (tile.planes * cubes(tile))).min(all_steps / 4);
    let size = TileSize { input_rows: tile.rows(), weight_rows: tile.outputs() };
    let tiling = Tiling::new(product, size, all_steps, splits);
    let reach = 4 * tile.depth * tiling.steps * tiling.splits;
    // SAFETY: the operands were checked against the layer, and the kernel clamps to their edges.
    unsafe {
        multiply_tiles::launch_unchecked(
            client,
            tiling.cubes(),
            CubeDim::new_2d(32, tile.planes as u32),
            input.width(),
            weight.width(),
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
