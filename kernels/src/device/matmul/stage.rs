//! The input of the tensor-core matmul, as each lane needs it.
//!
//! A 16-bit input of a few rows is read where it lies. Any other is first copied into the order of
//! the lanes, so that every later load is one coalesced vector:
//!
//! ```text
//! [tile of 8 rows][span][part][vector of the run][lane] -> 4 pairs
//! ```
//!
//! An `f32` input has two parts, bf16 values whose sum is within 2^-16 of it.

use cubecl::{prelude::*, server::Handle};

use super::{
    Matrix,
    pairs::{Pair, Pairing, first_of},
};
use crate::{
    device::{
        floats::load_quad,
        geometry::{Divisor, Place, divisor},
        operand::{bind_tensor, bind_words, new_words, quad_width},
        spread::{Dispatch, Spread, dispatch},
    },
    element::{Fields, Quad},
};

#[derive(CubeLaunch, CubeType)]
pub(super) struct Input {
    vectors: Box<[Fields]>,
    pub rows: usize,
    /// Vectors from one row to the next; when staged, from one tile to the next.
    stride: usize,
    /// The vectors in a row; when staged, the tiles.
    limit: usize,
    #[cube(comptime)]
    staged: bool,
    #[cube(comptime)]
    pub parts: usize,
}

#[cube]
impl Input {
    /// Appends this lane's pairs of one span of a tile, part after part.
    pub fn load(
        &self,
        tile: usize,
        span: usize,
        pairs: &mut Sequence<u32>,
        #[comptime] run: usize,
        #[comptime] gap: usize,
    ) {
        let lane = UNIT_POS_X as usize;
        let count = comptime![self.parts * run / 8];
        if comptime![self.staged] {
            let first =
                tile.min(self.limit - 1) * self.stride + span * comptime![32 * count] + lane;
            #[unroll]
            for i in 0..count {
                let vector = self.vectors[first + comptime![32 * i]];
                #[unroll]
                for word in 0..4usize {
                    pairs.push(vector.extract(word));
                }
            }
        } else {
            let start = (8 * tile + lane / 4).min(self.rows - 1) * self.stride;
            let mut vectors = Sequence::<Fields>::new();
            #[unroll]
            for i in 0..count {
                let index = (4 * span + lane % 4) * count + i;
                let mut vector = Fields::new(0u32);
                if index < self.limit {
                    vector = self.vectors[start + index];
                }
                vectors.push(vector);
            }
            #[unroll]
            for pair in 0..comptime![run / 2] {
                let first = comptime![first_of(pair, gap)];
                let low = half_word(&vectors, first);
                pairs.push(low | (half_word(&vectors, comptime![first + gap]) << 16));
            }
        }
    }
}

#[cube]
fn half_word(vectors: &Sequence<Fields>, #[comptime] index: usize) -> u32 {
    let word = vectors[comptime![index / 8]].extract(comptime![index / 2 % 4]);
    (word >> comptime![16 * (index % 2) as u32]) & 0xffff
}

#[derive(CubeLaunch, CubeType)]
struct Source {
    rows: usize,
    cols: usize,
    row_stride: usize,
    col_stride: usize,
    spans: Divisor,
}

#[cube(launch_unchecked)]
fn stage_input<F: Float, N: Size, A: Float>(
    input: &[Vector<F, N>],
    staged: &mut [Fields],
    source: Source,
    spread: Spread,
    #[comptime] run: usize,
    #[comptime] gap: usize,
    #[comptime] parts: usize,
    #[define(F, A)] _types: [ElemType; 2],
) {
    let vectors = comptime![run / 8];
    let unit = spread.item_or_last(0usize, 0usize);
    let (lane, vector, group) = (unit % 32, unit / 32 % vectors, unit / comptime![32 * vectors]);
    let (tile, span) = source.spans.div_mod(group);
    let row = (8 * tile + lane / 4).min(source.rows - 1);
    let col =
        (4 * span + lane % 4) * run + 4 * vector / gap * comptime![2 * gap] + 4 * vector % gap;

    // Four pairs always come from two quads.
    let place = Place { row, offset: row * source.row_stride, col, end: source.cols };
    let mut quads = Sequence::<Quad>::new();
    quads.push(load_quad(input, place, source.col_stride, 0usize));
    quads.push(load_quad(input, place, source.col_stride, comptime![gap.div_ceil(4)]));
    let near = comptime![gap.min(4)];
    #[unroll]
    for part in 0..parts {
        let mut words = Fields::empty();
        #[unroll]
        for pair in 0..4usize {
            let mut values = Pair::<f32>::empty();
            #[unroll]
            for side in 0..2usize {
                let index = comptime![first_of(pair, near) + side * near];
                let value = quads[comptime![index / 4]].extract(comptime![index % 4]);
                values.insert(side, part_of(value, part, parts));
            }
            words.insert(pair, u32::reinterpret(Pair::<A>::cast_from(values)));
        }
        staged[((group * parts + part) * vectors + vector) * 32 + lane] = words;
    }
}

#[cube]
fn part_of(value: f32, #[comptime] part: usize, #[comptime] parts: usize) -> f32 {
    // Cut, not rounded, so that the largest floats stay finite.
    let high = f32::reinterpret(u32::reinterpret(value) & 0xffff_0000u32);
    if comptime![parts == 1] {
        value
    } else if comptime![part == 0] {
        high
    } else {
        select(value == high, 0.0f32, value - high)
    }
}

pub(super) fn in_place(input: &Matrix, cols: usize) -> InputLaunch {
    let Matrix { tensor, rows, row_stride, .. } = input;
    InputLaunch::new(bind_words(&tensor.handle), *rows, row_stride / 8, cols / 8, false, 1)
}

pub(super) fn staged(
    client: &Client,
    input: &Matrix,
    cols: usize,
    run: usize,
    pairing: Pairing,
) -> InputLaunch {
    let Matrix { tensor, rows, row_stride, col_stride } = input;
    let parts = if tensor.dtype == pairing.dtype() { 1 } else { 2 };
    let (tiles, spans) = (rows.div_ceil(8), cols.div_ceil(4 * run));
    let tile_vectors = spans * 4 * run;
    let buffer: Handle = new_words(client, 4 * tiles * tile_vectors * parts);
    let Dispatch { cubes, units, spread } = dispatch(client, tiles * tile_vectors, 1);
    // SAFETY: the input was checked, and the buffer has a vector for each unit and part.
    unsafe {
        stage_input::launch_unchecked(
            client,
            cubes,
            units,
            quad_width(tensor),
            bind_tensor(tensor),
            bind_words(&buffer),
            SourceLaunch::new(*rows, cols, *row_stride, *col_stride, divisor(spans)),
            spread,
            run,
            pairing.gap(),
            parts,
            [tensor.dtype, pairing.dtype()],
        );
    }
    InputLaunch::new(bind_words(&buffer), *rows, tile_vectors * parts, tiles, true, parts)
}
