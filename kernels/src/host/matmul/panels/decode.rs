//! Decoding a panel. Where it can, it transposes the words, which are fewer than the weights.

use std::{borrow::Cow, ops::Range};

use pulp::{Arch, Simd, WithSimd};

use crate::{
    Packed,
    format::{Format, bits::words_for},
    host::{
        elementwise::{read_qparams, tiling::GivenTile},
        runtime::memory::{Aligned, prefetch, prefetch_all},
        simd::{
            levels::{self, Levels, Plan, WithLevels, lane_codes},
            transpose::{VEC4, transpose},
        },
    },
};

/// The weights of a panel: half of a 32 KiB cache.
pub(super) const PANEL: usize = 4096;

/// Each column of its panels is `VECTORS` vectors.
pub(super) struct Decoder<'a, const VECTORS: usize> {
    weight: &'a Packed<&'a [u32]>,
    height: usize,
    source: Source<'a>,
}

enum Source<'a> {
    Words(Words<'a>),
    /// Whole rows are decoded first.
    Floats(Box<GivenTile<'a>>, Aligned),
}

struct Words<'a> {
    plan: Plan,
    /// From the first row on, with room for a panel's rows and four more words.
    codes: Cow<'a, [u32]>,
    qparams_by_rows: [Vec<f32>; 2],
    /// The scales and the zero points, transposed as the words are.
    qparams: [Aligned; 2],
    words: Aligned,
}

impl<'a, const VECTORS: usize> Decoder<'a, VECTORS> {
    pub fn new(arch: Arch, weight: &'a Packed<&'a [u32]>, height: usize) -> Self {
        let layout = &weight.layout;
        let columns = |count: usize| Aligned::new(count.next_multiple_of(VEC4) * height);
        let source = match Plan::new(arch, layout) {
            Some(plan) => Source::Words(Words {
                plan,
                codes: Cow::default(),
                qparams_by_rows: Default::default(),
                qparams: [layout.grid_cols(); 2].map(columns),
                // Fields that straddle words are read two words at a time.
                words: columns(words_for(PANEL / height, layout.format().bits()) + 1),
            }),
            None => {
                let tile = GivenTile::decoder(arch, weight.qparams());
                Source::Floats(Box::new(tile), Aligned::new(height * layout.cols() + VEC4))
            }
        };
        Self { weight, height, source }
    }

    /// Turns to these rows. The lanes that they do not fill may hold anything.
    #[inline(always)]
    pub fn begin<S: Simd>(&mut self, simd: S, rows: Range<usize>) {
        let (layout, codes) = (&self.weight.layout, self.weight.codes);
        let (row_words, grid_cols) = (layout.row_words(), layout.grid_cols());
        match &mut self.source {
            Source::Words(state) => {
                let room = self.height * row_words + VEC4;
                state.codes = codes[rows.start * row_words..].into();
                if state.codes.len() < room {
                    state.codes.to_mut().resize(room, 0);
                }
                read_qparams::following(self.weight, &rows).into_iter().for_each(prefetch_all);
                let spare = (self.height - rows.len()) * grid_cols + VEC4;
                let by_rows = read_qparams::of_rows(
                    state.plan.arch,
                    self.weight,
                    rows,
                    spare,
                    &mut state.qparams_by_rows,
                );
                let kinds = if layout.format().zero_point_bits() == 0 { 1 } else { 2 };
                for (by_rows, columns) in by_rows.into_iter().zip(&mut state.qparams).take(kinds) {
                    transpose::<S, _, VECTORS>(simd, by_rows, grid_cols, grid_cols, columns);
                }
            }
            Source::Floats(tile, floats) => {
                for (row, decoded) in rows.zip(floats.chunks_mut(layout.cols())) {
                    tile.decode_row(codes, row, decoded);
                }
            }
        }
    }

    /// Writes these columns, which start on a word, and may write more.
    #[inline(always)]
    pub fn decode<S: Simd>(&mut self, simd: S, cols: Range<usize>, panel: &mut Aligned) {
        let layout = &self.weight.layout;
        match &mut self.source {
            Source::Words(state) => {
                let (format, row_words) = (layout.format(), layout.row_words());
                let [first, count] =
                    [cols.start, cols.len()].map(|cols| words_for(cols, format.bits()));
                transpose::<S, _, VECTORS>(
                    simd,
                    &state.codes[first..],
                    row_words,
                    count,
                    &mut state.words,
                );
                let ahead = state.codes.as_ptr().wrapping_add(self.height * (row_words + first));
                simd.vectorize(Expand::<VECTORS> { from: state, format, cols, ahead, panel });
            }
            Source::Floats(_, floats) => {
                transpose::<S, _, VECTORS>(
                    simd,
                    &floats[cols.start..],
                    layout.cols(),
                    cols.len(),
                    panel,
                );
            }
        }
    }
}

/// Transposed words become weights.
struct Expand<'a, const VECTORS: usize> {
    from: &'a Words<'a>,
    format: Format,
    cols: Range<usize>,
    /// As many words of the next rows, to ask memory for.
    ahead: *const u32,
    panel: &'a mut Aligned,
}

impl<const VECTORS: usize> WithSimd for Expand<'_, VECTORS> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        levels::dispatch(simd, self.format, self);
    }
}

impl<const VECTORS: usize> WithLevels for Expand<'_, VECTORS> {
    #[inline(always)]
    fn with_levels<S: Simd, L: Levels>(self, simd: S, levels: L) {
        let Self { from, format, cols, ahead, panel } = self;
        let (per_lane, shared) = (lane_codes(L::BITS), from.plan.block_lanes_log2);
        let [scales, zero_points] =
            from.qparams.each_ref().map(Aligned::vectors::<S::f32s, VECTORS>);
        let words = from.words.vectors::<S::u32s, VECTORS>();
        let panel = panel.vectors_mut::<S::f32s, VECTORS>();
        let (middle, nothing) = (simd.splat_f32s(format.implied_zero()), simd.splat_f32s(-0.0));
        let chunks = panel[..cols.len().next_multiple_of(per_lane)].chunks_exact_mut(per_lane);
        for (chunk, columns) in chunks.enumerate() {
            let (block, bit) =
                ((cols.start / per_lane + chunk) >> shared, chunk * per_lane * L::BITS);
            prefetch(ahead.wrapping_byte_add(bit / 8 * VECTORS * S::F32_LANES));
            for vector in 0..VECTORS {
                let mut word = words[bit / 32][vector];
                if !L::BITS.is_power_of_two() {
                    let both = [word, words[bit / 32 + 1][vector]];
                    word = levels::joined(simd, both, simd.splat_u32s(bit as u32 % 32));
                }
                let (scale, zero_point) = (scales[block][vector], zero_points[block][vector]);
                let zero = if L::HAS_ZEROS { zero_point } else { middle };
                let offset = if format.has_offset() { zero_point } else { nothing };
                for (code, column) in columns.iter_mut().enumerate() {
                    let level = levels.levels(simd, word, (code * L::BITS) as u32, zero);
                    // Not fused, so that these are the very values that dequantizing gives.
                    column[vector] = simd.add_f32s(simd.mul_f32s(level, scale), offset);
                }
            }
        }
    }
}
