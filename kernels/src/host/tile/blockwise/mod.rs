//! The loops for tiles whose blocks are whole vectors.
//!
//! They read one step for each block, where a [`Tile`](super::Tile) writes one out for each
//! element. They also ask for and store a line at a time, so that memory works while the core does.

mod decode;

use bytemuck::cast_slice_mut;
use pulp::{Arch, Simd, WithSimd};

pub(super) use self::decode::Fields;
use super::{Uses, Values, spread::Steps};
use crate::{
    Layout, element,
    format::{Format, Origin, Rounding},
    host::{
        lanes::{MAX_LANES, load, store},
        memory::Outlet,
        ranges::Ranges,
        round::{self, Divisors, Target},
    },
};

/// With few steps, the cache has room for a longer tile.
const CACHED_COLS: usize = 2048;
/// Decoding straight from the words keeps nothing in the cache.
const STREAMED_COLS: usize = 8192;
const MOST_BLOCKS: usize = 256;

type ForBlocks = [f32; MOST_BLOCKS];

pub(super) struct Blockwise {
    arch: Arch,
    format: Format,
    /// From a column of a tile to its block.
    shift: u32,
    /// Each field's level, if those are few and no integers.
    levels: Option<[f32; MAX_LANES]>,
    /// Only decoding reads these two.
    scales: ForBlocks,
    origins: ForBlocks,
    /// Those of the scales, if it rounds.
    divisors: Option<Divisors<MOST_BLOCKS>>,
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

    /// Whether it decodes this format straight from the words, asking memory for them as it goes.
    pub fn streams(format: Format) -> bool {
        matches!(format.bits(), 2 | 4 | 8 | 16)
    }

    pub fn tile_cols(layout: &Layout, uses: Uses) -> usize {
        if uses == Uses::DECODING && Self::streams(layout.format()) {
            STREAMED_COLS.min(MOST_BLOCKS.saturating_mul(layout.block_cols()))
        } else {
            CACHED_COLS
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
        let divisors = if uses.only_rounds { Divisors::new(format) } else { None };
        let levels = format.integer().is_none().then(|| element::listed_levels(format));
        let [scales, origins] = [[0.0; _]; 2];
        Some(Self { arch, format, shift, levels, scales, origins, divisors })
    }

    /// Takes the steps of a tile of `cols` values, and their ranges if those are known. Says
    /// whether it can work with them.
    #[inline(always)]
    pub fn set<S: Simd>(
        &mut self,
        simd: S,
        blocks: &Steps,
        cols: usize,
        ranges: Option<&Ranges>,
    ) -> bool {
        let count = (cols.saturating_sub(1) >> self.shift) + 1;
        if let Some(divisors) = &mut self.divisors {
            let ranges = ranges.map(|ranges| [&ranges.lows[..], &ranges.highs[..]]);
            return divisors.set(simd, [&blocks.scales, &blocks.origins], count, ranges);
        }
        copy::<S>(&blocks.scales, &mut self.scales, count);
        copy::<S>(&blocks.origins, &mut self.origins, count);
        true
    }

    /// The values of a block.
    #[inline(always)]
    fn side(&self) -> usize {
        1 << self.shift
    }

    /// Writes a field to each byte, and fills the last word.
    pub fn encode_bytes(&self, values: Values<'_>, fields: &mut [u8]) {
        self.round(values, Target::Bytes(Outlet::over(cast_slice_mut(fields))));
    }

    /// Whether [`Self::encode`] suits this many values.
    pub fn packs(&self, count: usize) -> bool {
        let bits = self.format.bits();
        round::packs(bits, self.side()) && (count * bits).is_multiple_of(32)
    }

    pub fn encode(&self, values: Values<'_>, words: Outlet<'_, u32>) {
        self.round(values, Target::fields(self.format.bits(), words));
    }

    pub fn round_trip(&self, values: Values<'_>, outlet: Outlet<'_, f32>) {
        self.round(values, Target::Floats(outlet));
    }

    fn round(&self, values: Values<'_>, target: Target<'_>) {
        self.arch.dispatch(Round { blocks: self, values, target });
    }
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
        let Self { blocks, values, target } = self;
        let divisors = blocks.divisors.as_ref().expect("its uses said that it would round");
        divisors.round(simd, (values.own, values.ahead), blocks.side(), target);
    }
}

/// Copies at least `count` values, in whole vectors.
#[inline(always)]
fn copy<S: Simd>(from: &[f32], to: &mut ForBlocks, count: usize) {
    for at in (0..count).step_by(S::F32_LANES) {
        store::<S::f32s, _>(load(&from[at..]), &mut to[at..]);
    }
}
