//! Rounding values to integer codes.

use bytemuck::cast;
use pulp::Simd;

use super::{
    lanes::{Every, Line, MAX_LANES, clamp_numbers, line_of, load, store},
    memory::{Ahead, Outlet},
    narrow::{nearest_bytes, nearest_crumbs, nearest_nibbles},
};
use crate::{element::Integer, exact::ROUNDER, format::Format};

/// Between these scales no remainder that matters is subnormal, and nothing overflows.
const TAME: (f32, f32) = (1e-20, 1e20);
/// A value this many steps past the last code still rounds to it.
const SLACK: f32 = 0.4999;

/// What dividing by the scales of up to `N` blocks takes. Its vectors are aligned, as storing one
/// across two pages takes as long as rounding several blocks.
#[repr(C, align(64))]
pub(super) struct Divisors<const N: usize> {
    scales: [f32; N],
    inverses: [f32; N],
    /// What the inverses lack.
    lacks: [f32; N],
    /// The values at which the codes saturate.
    lows: [f32; N],
    highs: [f32; N],
    /// The field that stands for zero, in each of four bytes.
    zeros: [u32; N],
    integer: Integer,
    /// Whether the scales have at most 11 significant bits.
    are_short: bool,
    /// Whether a value may lie past the codes.
    clamps: bool,
}

impl<const N: usize> Divisors<N> {
    #[inline(always)]
    pub fn new(format: Format) -> Option<Self> {
        let are_short = format.scale_bits() <= 16 && format.outer_bits() == 0;
        let [scales, inverses, lacks, lows, highs] = [[0.0; _]; 5];
        let integer = format.integer()?;
        Some(Self {
            integer,
            are_short,
            clamps: true,
            scales,
            inverses,
            lacks,
            lows,
            highs,
            zeros: [0; _],
        })
    }

    /// Says whether it can divide by the first `count` scales. The lows and highs of the blocks,
    /// if known, may show that no value saturates.
    #[inline(always)]
    pub fn set<S: Simd>(
        &mut self,
        simd: S,
        [scales, origins]: [&[f32]; 2],
        count: usize,
        ranges: Option<[&[f32]; 2]>,
    ) -> bool {
        let [one, slack] = [simd.splat_f32s(1.0), simd.splat_f32s(SLACK)];
        let bottom = simd.splat_f32s(self.integer.bottom as f32);
        let top = simd.splat_f32s(self.integer.top as f32);
        let (mut are_tame, mut are_within) = (Every::new(simd), Every::new(simd));
        for at in (0..count).step_by(S::F32_LANES) {
            let (scale, origin) = (load(&scales[at..]), load(&origins[at..]));
            let (inverse, negated) = (simd.div_f32s(one, scale), simd.neg_f32s(scale));
            let lacking = simd.mul_f32s(simd.mul_add_f32s(negated, inverse, one), inverse);
            let low = simd.mul_f32s(simd.sub_f32s(bottom, origin), scale);
            let high = simd.mul_f32s(simd.sub_f32s(top, origin), scale);
            store(scale, &mut self.scales[at..]);
            store(inverse, &mut self.inverses[at..]);
            store(lacking, &mut self.lacks[at..]);
            // A mantissa counts the origin.
            let counted = cast(simd.add_f32s(origin, simd.splat_f32s(ROUNDER)));
            let zero = simd.and_u32s(counted, simd.splat_u32s(0xff));
            store(simd.mul_u32s(zero, simd.splat_u32s(0x0101_0101)), &mut self.zeros[at..]);
            store(low, &mut self.lows[at..]);
            store(high, &mut self.highs[at..]);

            let tame = [simd.splat_f32s(TAME.0), simd.splat_f32s(TAME.1)];
            are_tame.add(count - at, lie_within(simd, [scale; 2], tame));
            if let Some([lows, highs]) = ranges {
                let reach = [load(&lows[at..]), load(&highs[at..])];
                let bounds =
                    [simd.mul_add_f32s(negated, slack, low), simd.mul_add_f32s(scale, slack, high)];
                are_within.add(count - at, lie_within(simd, reach, bounds));
            }
        }
        self.clamps = ranges.is_none() || !are_within.holds();
        are_tame.holds()
    }

    #[inline(always)]
    fn of<S: Simd, const IS_SHORT: bool, const CLAMPS: bool>(
        &self,
        simd: S,
        block: usize,
    ) -> Divisor<S, IS_SHORT, CLAMPS> {
        Divisor {
            scale: simd.splat_f32s(self.scales[block]),
            inverse: simd.splat_f32s(self.inverses[block]),
            lack: simd.splat_f32s(self.lacks[block]),
            bounds: [simd.splat_f32s(self.lows[block]), simd.splat_f32s(self.highs[block])],
        }
    }
}

#[inline(always)]
fn lie_within<S: Simd>(simd: S, ranges: [S::f32s; 2], bounds: [S::f32s; 2]) -> S::m32s {
    simd.and_m32s(
        simd.less_than_or_equal_f32s(bounds[0], ranges[0]),
        simd.less_than_or_equal_f32s(ranges[1], bounds[1]),
    )
}

/// One block's [`Divisors`], in every lane.
struct Divisor<S: Simd, const IS_SHORT: bool, const CLAMPS: bool> {
    scale: S::f32s,
    inverse: S::f32s,
    lack: S::f32s,
    bounds: [S::f32s; 2],
}

impl<S: Simd, const IS_SHORT: bool, const CLAMPS: bool> Divisor<S, IS_SHORT, CLAMPS> {
    /// Floats that round to the codes, as the quotients do. NaN stays.
    ///
    /// Dividing would take longer than memory does. One correction of `value * (1 / scale)` by its
    /// exact remainder gives the quotient as IEEE 754 rounds it (Brisebarre, Muller and Raina, 2004).
    ///
    /// An inverse in two floats saves an operation, with a relative error below 2^-46. That is enough
    /// for a short scale. Each tie times it is a float, which gives the tie exactly. Any other
    /// float's quotient misses the range that rounds to that tie, by 2^-44 or more.
    #[inline(always)]
    fn divide(&self, simd: S, values: &[f32]) -> S::f32s {
        let mut values = load(values);
        if CLAMPS {
            values = clamp_numbers(simd, values, self.bounds);
        }
        if IS_SHORT {
            return simd.mul_add_f32s(values, self.inverse, simd.mul_f32s(values, self.lack));
        }
        let near = simd.mul_f32s(values, self.inverse);
        let remainder = simd.mul_add_f32s(near, simd.neg_f32s(self.scale), values);
        simd.mul_add_f32s(remainder, self.inverse, near)
    }

    #[inline(always)]
    fn round_trip(&self, simd: S, values: &[f32]) -> S::f32s {
        decoded(simd, self.divide(simd, values), self.scale)
    }
}

/// The nearest whole number of steps. NaN stays.
#[inline(always)]
pub(super) fn decoded<S: Simd>(simd: S, quotients: S::f32s, scale: S::f32s) -> S::f32s {
    let rounder = simd.splat_f32s(ROUNDER);
    simd.mul_f32s(simd.sub_f32s(simd.add_f32s(quotients, rounder), rounder), scale)
}

/// Where rounded values go.
pub(super) enum Target<'a> {
    Bytes(Outlet<'a, u32>),
    Nibbles(Outlet<'a, u32>),
    Crumbs(Outlet<'a, u32>),
    Floats(Outlet<'a, f32>),
}

impl<'a> Target<'a> {
    /// For fields of a width that it [`packs`].
    #[inline(always)]
    pub fn fields(bits: usize, words: Outlet<'a, u32>) -> Self {
        match bits {
            8 => Self::Bytes(words),
            4 => Self::Nibbles(words),
            _ => Self::Crumbs(words),
        }
    }
}

/// Whether a [`Target`] takes fields of this width, of which each block must fill whole quads.
#[inline(always)]
pub(super) fn packs(bits: usize, side: usize) -> bool {
    matches!(bits, 2 | 4 | 8) && side >= 128 / bits
}

impl<const N: usize> Divisors<N> {
    /// Rounds blocks of `side` values, which are whole lines, asking memory for others meanwhile.
    #[inline(always)]
    pub fn round<S: Simd>(
        &self,
        simd: S,
        values: (&[f32], Ahead),
        side: usize,
        target: Target<'_>,
    ) {
        match self.are_short {
            true => self.round_by::<S, true>(simd, values, side, target),
            false => self.round_by::<S, false>(simd, values, side, target),
        }
    }

    /// The same for a caller that knows whether its scales are short.
    #[inline(always)]
    pub fn round_by<S: Simd, const IS_SHORT: bool>(
        &self,
        simd: S,
        values: (&[f32], Ahead),
        side: usize,
        target: Target<'_>,
    ) {
        debug_assert_eq!(IS_SHORT, self.are_short);
        match self.clamps {
            true => self.run::<S, IS_SHORT, true>(simd, values, side / MAX_LANES, target),
            false => self.run::<S, IS_SHORT, false>(simd, values, side / MAX_LANES, target),
        }
    }

    #[inline(always)]
    fn run<S: Simd, const IS_SHORT: bool, const CLAMPS: bool>(
        &self,
        simd: S,
        (own, mut ahead): (&[f32], Ahead),
        lines: usize,
        target: Target<'_>,
    ) {
        let values = (own, ahead);
        match target {
            Target::Bytes(words) => self.encode::<S, IS_SHORT, CLAMPS, 1, 16>(
                simd,
                values,
                lines,
                words,
                #[inline(always)]
                |[line], zeros| nearest_bytes(simd, line, zeros),
            ),
            Target::Nibbles(words) => self.encode::<S, IS_SHORT, CLAMPS, 2, 32>(
                simd,
                values,
                lines,
                words,
                #[inline(always)]
                |lines, zeros| nearest_nibbles(simd, lines, zeros),
            ),
            Target::Crumbs(words) => self.encode::<S, IS_SHORT, CLAMPS, 4, 64>(
                simd,
                values,
                lines,
                words,
                #[inline(always)]
                |lines, zeros| nearest_crumbs(simd, lines, zeros),
            ),
            Target::Floats(outlet) => outlet.map_chunks(
                simd,
                own,
                lines,
                #[inline(always)]
                |block| self.of::<S, IS_SHORT, CLAMPS>(simd, block),
                #[inline(always)]
                |divisor, line: &Line<f32>| {
                    ahead.ask(1);
                    line_of::<S>(
                        #[inline(always)]
                        |at| divisor.round_trip(simd, &line[at..]),
                    )
                },
            ),
        }
    }

    /// Writes what `pack` makes of each `LINES` lines of quotients, which have `COUNT` values.
    #[inline(always)]
    fn encode<
        S: Simd,
        const IS_SHORT: bool,
        const CLAMPS: bool,
        const LINES: usize,
        const COUNT: usize,
    >(
        &self,
        simd: S,
        (own, mut ahead): (&[f32], Ahead),
        block_lines: usize,
        words: Outlet<'_, u32>,
        pack: impl Fn([Line<f32>; LINES], u32) -> [u32; 4],
    ) {
        words.map_chunks(
            simd,
            own,
            block_lines / LINES,
            #[inline(always)]
            |block| (self.of::<S, IS_SHORT, CLAMPS>(simd, block), self.zeros[block]),
            #[inline(always)]
            |(divisor, zeros), values: &[f32; COUNT]| {
                ahead.ask(LINES);
                let mut lines = [[0.0; MAX_LANES]; LINES];
                for at in (0..COUNT).step_by(S::F32_LANES) {
                    store(divisor.divide(simd, &values[at..]), &mut lines.as_flattened_mut()[at..]);
                }
                pack(lines, *zeros)
            },
        );
    }
}
