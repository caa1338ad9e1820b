//! Decoding a panel. Where it can, it transposes the words, which are fewer than the weights.

use std::{borrow::Cow, ops::Range};

use pulp::{Arch, Simd, WithSimd};

use super::{PANEL, transpose::{QUAD, transpose}};
use crate::{Packed, format::{bits::words_for, Format}, host::{simd::levels::{self, Levels, Plan, WithLevels, lane_codes}, runtime::memory::{Aligned, prefetch}, elementwise::{read_qparams, tile::Uses, tiling::{SteppedTile, Tiling}}}};

/// Each column of its panels is `VECTORS` vectors.
pub(super) struct Decoder<'a, const VECTORS: usize> {
    weight: &'a Packed<&'a [u32]>,
    height: usize,
    way: Way<'a>,
}

enum Way<'a> {
    Words(Words<'a>),
    /// Whole rows are decoded first.
    Floats(Box<SteppedTile<'a>>, Aligned),
}

struct Words<'a> {
    plan: Plan,
    /// From the first row on, with room for a panel's rows and a quad.
    codes: Cow<'a, [u32]>,
    steps_by_rows: [Vec<f32>; 2],
    /// The scales and the zero points, transposed as the words are.
    steps: [Aligned; 2],
    words: Aligned,
}

impl<'a, const VECTORS: usize> Decoder<'a, VECTORS> {
    pub fn new(arch: Arch, weight: &'a Packed<&'a [u32]>, height: usize) -> Self {
        let layout = &weight.layout;
        let columns = |count: usize| Aligned::new(count.next_multiple_of(QUAD) * height);
        let way = match Plan::new(arch, layout) {
            Some(plan) => Way::Words(Words {
                plan,
                codes: Cow::default(),
                steps_by_rows: Default::default(),
                steps: [layout.grid_cols(); 2].map(columns),
                // Fields that straddle words are read two words at a time.
                words: columns(words_for(PANEL / height, layout.format().bits()) + 1),
            }),
            None => {
                let tiling = Tiling::for_uses(layout, Uses::DECODING);
                let tile = SteppedTile::new(arch, tiling, weight.qparams(), Uses::DECODING);
                Way::Floats(Box::new(tile), Aligned::new(height * layout.cols() + QUAD))
            }
        };
        Self { weight, height, way }
    }

    /// Turns to these rows. The lanes that they do not fill may hold anything.
    #[inline(always)]
    pub fn begin<S: Simd>(&mut self, simd: S, rows: Range<usize>) {
        let (layout, codes) = (&self.weight.layout, self.weight.codes);
        let (row_words, grid_cols) = (layout.row_words(), layout.grid_cols());
        match &mut self.way {
            Way::Words(own) => {
                let room = self.height * row_words + QUAD;
                own.codes = codes[rows.start * row_words..].into();
                if own.codes.len() < room {
                    own.codes.to_mut().resize(room, 0);
                }
                let spare = (self.height - rows.len()) * grid_cols + QUAD;
                let by_rows =
                    read_qparams::of_rows(own.plan.arch, self.weight, rows, spare, &mut own.steps_by_rows);
                let kinds = if layout.format().zero_point_bits() == 0 { 1 } else { 2 };
                for (by_rows, columns) in by_rows.into_iter().zip(&mut own.steps).take(kinds) {
                    transpose::<S, _, VECTORS>(simd, by_rows, grid_cols, grid_cols, columns);
                }
            }
            Way::Floats(tile, floats) => {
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
        match &mut self.way {
            Way::Words(own) => {
                let (format, row_words) = (layout.format(), layout.row_words());
                let [first, count] =
                    [cols.start, cols.len()].map(|cols| words_for(cols, format.bits()));
                transpose::<S, _, VECTORS>(
                    simd,
                    &own.codes[first..],
                    row_words,
                    count,
                    &mut own.words,
                );
                let ahead = own.codes.as_ptr().wrapping_add(self.height * (row_words + first));
                simd.vectorize(Expand::<VECTORS> { from: own, format, cols, ahead, panel });
            }
            Way::Floats(_, floats) => {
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
        let (fields, shared) = (lane_codes(L::BITS), from.plan.block_lanes_log2);
        let [scales, zero_points] = from.steps.each_ref().map(Aligned::vectors::<S::f32s, VECTORS>);
        let words = from.words.vectors::<S::u32s, VECTORS>();
        let panel = panel.vectors_mut::<S::f32s, VECTORS>();
        let (middle, nothing) = (simd.splat_f32s(format.implied_zero()), simd.splat_f32s(-0.0));
        let runs = panel[..cols.len().next_multiple_of(fields)].chunks_exact_mut(fields);
        for (run, columns) in runs.enumerate() {
            let (block, bit) = ((cols.start / fields + run) >> shared, run * fields * L::BITS);
            prefetch(ahead.wrapping_byte_add(bit / 8 * VECTORS * S::F32_LANES));
            for vector in 0..VECTORS {
                let mut own = words[bit / 32][vector];
                if !L::BITS.is_power_of_two() {
                    let both = [own, words[bit / 32 + 1][vector]];
                    own = levels::joined(simd, both, simd.splat_u32s(bit as u32 % 32));
                }
                let (scale, zero_point) = (scales[block][vector], zero_points[block][vector]);
                let (zero, offset) =
                    if L::HAS_ZEROS { (zero_point, nothing) } else { (middle, zero_point) };
                for (field, column) in columns.iter_mut().enumerate() {
                    let level = levels.levels(simd, own, (field * L::BITS) as u32, zero);
                    column[vector] = simd.mul_add_e_f32s(level, scale, offset);
                }
            }
        }
    }
}
