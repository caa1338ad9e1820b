//! A first launch, which writes the input as the very bytes that shared memory will hold.
//!
//! A tile's rows are in [panels](hopper), end to end along K. A K-tile has a column of 16 bytes for
//! each pair of a chunk, with that pair from each of its four chunks.
//!
//! An f32 input becomes f16, which has the precision of TF32. Each row is first
//! multiplied by the power of two that brings its largest value near the largest f16.

use cubecl::{calculate_cube_count_elemwise, prelude::*, server::Handle};

use crate::device::{
    hopper,
    io::{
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
        routes::{Routes, RoutesLaunch},
    },
};

/// The pieces that a unit has in flight.
const TURNS: usize = 4;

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
    let (rows, pairs) = (comptime![kernel.tile.input_rows()], comptime![kernel.piece_cols() / 2]);
    let place = CUBE_POS.min(places - 1);
    let (tile, row) = (place / rows, place % rows);
    if routes.output_row(tile, row) >= routes.rows {
        terminate!();
    }
    let (input_row, unit) = (routes.input_row(tile, row), UNIT_POS_X as usize);
    let rounds = pieces.div_ceil(comptime![TURNS * units]);
    let mut prescale = 1.0f32;
    if prescales {
        let mut sizes = Vec4::new(0.0f32);
        for round in 0..rounds {
            #[unroll]
            for turn in 0..TURNS {
                let index = ((round * TURNS + turn) * units + unit).min(pieces - 1);
                let values = load_piece(input, input_row, index, kernel);
                #[unroll]
                for i in 0..values.len() {
                    sizes = sizes.max(values[i].abs());
                }
            }
        }
        let size = sizes
            .extract(0usize)
            .max(sizes.extract(1usize))
            .max(sizes.extract(2usize).max(sizes.extract(3usize)));
        prescale = power_over(14i32, team_max::<f32>(size, units)).min(comptime![2f32.powi(126)]);
        if unit == 0 {
            factors[place] = power_over(0i32, prescale);
        }
    }
    let gap = comptime![kernel.pairing.gap()];
    for round in 0..rounds {
        let first = round * comptime![TURNS * units] + unit;
        let mut loaded = Sequence::<Sequence<Vec4>>::new();
        #[unroll]
        for turn in 0..TURNS {
            loaded.push(load_piece(
                input,
                input_row,
                (first + comptime![turn * units]).min(pieces - 1),
                kernel,
            ));
        }
        #[unroll]
        for i in 0..comptime![TURNS * pairs / 4] {
            let (turn, group) = (comptime![i / (pairs / 4)], comptime![i % (pairs / 4)]);
            let mut words = UVec4::empty();
            #[unroll]
            for word in 0..4usize {
                let mut both = Pair::<f32>::empty();
                #[unroll]
                for component in 0..2usize {
                    let at = comptime![first_of(4 * group + word, gap) + component * gap];
                    both.insert(
                        component,
                        loaded.index(turn)[comptime![at / 4]].extract(comptime![at % 4]),
                    );
                }
                if prescales {
                    both *= Pair::<f32>::new(prescale);
                }
                words.insert(word, u32::reinterpret(Pair::<A>::cast_from(both)));
            }
            let (index, words) = (first + comptime![turn * units], transposed(words));
            if index < pieces {
                let col = index / 4 * pairs + comptime![4 * group] + index % 4;
                panels
                    [tile * pieces * comptime![pairs / 4 * rows] + hopper::place(row, col, rows)] =
                    words;
            }
        }
    }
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
    let prescales = dtype != kernel.pairing.dtype();
    let (panels, factors) = (new_words(client, places * cols / 2), new_words(client, places));
    let (pieces, width) = (cols / kernel.piece_cols(), input.width(4));
    let units = if pieces > 64 * TURNS { 256 } else { 64 };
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
