//! A panel of the weight as bytes, with one of its rows in each lane.

use std::{borrow::Cow, ops::Range};

use bytemuck::{cast_slice, cast_slice_mut};
use pulp::Arch;

use super::{
    codes::{Plan, Unpacker},
    input::{BLOCK, round},
    isa::{Isa, Words},
};
use crate::{
    Packed,
    host::{
        elementwise::{read_qparams, tiling::GivenTile},
        runtime::memory::{Aligned, prefetch_all},
        simd::{
            lanes::store,
            transpose::{VEC4, transpose},
        },
    },
};

/// The vectors of weight rows in a panel.
pub(super) const VECTORS: usize = 2;
/// The columns that are unpacked at a time. They fill half of a 32 KiB cache with AVX-512.
pub(super) const K_TILE: usize = 512;

pub(super) struct Panel<'a> {
    arch: Arch,
    weight: &'a Packed<&'a [u32]>,
    height: usize,
    /// It is set if the weight has no [`Plan`] of its own, and is rounded to int8 as the input is.
    decoder: Option<GivenTile<'a>>,
    /// The rows' words, `stride` apart, in which no code straddles bytes.
    words: Cow<'a, [u32]>,
    stride: usize,
    qparams_by_rows: [Vec<f32>; 2],
    transposed_words: Aligned,
    /// A column of [`VECTORS`] for each block.
    pub scales: Aligned,
    pub offsets: Option<Aligned>,
    /// A column of [`VECTORS`] for each four inputs of a K-tile.
    pub bytes: Aligned,
}

impl<'a> Panel<'a> {
    pub fn new<I: Isa>(arch: Arch, weight: &'a Packed<&'a [u32]>) -> Self {
        let (layout, height) = (&weight.layout, VECTORS * I::LANES);
        let columns = |count: usize| Aligned::new((count + 1).next_multiple_of(VEC4) * height);
        let decoder =
            Plan::new::<I>(layout).is_none().then(|| GivenTile::decoder(arch, weight.qparams()));
        let has_offsets = decoder.is_none() && layout.format().zero_point_bits() > 0;
        Self {
            scales: columns(if decoder.is_some() {
                layout.cols().div_ceil(BLOCK)
            } else {
                layout.grid_cols()
            }),
            offsets: has_offsets.then(|| columns(layout.grid_cols())),
            transposed_words: columns(K_TILE / 4),
            bytes: columns(K_TILE / 4),
            words: Cow::default(),
            stride: 0,
            qparams_by_rows: Default::default(),
            arch,
            weight,
            height,
            decoder,
        }
    }

    /// Turns to these rows. The lanes that they do not fill may hold anything.
    #[inline(always)]
    pub fn begin<I: Isa, const BITS: usize, const FULL: bool>(
        &mut self,
        unpacker: Unpacker<I, BITS, FULL>,
        plan: &Plan,
        rows: Range<usize>,
    ) {
        let (simd, layout) = (unpacker.isa.simd(), &self.weight.layout);
        if BITS == 8 && self.decoder.is_some() {
            return self.round_again(unpacker.isa, rows);
        }
        let (row_words, grid_cols) = (layout.row_words(), layout.grid_cols());
        // What is read past a row's end meets an input of zero.
        let room = self.height * row_words + I::LANES + BLOCK / 4;
        let mut packed = Cow::from(&self.weight.codes[rows.start * row_words..]);
        if packed.len() < room {
            packed.to_mut().resize(room, 0);
        }
        if BITS.is_power_of_two() {
            (self.words, self.stride) = (packed, row_words);
        } else {
            let (vector_bytes, cols) = (Unpacker::<I, BITS, FULL>::BYTES, layout.cols());
            self.stride = cols.div_ceil(4).next_multiple_of(I::LANES.max(BLOCK / 4));
            self.words.to_mut().resize(self.height * self.stride, 0);
            for (row, words) in self.words.to_mut().chunks_mut(self.stride).enumerate() {
                let bytes: &[u8] = cast_slice(&packed[row * row_words..]);
                for (at, words) in words.chunks_exact_mut(I::LANES).enumerate() {
                    store(unpacker.load(&bytes[at * vector_bytes..]), words);
                }
            }
        }
        read_qparams::following(self.weight, &rows).into_iter().for_each(prefetch_all);
        let spare = (self.height - rows.len()) * grid_cols + VEC4;
        let [scales, offsets] =
            read_qparams::of_rows(self.arch, self.weight, rows, spare, &mut self.qparams_by_rows);
        transpose::<_, _, VECTORS>(simd, scales, grid_cols, grid_cols, &mut self.scales);
        if let Some(columns) = &mut self.offsets {
            plan.to_offsets(layout.format(), scales, offsets);
            transpose::<_, _, VECTORS>(simd, offsets, grid_cols, grid_cols, columns);
        }
    }

    #[inline(always)]
    fn round_again<I: Isa>(&mut self, isa: I, rows: Range<usize>) {
        let (Some(decoder), cols) = (&mut self.decoder, self.weight.layout.cols()) else { return };
        let ([scales, decoded], blocks) = (&mut self.qparams_by_rows, cols.div_ceil(BLOCK));
        self.stride = blocks * BLOCK / 4;
        self.words.to_mut().resize(self.height * self.stride, 0);
        scales.resize(self.height * blocks + VEC4, 0.0);
        decoded.resize(cols, 0.0);
        let mut places =
            cast_slice_mut::<_, [u8; BLOCK]>(self.words.to_mut()).iter_mut().zip(&mut *scales);
        for row in rows {
            decoder.decode_row(self.weight.codes, row, decoded);
            for (values, (bytes, place)) in decoded.chunks(BLOCK).zip(&mut places) {
                let (codes, scale) = round(isa.simd(), values);
                for at in 0..BLOCK {
                    bytes[at] = codes[at] as u8 ^ 0x80;
                }
                *place = scale;
            }
        }
        transpose::<_, _, VECTORS>(isa.simd(), scales, blocks, blocks, &mut self.scales);
    }

    /// Fills `bytes` for whole blocks of columns.
    #[inline(always)]
    pub fn unpack<I: Isa, const BITS: usize, const FULL: bool>(
        &mut self,
        unpacker: Unpacker<I, BITS, FULL>,
        cols: Range<usize>,
    ) {
        let groups = Unpacker::<I, BITS, FULL>::GROUPS;
        let [first, count] = [cols.start, cols.len()].map(|cols| cols / 4 / groups);
        // The same share of the next panel's words.
        let next = self.words.get(self.height * (self.stride + first)..).unwrap_or_default();
        prefetch_all(&next[..next.len().min(self.height * count)]);
        let words = &self.words[first..];
        transpose::<_, _, VECTORS>(
            unpacker.isa.simd(),
            words,
            self.stride,
            count,
            &mut self.transposed_words,
        );
        let columns = self.bytes.vectors_mut::<Words<I>, VECTORS>().chunks_exact_mut(groups);
        for (words, columns) in
            self.transposed_words.vectors::<Words<I>, VECTORS>()[..count].iter().zip(columns)
        {
            for (group, column) in columns.iter_mut().enumerate() {
                for (bytes, &words) in column.iter_mut().zip(words) {
                    *bytes = unpacker.group(words, group);
                }
            }
        }
    }
}
