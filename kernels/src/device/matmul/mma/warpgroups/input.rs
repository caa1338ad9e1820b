//! A first launch, which writes the input as the very bytes that shared memory will hold.
//!
//! A tile's rows are in [panels](hopper), end to end along K. A K-tile has a column of 16 bytes for
//! each word of a chunk, with that word from each of its four chunks.
//!
//! An f32 input becomes f16, which has the precision of TF32. Each row is first
//! multiplied by the power of two that brings its largest value near the largest f16. [Bytes](bytes)
//! get their row's scale in its place.

use cubecl::{calculate_cube_count_elemwise, prelude::*, server::Handle};

use super::bytes;
use crate::device::{
    hopper,
    io::{
        codec::Codec,
        floats::power_over,
        input::{Input, Matrix},
        registers::{UVec4, Vec4},
    },
    launch::{
        operand::{bind, bind_words, new_words},
        teams::team_max,
    },
    matmul::{
        mma::{
            kernel::Kernel,
            pairs::{Pair, first_of},
        },
        rounding::{raised, row_qparams, unless_spoiled},
        routes::{Routes, RoutesLaunch},
    },
};

/// The pieces that a unit has in flight.
fn turns(kernel: Kernel) -> usize {
    8 / kernel.word_cols()
}

/// The pieces of a row in the order in which units take them: four neighbours have the same piece of a
/// K-tile's four chunks.
#[cube]
fn load_piece<F: Float, N: Size>(
    input: &Input<F, N>,
    row: usize,
    index: usize,
    #[comptime] kernel: Kernel,
) -> Sequence<Vec4> {
    let (pieces, vec4s) =
        (comptime![kernel.chunk.cols / kernel.piece_cols()], comptime![kernel.piece_cols() / 4]);
    let chunk = index / comptime![4 * pieces] * 4 + index % 4;
    let mut values = Sequence::<Vec4>::new();
    #[unroll]
    for i in 0..vec4s {
        values.push(input.floats(row, (chunk * pieces + index / 4 % pieces) * vec4s + i));
    }
    values
}

/// Transposes the 4 by 4 words of four neighbouring units.
#[cube]
fn transposed(words: UVec4) -> UVec4 {
    let mut words = words;
    #[unroll]
    for i in 0..4usize {
        let bit = comptime![1usize << (i / 2)];
        let low = comptime![i % 2 * (3 - bit)];
        let (first, second) = (words.extract(low), words.extract(comptime![low + bit]));
        let is_low = UNIT_POS_X as usize & bit == 0;
        let traded = plane_shuffle_xor(select(is_low, second, first), comptime![bit as u32]);
        words.insert(low, select(is_low, first, traded));
        words.insert(comptime![low + bit], select(is_low, traded, second));
    }
    words
}

/// A cube takes a row of a tile. Spare rows stay unwritten, as only spare outputs come from them.
#[cube(launch_unchecked)]
fn write_panels<F: Float, N: Size, A: Float>(
    input: &Input<F, N>,
    routes: &Routes,
    panels: &mut [UVec4],
    factors: &mut [f32],
    pieces: usize,
    places: usize,
    #[comptime] units: usize,
    #[comptime] prescales: bool,
    #[comptime] kernel: Kernel,
    #[define(F, A)] _types: [ElemType; 2],
) {
    let (rows, turns) = (comptime![kernel.tile.input_rows()], comptime![turns(kernel)]);
    let groups = comptime![kernel.piece_cols() / kernel.word_cols() / 4];
    let place = CUBE_POS.min(places - 1);
    let (tile, row) = (place / rows, place % rows);
    if routes.output_row(tile, row) >= routes.rows {
        terminate!();
    }
    let (input_row, unit) = (routes.input_row(tile, row), UNIT_POS_X as usize);
    let rounds = pieces.div_ceil(comptime![turns * units]);
    let mut peak = 0u32;
    if prescales {
        for round in 0..rounds {
            #[unroll]
            for turn in 0..turns {
                let index = ((round * turns + turn) * units + unit).min(pieces - 1);
                let values = load_piece(input, input_row, index, kernel);
                #[unroll]
                for i in 0..values.len() {
                    peak = raised(peak, values[i]);
                }
            }
        }
        peak = team_max::<u32>(peak, units);
        if unit == 0 {
            factors[place] = factor(peak, kernel);
        }
    }
    for round in 0..rounds {
        let first = round * comptime![turns * units] + unit;
        let mut loaded = Sequence::<Sequence<Vec4>>::new();
        #[unroll]
        for turn in 0..turns {
            let index = (first + comptime![turn * units]).min(pieces - 1);
            loaded.push(load_piece(input, input_row, index, kernel));
        }
        #[unroll]
        for i in 0..comptime![turns * groups] {
            let (turn, group) = (comptime![i / groups], comptime![i % groups]);
            let words = if comptime![kernel.bytes.is_some()] {
                byte_words(loaded.index(turn), peak, kernel)
            } else {
                pair_words::<A>(loaded.index(turn), peak, group, prescales, kernel)
            };
            let (index, words) = (first + comptime![turn * units], transposed(words));
            if index < pieces {
                let col = index / 4 * comptime![4 * groups] + comptime![4 * group] + index % 4;
                panels[tile * pieces * comptime![groups * rows] + hopper::place(row, col, rows)] =
                    words;
            }
        }
    }
}

/// `peak` is the bits of the row's largest magnitude.
#[cube]
fn prescale(peak: u32) -> f32 {
    power_over(14i32, f32::from_bits(peak)).min(comptime![2f32.powi(126)])
}

/// What a row's sums are to be multiplied by.
#[cube]
fn factor(peak: u32, #[comptime] kernel: Kernel) -> f32 {
    if comptime![kernel.bytes.is_some()] {
        let scale = row_qparams(peak, comptime![kernel.bytes.unwrap()]).at(0usize).scale;
        unless_spoiled(scale * comptime![bytes::unit_level(kernel).recip()], peak)
    } else {
        power_over(0i32, prescale(peak))
    }
}

/// A group of four words of a piece.
#[cube]
fn pair_words<A: Float>(
    piece: &Sequence<Vec4>,
    peak: u32,
    #[comptime] group: usize,
    #[comptime] prescales: bool,
    #[comptime] kernel: Kernel,
) -> UVec4 {
    let gap = comptime![kernel.pairing.gap()];
    let mut words = UVec4::empty();
    #[unroll]
    for word in 0..4usize {
        let mut both = Pair::<f32>::empty();
        #[unroll]
        for component in 0..2usize {
            let at = comptime![first_of(4 * group + word, gap) + component * gap];
            both.insert(component, piece[comptime![at / 4]].extract(comptime![at % 4]));
        }
        if prescales {
            both *= Pair::<f32>::new(prescale(peak));
        }
        words.insert(word, u32::reinterpret(Pair::<A>::cast_from(both)));
    }
    words
}

#[cube]
fn byte_words(piece: &Sequence<Vec4>, peak: u32, #[comptime] kernel: Kernel) -> UVec4 {
    let format = comptime![kernel.bytes.unwrap()];
    let (codec, qparams) = (Codec::new(format), row_qparams(peak, format));
    let mut words = UVec4::empty();
    #[unroll]
    for word in 0..4usize {
        let mut values = Vec4::empty();
        #[unroll]
        for byte in 0..4usize {
            let at = comptime![bytes::column(word, byte, kernel)];
            values.insert(byte, piece[comptime![at / 4]].extract(comptime![at % 4]));
        }
        words.insert(word, bytes::input_word(&codec, values, &qparams));
    }
    words
}

pub(super) struct Prepared {
    pub panels: Handle,
    /// For each row of each tile, what takes its prescale back out of its sums.
    pub factors: Option<Handle>,
}

/// `cols` is how many columns the matmul will ask for.
pub(super) fn prepare(
    client: &Client,
    input: &Matrix,
    routes: RoutesLaunch,
    tiles: usize,
    cols: usize,
    kernel: Kernel,
) -> Prepared {
    let (places, dtype) = (tiles * kernel.tile.input_rows(), input.tensor.dtype);
    let prescales = dtype != kernel.pairing.dtype() || kernel.bytes.is_some();
    let (panels, factors) =
        (new_words(client, places * cols / kernel.word_cols()), new_words(client, places));
    let (pieces, width) = (cols / kernel.piece_cols(), input.width(4));
    let units = if pieces > 64 * turns(kernel) { 256 } else { 64 };
    let dim = CubeDim::new_1d(units as u32);
    // SAFETY: each cube writes one row of the panels, and the input keeps to its edges.
    unsafe {
        write_panels::launch_unchecked(
            client,
            calculate_cube_count_elemwise(client, places * units, dim),
            dim,
            width,
            input.bind(width, cols),
            routes,
            bind(&panels, 4),
            bind_words(&factors),
            pieces,
            places,
            units,
            prescales,
            kernel,
            [dtype, kernel.pairing.dtype()],
        );
    }
    Prepared { panels, factors: prescales.then_some(factors) }
}
