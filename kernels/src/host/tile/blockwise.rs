//! The loops for tiles whose blocks are whole vectors.
//!
//! They read one step for each block, where a [`Tile`](super::Tile) writes one out for each
//! element. They also ask for and store a line at a time, so that memory works while the core does.

use bytemuck::Pod;
use pulp::{Arch, Simd, WithSimd};

use super::{LONG_TILE_COLS, Uses, Values, spread::Steps};
use crate::{
    Layout,
    element::{self, Integer},
    exact::ROUNDER,
    format::{Format, Origin, Rounding},
    host::{
        lanes::{
            Line, MAX_LANES, clamp_numbers, from_fn, line_of, load, look_up, nearest_bytes, store,
        },
        memory::{Outlet, prefetch},
    },
};

const MOST_BLOCKS: usize = LONG_TILE_COLS / MAX_LANES;
/// Between these scales no remainder that matters is subnormal, and nothing overflows.
const TAME: (f32, f32) = (1e-20, 1e20);

type ForBlocks = [f32; MOST_BLOCKS];

pub(super) struct Blockwise {
    arch: Arch,
    format: Format,
    /// From a column of a tile to its block.
    shift: u32,
    /// The codes, if it rounds.
    integer: Option<Integer>,
    /// Each field's level, if those are few and no integers.
    levels: Option<[f32; MAX_LANES]>,
    scales: ForBlocks,
    origins: ForBlocks,
    inverses: ForBlocks,
    /// The values at which the codes saturate.
    lows: ForBlocks,
    highs: ForBlocks,
}

impl Blockwise {
    pub fn suits(layout: &Layout, uses: Uses) -> bool {
        let (format, side) = (layout.format(), layout.block_cols());
        let has_lines = layout.grid_cols() == 1 || (side >= MAX_LANES && side.is_power_of_two());
        let rounds = format.rounding == Rounding::Quotient && format.bits() <= 8;
        has_lines
            && match format.integer() {
                Some(_) => uses == Uses::DECODING || (uses.only_rounds && rounds),
                None => {
                    uses == Uses::DECODING && format.bits() <= 4 && format.origin == Origin::Implied
                }
            }
    }

    /// For a tile, if its blocks and its uses allow.
    pub fn new(arch: Arch, layout: &Layout, uses: Uses) -> Option<Self> {
        // The baseline has no vectors here, and may have no fused multiply-add.
        if matches!(arch, Arch::Scalar) || !Self::suits(layout, uses) {
            return None;
        }
        let format = layout.format();
        let shift = match layout.grid_cols() {
            1 => usize::BITS - 1,
            _ => layout.block_cols().ilog2(),
        };
        let integer = format.integer().filter(|_| uses.only_rounds);
        let levels = format.integer().is_none().then(|| element::listed_levels(format));
        let [scales, origins, inverses, lows, highs] = [[0.0; MOST_BLOCKS]; 5];
        Some(Self { arch, format, shift, integer, levels, scales, origins, inverses, lows, highs })
    }

    /// Takes the steps of a tile of `cols` values. Says whether it can work with them.
    #[inline(always)]
    pub fn set<S: Simd>(&mut self, simd: S, blocks: &Steps, cols: usize) -> bool {
        let count = (cols.saturating_sub(1) >> self.shift) + 1;
        for at in (0..count).step_by(S::F32_LANES) {
            let (scale, origin) = (load(&blocks.scales[at..]), load(&blocks.origins[at..]));
            store(scale, &mut self.scales[at..]);
            store(origin, &mut self.origins[at..]);
            if let Some(integer) = self.integer {
                let value =
                    |code| simd.mul_f32s(simd.sub_f32s(simd.splat_f32s(code), origin), scale);
                store(simd.div_f32s(simd.splat_f32s(1.0), scale), &mut self.inverses[at..]);
                store(value(integer.bottom as f32), &mut self.lows[at..]);
                store(value(integer.top as f32), &mut self.highs[at..]);
            }
        }
        let is_tame = |all, &scale| all & (scale >= TAME.0) & (scale <= TAME.1);
        self.integer.is_none() || blocks.scales[..count].iter().fold(true, is_tame)
    }

    pub fn encode(&self, values: Values<'_>, fields: &mut [u8]) {
        self.arch.dispatch(Round { blocks: self, values, target: Target::Fields(fields) });
    }

    pub fn round_trip(&self, values: Values<'_>, outlet: Outlet<'_, f32>) {
        self.arch.dispatch(Round { blocks: self, values, target: Target::Floats(outlet) });
    }

    pub fn decode<T: Pod + Into<u32>>(&self, fields: &[T], outlet: Outlet<'_, f32>) {
        self.arch.dispatch(Decode { blocks: self, fields, outlet });
    }

    /// Those of a block.
    #[inline(always)]
    fn lines(&self) -> usize {
        (1 << self.shift) / MAX_LANES
    }

    #[inline(always)]
    fn divisor<S: Simd>(&self, simd: S, block: usize) -> Divisor<S> {
        Divisor {
            scale: simd.splat_f32s(self.scales[block]),
            inverse: simd.splat_f32s(self.inverses[block]),
            bounds: [simd.splat_f32s(self.lows[block]), simd.splat_f32s(self.highs[block])],
        }
    }
}

/// A block's scale, in every lane.
struct Divisor<S: Simd> {
    scale: S::f32s,
    inverse: S::f32s,
    bounds: [S::f32s; 2],
}

impl<S: Simd> Divisor<S> {
    /// The quotients, within the codes. NaN stays.
    ///
    /// Dividing would take longer than memory does. One correction of `value * (1 / scale)` by its
    /// exact remainder gives the quotient as IEEE 754 rounds it (Brisebarre, Muller and Raina, 2004).
    #[inline(always)]
    fn divide(&self, simd: S, values: &[f32]) -> S::f32s {
        let values = clamp_numbers(simd, load(values), self.bounds);
        let near = simd.mul_f32s(values, self.inverse);
        let remainders = simd.mul_add_f32s(simd.neg_f32s(near), self.scale, values);
        simd.mul_add_f32s(remainders, self.inverse, near)
    }
}

enum Target<'a> {
    Fields(&'a mut [u8]),
    Floats(Outlet<'a, f32>),
}

struct Round<'a, 'b> {
    blocks: &'a Blockwise,
    values: Values<'a>,
    target: Target<'b>,
}

impl WithSimd for Round<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { blocks, values: Values { own, ahead, .. }, target } = self;
        let lead = ahead.as_ptr().addr().wrapping_sub(own.as_ptr().addr());
        let ask_ahead = |line: &Line<f32>| prefetch(line.as_ptr().wrapping_byte_add(lead));
        match target {
            Target::Fields(fields) => Outlet::over(fields).map_lines(
                own,
                blocks.lines(),
                #[inline(always)]
                |block| {
                    // The mantissa counts the origin.
                    let zero = (blocks.origins[block] + ROUNDER).to_bits() as u8;
                    (blocks.divisor(simd, block), zero)
                },
                #[inline(always)]
                |(divisor, zero), line| {
                    ask_ahead(line);
                    let quotients = line_of::<S>(
                        #[inline(always)]
                        |at| divisor.divide(simd, &line[at..]),
                    );
                    let mut fields = nearest_bytes(simd, quotients);
                    fields.iter_mut().for_each(|field| *field = field.wrapping_add(*zero));
                    fields
                },
            ),
            Target::Floats(outlet) => outlet.map_lines(
                own,
                blocks.lines(),
                #[inline(always)]
                |block| blocks.divisor(simd, block),
                #[inline(always)]
                |divisor, line| {
                    ask_ahead(line);
                    line_of::<S>(
                        #[inline(always)]
                        |at| {
                            let rounder = simd.splat_f32s(ROUNDER);
                            let sums = simd.add_f32s(divisor.divide(simd, &line[at..]), rounder);
                            simd.mul_f32s(simd.sub_f32s(sums, rounder), divisor.scale)
                        },
                    )
                },
            ),
        }
    }
}

struct Decode<'a, 'b, T> {
    blocks: &'a Blockwise,
    fields: &'a [T],
    outlet: Outlet<'b, f32>,
}

impl<T: Pod + Into<u32>> Decode<'_, '_, T> {
    /// Writes `rule` of each vector of fields, their scale and their origin.
    #[inline(always)]
    fn by<S: Simd>(self, simd: S, rule: impl Fn(S::u32s, S::f32s, S::f32s) -> S::f32s) {
        let Self { blocks, fields, outlet } = self;
        outlet.map_lines(
            fields,
            blocks.lines(),
            #[inline(always)]
            |block| (simd.splat_f32s(blocks.scales[block]), simd.splat_f32s(blocks.origins[block])),
            #[inline(always)]
            |&(scale, origin), line| {
                line_of::<S>(
                    #[inline(always)]
                    |at| rule(from_fn(|lane| -> u32 { line[at + lane].into() }), scale, origin),
                )
            },
        );
    }
}

impl<T: Pod + Into<u32>> WithSimd for Decode<'_, '_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (format, rounder) = (self.blocks.format, simd.splat_f32s(ROUNDER));
        if let Some(levels) = self.blocks.levels {
            // The compiler would gather, which some processors take several times as long for.
            self.by(
                simd,
                #[inline(always)]
                |fields, scale, _| simd.mul_f32s(look_up::<S, 4>(simd, &levels, fields), scale),
            );
        } else if format.has_offset() {
            let zero = simd.splat_f32s(format.implied_zero() + ROUNDER);
            self.by(
                simd,
                #[inline(always)]
                |fields, scale, offset| {
                    simd.add_f32s(simd.mul_f32s(levels(simd, fields, zero), scale), offset)
                },
            );
        } else {
            self.by(
                simd,
                #[inline(always)]
                |fields, scale, zero| {
                    simd.mul_f32s(levels(simd, fields, simd.add_f32s(zero, rounder)), scale)
                },
            );
        }
    }
}

/// `zero` is the field of level zero, plus [`ROUNDER`].
#[inline(always)]
fn levels<S: Simd>(simd: S, fields: S::u32s, zero: S::f32s) -> S::f32s {
    simd.sub_f32s(bytemuck::cast(simd.or_u32s(fields, simd.splat_u32s(ROUNDER.to_bits()))), zero)
}
