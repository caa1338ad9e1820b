//! Fitting and rounding the usual integer groups, in a loop in which every length is a constant.
//!
//! Quantizing writes little, so to keep up with memory a core has about a cycle for each value.
//! That leaves no time to set up a [`Tile`](crate::host::tile::Tile).

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use bytemuck::cast_slice_mut;
use pulp::{Arch, Simd, WithSimd};

use super::batch::{BATCH, Batch};
use crate::{
    Layout, Mapping, ScaleType,
    element::Element,
    format::{Format, Origin, Rounding, Rule, Scale},
    host::{
        elementwise::Work,
        known::with_known,
        memory::{Ahead, publish},
        pool::{self, Disjoint},
        ranges,
        round::{Divisors, Target, packs},
        tiling::Tiling,
    },
};

/// The values of a tile. Memory waits while a longer one's scales are chosen.
const TILE: usize = 1024;
const MOST_BLOCKS: usize = TILE / 32;

/// Runs `$body` with the kind of `$format` a constant, if it is a usual one.
macro_rules! if_usual {
    ($format:ident, $body:expr) => {{
        use {Element::*, Mapping::*, Origin::*, Rounding::*, Rule::*, ScaleType::*};
        with_known!(
            $format,
            Some($body),
            else None,
            [element: Integer(kind), scale: Scale::Float(Bf16), origin: Implied, rounding: Quotient, rule: Range(Symmetric)],
            [element: Integer(kind), scale: Scale::Float(Bf16), origin: ZeroPoint, rounding: Quotient, rule: Range(Affine)],
        )
    }};
}

/// A tensor whose groups lie end to end, as one row.
pub(super) struct Groups(Layout);

impl Groups {
    pub fn new(arch: Arch, layout: &Layout, work: &Work<'_>) -> Option<Self> {
        let (format, side) = (layout.format(), layout.block_cols());
        let is_done_here = |format: Format| match work {
            Work::Encode(_) => packs(format.bits(), side),
            Work::RoundTrip(_) => format.bits() <= 8,
            _ => false,
        };
        let suits = if_usual!(format, is_done_here(format))?
            && !matches!(arch, Arch::Scalar)
            && matches!(side, 32 | 64 | 128)
            && layout.block_rows() == 1
            && layout.cols().is_multiple_of(side);
        let row = suits.then(|| Layout::new(layout.scheme(), &[1, layout.elements()]))?.ok()?;
        (row.block_cols() == side).then_some(Self(row))
    }

    pub fn tiling(&self) -> Tiling<'_> {
        Tiling::with_cols(&self.0, TILE)
    }

    /// Returns the tiles that it left: a short last one, and any with a NaN, a scale too far from 1
    /// or an output that is not aligned.
    /// `params` has room for all, unless the work writes floats.
    pub fn run(
        &self,
        arch: Arch,
        input: &[f32],
        work: &Work<'_>,
        params: &mut [u32],
    ) -> Vec<Range<usize>> {
        let (layout, tiling, left) = (&self.0, self.tiling(), Mutex::new(Vec::new()));
        let (scales, origins) = params.split_at_mut(layout.scale_words().min(params.len()));
        let (scales, origins) =
            (&Disjoint::new(cast_slice_mut(scales)), &Disjoint::new(cast_slice_mut(origins)));
        pool::for_ranges(tiling.count(), tiling.per_long_task(), |tiles| {
            let mut own = arch.dispatch(Task { layout, tiles, input, work, scales, origins });
            publish();
            own.sort_unstable();
            let runs = own.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len());
            left.lock().unwrap_or_else(PoisonError::into_inner).extend(runs);
        });
        left.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What is found for a tile's blocks, aligned as [`Divisors`] are.
#[derive(Default)]
#[repr(align(64))]
struct Blocks {
    lows: [f32; MOST_BLOCKS],
    highs: [f32; MOST_BLOCKS],
    scales: [f32; MOST_BLOCKS],
    origins: [f32; MOST_BLOCKS],
    /// Those of the scales, and of the origins.
    fields: [[u32; MOST_BLOCKS]; 2],
}

struct Task<'a> {
    layout: &'a Layout,
    tiles: Range<usize>,
    input: &'a [f32],
    work: &'a Work<'a>,
    scales: &'a Disjoint<'a, u16>,
    origins: &'a Disjoint<'a, u8>,
}

impl WithSimd for Task<'_> {
    /// The tiles that it left.
    type Output = Vec<usize>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Vec<usize> {
        let format = self.layout.format();
        let left = if_usual!(
            format,
            match self.layout.block_cols() {
                32 => self.run::<S, 32>(simd, format),
                64 => self.run::<S, 64>(simd, format),
                128 => self.run::<S, 128>(simd, format),
                _ => None,
            }
        );
        left.flatten().unwrap_or_else(|| self.tiles.collect())
    }
}

impl Task<'_> {
    #[inline(always)]
    fn run<S: Simd, const SIDE: usize>(&self, simd: S, format: Format) -> Option<Vec<usize>> {
        const { assert!(TILE.is_multiple_of(SIDE * BATCH)) };
        // This keeps the loops from being compiled for the baseline, which never comes here.
        let mut divisors = Divisors::new(format).filter(|_| S::F32_LANES > 1)?;
        let mut blocks = Blocks::default();
        let (mut left, half) = (Vec::new(), self.tiles.len().div_ceil(2));
        for turn in 0..self.tiles.len() {
            // Memory serves two distant streams faster than one.
            let index = self.tiles.start + turn % 2 * half + turn / 2;
            if self.tile::<S, SIDE>(simd, index, (&mut blocks, &mut divisors), format).is_none() {
                left.push(index);
            }
        }
        Some(left)
    }

    /// If it gives up, it may have written the fields, to which the general loop adds the same again.
    #[inline(always)]
    fn tile<S: Simd, const SIDE: usize>(
        &self,
        simd: S,
        index: usize,
        (blocks, divisors): (&mut Blocks, &mut Divisors<MOST_BLOCKS>),
        format: Format,
    ) -> Option<()> {
        let (values, count) = (self.input.as_chunks::<TILE>().0.get(index)?, TILE / SIDE);
        let [mut scanning, ahead] = Ahead::new(values, TILE).shared(TILE);
        let Blocks { lows, highs, scales, origins, fields } = blocks;
        let ends = [&mut lows[..], &mut highs[..]];
        (ranges::by_batches(simd, values, SIDE, &mut scanning, ends, format) == count)
            .then_some(())?;
        for first in (0..count).step_by(BATCH) {
            let batch = Batch::choose([&lows[first..], &highs[first..]], &[0; BATCH], 0, format);
            batch.write_steps(0, [&mut scales[first..], &mut origins[first..]]);
            for (fields, own) in fields.iter_mut().zip(&batch.fields) {
                fields[first..][..BATCH].copy_from_slice(own);
            }
        }
        if matches!(self.work, Work::Encode(_)) {
            // SAFETY: each tile is given to one task.
            unsafe { self.keep(index * count, count, fields, format) };
        }
        divisors.set(simd, [scales, origins], count, Some([lows, highs])).then_some(())?;
        // The loops are quick only where the width is a constant too.
        let round = (simd, &*divisors, (&values[..], ahead));
        match format.bits() {
            _ if matches!(self.work, Work::RoundTrip(_)) => self.round::<S, SIDE, 32>(round, index),
            2 => self.round::<S, SIDE, 2>(round, index),
            4 => self.round::<S, SIDE, 4>(round, index),
            8 => self.round::<S, SIDE, 8>(round, index),
            _ => None,
        }
    }

    /// Writes `BITS` for each value of a tile: its field, or a float.
    #[inline(always)]
    fn round<S: Simd, const SIDE: usize, const BITS: usize>(
        &self,
        (simd, divisors, values): (S, &Divisors<MOST_BLOCKS>, (&[f32], Ahead)),
        index: usize,
    ) -> Option<()> {
        let (start, len) = (index * (TILE * BITS / 32), TILE * BITS / 32);
        // SAFETY: each tile is given to one task, which publishes.
        let target = unsafe {
            match self.work {
                Work::RoundTrip(floats) if BITS == 32 => Target::Floats(floats.outlet(start, len)?),
                Work::Encode(codes) if packs(BITS, SIDE) => {
                    Target::fields(BITS, codes.outlet(start, len)?)
                }
                _ => return None,
            }
        };
        divisors.round_by::<S, true>(simd, values, SIDE, target);
        Some(())
    }

    /// Writes the fields of `count` blocks from `first` on.
    ///
    /// # Safety
    ///
    /// No other task may have these blocks.
    #[inline(always)]
    unsafe fn keep(
        &self,
        first: usize,
        count: usize,
        [scales, origins]: &[[u32; MOST_BLOCKS]; 2],
        format: Format,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            for (own, &field) in self.scales.part(first, count).iter_mut().zip(scales) {
                *own = field as u16;
            }
            match format.origin_bits() {
                0 => {}
                2 => pack::<4>(origins, self.origins.part(first / 4, count / 4)),
                4 => pack::<2>(origins, self.origins.part(first / 2, count / 2)),
                _ => pack::<1>(origins, self.origins.part(first, count)),
            }
        }
    }
}

/// Puts `EACH` fields in a byte.
#[inline(always)]
fn pack<const EACH: usize>(fields: &[u32], bytes: &mut [u8]) {
    for (byte, fields) in bytes.iter_mut().zip(fields.as_chunks::<EACH>().0) {
        *byte = fields.iter().rfold(0, |higher, field| higher << (8 / EACH) | field) as u8;
    }
}
