//! The loops for tiles whose blocks are whole vectors.
//!
//! They read one step for each vector, where a [`Tile`](super::Tile) writes one out for each
//! element. They also ask for and store a line at a time, so that memory works while the core does.

use bytemuck::Pod;
use pulp::{Arch, Simd, WithSimd};

use super::{TILE_COLS, Uses, Values, spread::Steps};
use crate::{
    Layout,
    element::{self, Element, Integer},
    exact::ROUNDER,
    format::{Format, Origin, Rounding},
    host::{
        known::with_known,
        lanes::{MAX_LANES, from_fn, lane, load, look_up, store, store_low_bytes},
        memory::{Outlet, prefetch},
    },
    step::Step,
};

const MOST_BLOCKS: usize = TILE_COLS / MAX_LANES;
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
    /// For a tile, if its blocks and its uses allow.
    pub fn new(arch: Arch, layout: &Layout, uses: Uses) -> Option<Self> {
        let (format, side) = (layout.format(), layout.block_cols());
        let shift = match layout.grid_cols() {
            1 => usize::BITS - 1,
            _ if side >= MAX_LANES && side.is_power_of_two() => side.ilog2(),
            _ => return None,
        };
        let rounds =
            uses.only_rounds && format.rounding == Rounding::Quotient && format.bits() <= 8;
        let integer = format.integer().filter(|_| rounds);
        let is_small = format.bits() <= 4 && format.origin == Origin::Implied;
        let levels =
            (is_small && format.integer().is_none()).then(|| element::listed_levels(format));
        let decodes = uses == Uses::DECODING && (format.integer().is_some() || levels.is_some());
        let [scales, origins, inverses, lows, highs] = [[0.0; MOST_BLOCKS]; 5];
        let own =
            Self { arch, format, shift, integer, levels, scales, origins, inverses, lows, highs };
        // The baseline has no vectors here, and may have no fused multiply-add.
        ((integer.is_some() || decodes) && !matches!(arch, Arch::Scalar)).then_some(own)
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

    /// `fields` must have room for whole vectors.
    pub fn encode(&self, values: Values<'_>, fields: &mut [u8]) {
        self.arch.dispatch(Round { blocks: self, values, target: Target::Fields(fields) });
    }

    pub fn round_trip(&self, values: Values<'_>, outlet: Outlet<'_>) {
        self.arch.dispatch(Round { blocks: self, values, target: Target::Floats(outlet) });
    }

    pub fn decode<T: Pod + Into<u32>>(&self, fields: &[T], outlet: Outlet<'_>) {
        self.arch.dispatch(Decode { blocks: self, fields, outlet });
    }

    /// Calls `work` with each vector's start, its block and its values. The last is filled up with zeros.
    #[inline(always)]
    fn for_vectors<S: Simd, T: Pod>(&self, values: &[T], mut work: impl FnMut(usize, usize, &[T])) {
        let ((whole, rest), mut last) = (values.as_chunks(), [T::zeroed(); MAX_LANES]);
        if !rest.is_empty() {
            last[..rest.len()].copy_from_slice(rest);
        }
        let shift = self.shift;
        for (first, lines) in
            [(0, whole), (values.len() - rest.len(), &[last][..rest.len().min(1)])]
        {
            for (index, line) in lines.iter().enumerate() {
                let start = first + index * MAX_LANES;
                // The remainder only spares a check.
                let block = (start >> shift) % MOST_BLOCKS;
                for lane in (0..MAX_LANES).step_by(S::F32_LANES) {
                    work(start + lane, block, &line[lane..]);
                }
            }
        }
    }

    /// The nearest levels, plus [`ROUNDER`].
    ///
    /// Dividing would take longer than memory does. One correction of `value * (1 / scale)` by its
    /// exact remainder gives the quotient as IEEE 754 rounds it (Brisebarre, Muller and Raina, 2004).
    #[inline(always)]
    fn nearest<S: Simd>(&self, simd: S, values: S::f32s, block: usize) -> S::f32s {
        let own = |all: &ForBlocks| simd.splat_f32s(all[block]);
        let is_number = simd.equal_f32s(values, values);
        let numbers = simd.select_f32s(is_number, values, simd.splat_f32s(0.0));
        let numbers = simd.min_f32s(simd.max_f32s(numbers, own(&self.lows)), own(&self.highs));
        let near = simd.mul_f32s(numbers, own(&self.inverses));
        let remainders = simd.mul_add_f32s(simd.neg_f32s(near), own(&self.scales), numbers);
        let quotients = simd.mul_add_f32s(remainders, own(&self.inverses), near);
        simd.add_f32s(quotients, simd.splat_f32s(ROUNDER))
    }
}

enum Target<'a> {
    Fields(&'a mut [u8]),
    Floats(Outlet<'a>),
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
        match target {
            Target::Fields(fields) => blocks.for_vectors::<S, _>(
                own,
                #[inline(always)]
                |start, block, values| {
                    prefetch(ahead.as_ptr().wrapping_add(start));
                    let levels = blocks.nearest(simd, load(values), block);
                    // The sum is exact, and its mantissa counts the field.
                    let sums = simd.add_f32s(levels, simd.splat_f32s(blocks.origins[block]));
                    store_low_bytes(simd, bytemuck::cast(sums), &mut fields[start..]);
                },
            ),
            Target::Floats(mut outlet) => blocks.for_vectors::<S, _>(
                own,
                #[inline(always)]
                |start, block, values| {
                    prefetch(ahead.as_ptr().wrapping_add(start));
                    let values = load(values);
                    let levels = blocks.nearest(simd, values, block);
                    let levels = simd.sub_f32s(levels, simd.splat_f32s(ROUNDER));
                    let decoded = simd.mul_f32s(levels, simd.splat_f32s(blocks.scales[block]));
                    outlet.put(
                        start,
                        simd.select_f32s(simd.equal_f32s(values, values), decoded, values),
                    );
                },
            ),
        }
    }
}

struct Decode<'a, 'b, T> {
    blocks: &'a Blockwise,
    fields: &'a [T],
    outlet: Outlet<'b>,
}

impl<T: Pod + Into<u32>> Decode<'_, '_, T> {
    /// Writes `rule` of each vector of fields, and their step.
    #[inline(always)]
    fn by<S: Simd>(self, rule: impl Fn(S::u32s, Step) -> S::f32s) {
        let Self { blocks, fields, mut outlet } = self;
        blocks.for_vectors::<S, _>(
            fields,
            #[inline(always)]
            |start, block, fields| {
                let step = Step { scale: blocks.scales[block], origin: blocks.origins[block] };
                outlet.put(start, rule(from_fn(|lane| -> u32 { fields[lane].into() }), step));
            },
        );
    }
}

impl<T: Pod + Into<u32>> WithSimd for Decode<'_, '_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        if let Some(levels) = self.blocks.levels {
            // The compiler would gather, which some processors take several times as long for.
            return self.by::<S>(
                #[inline(always)]
                |fields, step| {
                    simd.mul_f32s(
                        look_up::<S, 4>(simd, &levels, fields),
                        simd.splat_f32s(step.scale),
                    )
                },
            );
        }
        let format = self.blocks.format;
        with_known!(
            format,
            self.by::<S>(
                #[inline(always)]
                |fields, step| from_fn(
                    #[inline(always)]
                    |at| element::decode(lane(&fields, at), step, &[], format)
                )
            ),
            [element: Element::Integer(kind), origin: Origin::Implied],
            [element: Element::Integer(kind), origin: Origin::ZeroPoint],
            [element: Element::Integer(kind), origin: Origin::Offset],
        );
    }
}
