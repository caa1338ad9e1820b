//! The matmul on tensor cores, for integers of up to 8 bits.
//!
//! The weights are the 16-row operand of a 16x8x16 product, so that a single input row wastes the
//! least. Four lanes share a row and take a span of it, a run each. The product is of unscaled
//! integers, which is exact; scales are applied to each span's sum, in `f32`.

use cubecl::{
    cmma::MmaDefinition, features::MmaConfig, ir::FloatKind, prelude::*, server::Handle,
    std::tensor::TensorHandle,
};

use super::{
    Matrix,
    pairs::{Pair, Pairing, decode_pair},
    stage::{self, Input},
    weight::{self, Row, Weight},
};
use crate::{
    Packed,
    device::{
        geometry::{Divisor, divisor},
        knob,
        operand::{bind_tensor, has_vectors},
    },
    element::Half,
};

/// The work of a plane, and how the planes of a cube are arranged.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Tile {
    /// Tiles of 16 weight rows.
    weights: usize,
    /// Tiles of 8 input rows.
    inputs: usize,
    /// Planes with their own weight rows.
    across: usize,
    /// Planes that share rows and take spans in turn.
    along: usize,
}

/// A lane's share of one span of its weight rows.
#[derive(CubeType)]
struct Loaded {
    words: Array<u32>,
    scales: Array<f32>,
    zeros: Array<f32>,
}

#[cube]
impl Loaded {
    fn new(#[comptime] rows: usize, #[comptime] run_words: usize) -> Loaded {
        let words = Array::new(comptime![rows * run_words]);
        Loaded { words, scales: Array::new(rows), zeros: Array::new(rows) }
    }

    fn copy_from(&mut self, other: &Loaded, #[comptime] rows: usize, #[comptime] run_words: usize) {
        #[unroll]
        for i in 0..comptime![rows * run_words] {
            self.words[i] = other.words[i];
        }
        #[unroll]
        for i in 0..rows {
            self.scales[i] = other.scales[i];
            self.zeros[i] = other.zeros[i];
        }
    }
}

#[cube]
fn load_span<W: Size>(
    weight: &Weight<W>,
    rows: &Sequence<Row>,
    span: usize,
    loaded: &mut Loaded,
    #[comptime] count: usize,
) {
    #[unroll]
    for i in 0..count {
        weight.load(rows[i], 4 * span + UNIT_POS_X as usize % 4, &mut loaded.words, i);
        let (scale, zero) = weight.step(rows[i], span * comptime![4 * weight.run]);
        loaded.scales[i] = scale;
        loaded.zeros[i] = zero;
    }
}

#[cube(launch_unchecked)]
fn matmul_mma<F: Float, A: Float, W: Size>(
    input: &Input,
    weight: &Weight<W>,
    output: &mut [F],
    input_tiles: Divisor,
    spans: usize,
    #[comptime] tile: Tile,
    #[comptime] pairing: Pairing,
    #[define(F, A)] _types: [ElemType; 2],
) {
    let count = comptime![2 * tile.weights];
    let run_words = comptime![weight.run * pairing.format.bits() / 32];
    let plane = UNIT_POS_Y as usize;
    let (weight_tile, input_tile) = input_tiles.div_mod(CUBE_POS);
    let first_weight = weight_tile * comptime![16 * tile.weights * tile.across];
    let own_first = first_weight + plane % tile.across * comptime![16 * tile.weights];
    let mut rows = Sequence::<Row>::new();
    #[unroll]
    for i in 0..count {
        rows.push(weight.row(own_first + comptime![8 * i] + UNIT_POS_X as usize / 4));
    }
    let mut sums = Array::<Pair<f32>>::new(comptime![count * tile.inputs]);
    #[unroll]
    for i in 0..comptime![count * tile.inputs] {
        sums[i] = Pair::<f32>::new(0.0f32);
    }

    // The next span is on its way from memory while this one is multiplied.
    let mut span = plane / tile.across;
    let mut current = Loaded::new(count, run_words);
    let mut next = Loaded::new(count, run_words);
    load_span(weight, &rows, span, &mut next, count);
    while span < spans {
        current.copy_from(&next, count, run_words);
        let mut pairs = Sequence::<u32>::new();
        #[unroll]
        for i in 0..tile.inputs {
            input.load(
                input_tile * tile.inputs + i,
                span,
                &mut pairs,
                weight.run,
                comptime![pairing.gap()],
            );
        }
        span += tile.along;
        if span < spans {
            load_span(weight, &rows, span, &mut next, count);
        }
        multiply_span::<A>(&current, &pairs, &mut sums, weight.run, input.parts, tile, pairing);
    }

    let first_input = input_tile * comptime![8 * tile.inputs];
    store_sums(output, &sums, first_weight, weight.rows, first_input, input.rows, tile);
}

/// `sums` has a pair of input rows for each of the lane's weight rows and each input tile.
#[cube]
fn multiply_span<A: Float>(
    loaded: &Loaded,
    inputs: &Sequence<u32>,
    sums: &mut Array<Pair<f32>>,
    #[comptime] run: usize,
    #[comptime] parts: usize,
    #[comptime] tile: Tile,
    #[comptime] pairing: Pairing,
) {
    let mma = MmaDefinition::<A, A, f32>::new(16usize, 8usize, 16usize);
    #[unroll]
    for weights in 0..tile.weights {
        let mut partials = Sequence::<Array<Pair<f32>>>::new();
        #[unroll]
        for _tile in 0..tile.inputs {
            let mut partial = Array::<Pair<f32>>::new(2usize);
            partial[0usize] = Pair::<f32>::new(0.0f32);
            partial[1usize] = Pair::<f32>::new(0.0f32);
            partials.push(partial);
        }
        #[unroll]
        for step in 0..comptime![run / 4] {
            let mut a = Array::<Pair<A>>::new(4usize);
            #[unroll]
            for register in 0..4usize {
                let row = comptime![2 * weights + register % 2];
                let pair = comptime![row * run / 2 + 2 * step + register / 2];
                a[register] = decode_pair::<A>(&loaded.words, loaded.zeros[row], pair, pairing);
            }
            #[unroll]
            for operand in 0..comptime![tile.inputs * parts] {
                let first = comptime![operand * run / 2 + 2 * step];
                let mut b = Array::<Pair<A>>::new(2usize);
                b[0usize] = Pair::<A>::reinterpret(inputs[first]);
                b[1usize] = Pair::<A>::reinterpret(inputs[comptime![first + 1]]);
                mma.execute_inplace(&a, &b, partials.index_mut(comptime![operand / parts]));
            }
        }
        #[unroll]
        for i in 0..comptime![2 * tile.inputs] {
            let row = comptime![2 * weights + i % 2];
            let sum = comptime![row * tile.inputs + i / 2];
            let partial = partials[comptime![i / 2]][comptime![i % 2]];
            sums[sum] = fma(partial, Pair::<f32>::new(loaded.scales[row]), sums[sum]);
        }
    }
}

/// Adds up the planes that shared rows, and writes the cube's outputs in whole lines.
#[cube]
fn store_sums<F: Float>(
    output: &mut [F],
    sums: &Array<Pair<f32>>,
    first_weight: usize,
    weight_rows: usize,
    first_input: usize,
    input_rows: usize,
    #[comptime] tile: Tile,
) {
    let width = comptime![16 * tile.weights * tile.across];
    // Four more, so that the lanes of a store fall into different banks.
    let pitch = comptime![width + 4];
    let mut shared = Shared::<[f32]>::new_slice(comptime![tile.along * 8 * pitch]);
    let (lane, plane) = (UNIT_POS_X as usize, UNIT_POS_Y as usize);
    let own_row = plane / tile.across * 8 + 2 * (lane % 4);
    let own = own_row * pitch + plane % tile.across * comptime![16 * tile.weights] + lane / 4;
    let units = comptime![32 * tile.across * tile.along];
    #[unroll]
    for inputs in 0..tile.inputs {
        if comptime![inputs > 0] {
            sync_cube();
        }
        #[unroll]
        for row in 0..comptime![2 * tile.weights] {
            let pair = sums[comptime![row * tile.inputs + inputs]];
            shared[own + comptime![8 * row]] = pair.extract(0usize);
            shared[own + comptime![8 * row + pitch]] = pair.extract(1usize);
        }
        sync_cube();
        #[unroll]
        for turn in 0..comptime![(8 * width).div_ceil(units)] {
            let index = 32 * plane + lane + comptime![turn * units];
            let (row, col) = (index / width, index % width);
            let input_row = first_input + comptime![8 * inputs] + row;
            if row < 8 && input_row < input_rows && first_weight + col < weight_rows {
                let mut sum = 0.0f32;
                #[unroll]
                for part in 0..tile.along {
                    sum += shared[(row + comptime![8 * part]) * pitch + col];
                }
                output[input_row * weight_rows + first_weight + col] = F::cast_from(sum);
            }
        }
    }
}

/// A launch that the device and the format allow.
pub(super) struct Plan {
    pairing: Pairing,
    run: usize,
}

impl Plan {
    pub fn new(client: &Client, input: &Matrix, weight: &Packed<Handle>) -> Option<Self> {
        let (layout, dtype) = (&weight.layout, input.tensor.dtype);
        let format = layout.format();
        let half = if dtype == ElemType::Float(FloatKind::F16) { Half::F16 } else { Half::Bf16 };
        let pairing = Pairing { format, half };
        let (a_type, cd_type) = (pairing.dtype(), ElemType::Float(FloatKind::F32));
        let config = MmaConfig { a_type, b_type: a_type, cd_type, m: 16, n: 8, k: 16 };
        let is_exact = format.integer().is_some_and(|integer| integer.bits <= 8);
        // One wide row is no faster here, and would need a launch to split it.
        let pays = (dtype == a_type || input.rows > 1) && knob("MMA", 1) == 1;
        if !(is_exact && pays && client.features().matmul.mma.contains(&config)) {
            return None;
        }
        let longest = knob("MR", if format.bits() == 8 { 16 } else { 32 });
        let suits =
            |run: &usize| *run <= longest && *run >= format.run() && layout.keeps_together(4 * run);
        [64, 32, 16, 8].into_iter().find(suits).map(|run| Self { pairing, run })
    }

    fn tile(client: &Client, input_rows: usize, weight_rows: usize, spans: usize) -> Tile {
        let multiprocessors = client.properties().hardware.num_streaming_multiprocessors;
        let multiprocessors = multiprocessors.unwrap_or(64) as usize;
        let inputs = input_rows.div_ceil(8).next_power_of_two().min(4);
        let weights = if input_rows <= 8 { 1 } else { 2 };
        let planes = input_rows.div_ceil(8 * inputs) * weight_rows.div_ceil(16 * weights);
        let along = (16 * multiprocessors).div_ceil(planes).min(spans).next_power_of_two().min(8);
        Tile {
            weights: knob("MW", weights),
            inputs: knob("MI", inputs),
            across: knob("MA", 8 / along),
            along: knob("MK", along),
        }
    }

    pub fn launch(
        self,
        client: &Client,
        input: &Matrix,
        weight: &Packed<Handle>,
        output: &TensorHandle,
    ) {
        let Self { pairing, run } = self;
        let (rows, cols) = (weight.layout.rows(), weight.layout.cols());
        let spans = cols.div_ceil(4 * run);
        let tile = Self::tile(client, input.rows, rows, spans);
        let readable = input.tensor.dtype == pairing.dtype() && has_vectors(&input.tensor, 8);
        let bound = match readable && input.rows <= knob("MD", 4) {
            true => stage::in_place(input, cols),
            false => stage::staged(client, input, cols, run, pairing),
        };
        let input_tiles = input.rows.div_ceil(8 * tile.inputs);
        let cubes = input_tiles * rows.div_ceil(16 * tile.weights * tile.across);
        // SAFETY: the operands were checked against the layout, and the kernel clamps to their edges.
        unsafe {
            matmul_mma::launch_unchecked(
                client,
                CubeCount::new_1d(cubes as u32),
                CubeDim::new_2d(32, (tile.across * tile.along) as u32),
                weight::word_width(weight, run),
                bound,
                weight::bind(weight, run),
                bind_tensor(output),
                divisor(input_tiles),
                spans,
                tile,
                pairing,
                [output.dtype, pairing.dtype()],
            );
        }
    }
}
