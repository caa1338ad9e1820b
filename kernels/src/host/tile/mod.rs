//! Encoding and decoding one piece of a row.
//!
//! A tile's steps are first written out for each element. Every granularity is then the same
//! flat loop, which the compiler vectorizes for each instruction set. [`Blockwise`] has faster loops
//! for the usual blocks.

mod blockwise;
mod columns;
mod spread;

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use pulp::{Arch, Simd};

use self::{
    blockwise::{Blockwise, Fields},
    spread::Steps,
};
use super::{
    known::{for_decoders, for_encoders},
    lanes::{MAX_LANES, Vectorize},
    memory::{Ahead, Output},
    ranges::Ranges,
};
use crate::{
    Layout, bits,
    element::{self, Element, Integer},
    format::{Format, Rounding},
    learned, noise, octets,
    step::Step,
};

/// A tile's values and steps fit in a 32 KiB cache.
pub(super) const TILE_COLS: usize = 1024;
/// The values between two rounds of prefetching.
const BURST: usize = 256;

/// Whether a tile will decode, and whether it will encode.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Uses {
    pub steps: bool,
    pub aims: bool,
    /// Whether it encodes for no gradient.
    pub only_rounds: bool,
}

impl Uses {
    pub const DECODING: Self = Self { steps: true, aims: false, only_rounds: false };
    pub const ROUND_TRIP: Self = Self { steps: true, aims: true, only_rounds: true };

    pub fn tile_cols(self, layout: &Layout) -> usize {
        if Blockwise::suits(layout, self) {
            Blockwise::tile_cols(layout, self)
        } else {
            columns::integer(layout, self).map_or(TILE_COLS, |_| columns::TILE_COLS)
        }
    }
}

/// The values of a tile, those to ask memory for meanwhile, and the index of the first.
#[derive(Clone, Copy)]
pub(super) struct Values<'a> {
    pub own: &'a [f32],
    pub ahead: Ahead,
    pub first: usize,
}

impl<'a> Values<'a> {
    /// Those `at` this place, if there is an input.
    #[inline(always)]
    pub fn new(input: &'a [f32], at: Range<usize>) -> Self {
        let own = input.get(at.clone()).unwrap_or_default();
        Self { own, ahead: Ahead::after(own), first: at.start }
    }
}

/// A loop that needs no step for each element.
#[expect(clippy::large_enum_variant, reason = "a task has one, and it never moves")]
enum Shortcut {
    Blockwise(Blockwise),
    /// A round trip of these integers by [`columns`].
    Columns(Integer),
}

pub(super) struct Tile {
    pub arch: Arch,
    format: Format,
    noise_key: u32,
    /// Aims that equal the steps are not kept apart.
    pub uses: Uses,
    /// The steps and the aims of its blocks, for [`Self::spread`].
    pub blocks: [Steps; 2],
    elements: [Steps; 2],
    shortcut: Option<Shortcut>,
    /// Whether the shortcut can work with the present steps, which `elements` then lack.
    skips_elements: bool,
    octets: Vec<u64>,
}

impl Tile {
    pub fn new(arch: Arch, layout: &Layout, cols: usize, uses: Uses) -> Self {
        let format = layout.format();
        let shortcut = (Blockwise::new(arch, layout, uses).map(Shortcut::Blockwise))
            .or_else(|| columns::integer(layout, uses).map(Shortcut::Columns));
        let uses = if format.rounding == Rounding::Quotient { Uses::DECODING } else { uses };
        let blocks = [(); 2].map(|()| Steps::new(cols.div_ceil(layout.block_cols()) + 1, format));
        let elements = [(); 2].map(|()| Steps::new(0, format));
        let (noise_key, octets) = (layout.scheme().noise_key(), vec![0; cols.div_ceil(32) * 4 + 1]);
        Self {
            arch,
            format,
            noise_key,
            uses,
            blocks,
            elements,
            shortcut,
            skips_elements: false,
            octets,
        }
    }

    /// Gives the first `count` elements their blocks' steps. The first block is `sides[0]` long.
    /// The blocks' `ranges`, if known, may show that no value saturates.
    #[inline(always)]
    pub fn spread<S: Simd>(
        &mut self,
        simd: S,
        count: usize,
        sides: [usize; 2],
        ranges: Option<&Ranges>,
    ) {
        self.skips_elements = match &mut self.shortcut {
            Some(Shortcut::Blockwise(own)) => own.set(simd, &self.blocks[0], count, ranges),
            Some(Shortcut::Columns(_)) => columns::can_divide(&self.blocks[0], count),
            None => false,
        };
        let kinds = self.blocks.iter().zip(&mut self.elements);
        for ((blocks, elements), used) in kinds.zip([self.uses.steps, self.uses.aims]) {
            if used && !self.skips_elements {
                elements.spread(blocks, count, sides, &self.format);
            }
        }
    }

    /// Whether [`Self::decode`] asks memory for the coming words by itself.
    pub fn streams(&self) -> bool {
        self.blockwise().is_some() && Blockwise::streams(self.format)
    }

    fn shortcut(&self) -> Option<&Shortcut> {
        self.shortcut.as_ref().filter(|_| self.skips_elements)
    }

    fn blockwise(&self) -> Option<&Blockwise> {
        if let Shortcut::Blockwise(own) = self.shortcut()? { Some(own) } else { None }
    }

    /// Calls `rule` with each value's index, the value, its step, its aim and its noise.
    #[inline(always)]
    fn each(&self, values: Values<'_>, mut rule: impl FnMut(usize, f32, Step, Step, f32)) {
        let steps = &self.elements[usize::from(!self.uses.steps)];
        let aims = &self.elements[usize::from(self.uses.aims)];
        let (key, mut ahead) = (self.noise_key, values.ahead);
        for (start, input) in (0..).step_by(BURST).zip(values.own.chunks(BURST)) {
            ahead.ask(input.len().div_ceil(MAX_LANES));
            let (own, first) = (start..start + input.len(), (values.first + start) as u32);
            let (scales, origins) = (&steps.scales[own.clone()], &steps.origins[own.clone()]);
            let (aim_scales, aim_origins) = (&aims.scales[own.clone()], &aims.origins[own]);
            for (i, &value) in input.iter().enumerate() {
                // SAFETY: all four are as long as the input. A check would leave a scalar tail.
                let (step, aim) = unsafe {
                    let step = |scales: &[f32], origins: &[f32]| Step {
                        scale: *scales.get_unchecked(i),
                        origin: *origins.get_unchecked(i),
                    };
                    (step(scales, origins), step(aim_scales, aim_origins))
                };
                rule(
                    start + i,
                    value,
                    step,
                    aim,
                    noise::uniform(key, first.wrapping_add(i as u32)),
                );
            }
        }
    }

    /// Writes `rule` of each value, its step, its aim and its noise.
    #[inline(always)]
    fn apply<O: Copy>(
        &self,
        values: Values<'_>,
        output: &mut [O],
        rule: impl Fn(f32, Step, Step, f32) -> O,
    ) {
        assert!(output.len() >= values.own.len());
        self.each(
            values,
            #[inline(always)]
            // SAFETY: in bounds by the assertion.
            |i, value, step, aim, noise| unsafe {
                *output.get_unchecked_mut(i) = rule(value, step, aim, noise)
            },
        );
    }

    pub fn encode(&mut self, values: Values<'_>, output: Output<'_, u32>) {
        match self.blockwise() {
            Some(blockwise) if blockwise.packs(values.own.len()) => {
                output.by_vectors(|outlet| blockwise.encode(values, outlet));
            }
            _ => output.at_once(|words| self.encode_padded(values, words)),
        }
    }

    fn encode_padded(&mut self, values: Values<'_>, words: &mut [u32]) {
        let (bits, count) = (self.format.bits(), values.own.len());
        match bits {
            16 => self.encode_as(values, cast_slice_mut(words), |field| field as u16),
            8 => self.encode_bytes(values, cast_slice_mut(words)),
            _ => {
                let mut octets = std::mem::take(&mut self.octets);
                self.encode_bytes(values, cast_slice_mut(&mut octets));
                self.arch.vectorize(
                    #[inline(always)]
                    || octets::pack(bits, &octets, words),
                );
                self.octets = octets;
            }
        }
        // A row is padded with zeros.
        if let (Some(last), used @ 1..) = (words.last_mut(), count * bits % 32) {
            *last &= bits::mask(used);
        }
    }

    fn encode_bytes(&self, values: Values<'_>, bytes: &mut [u8]) {
        match self.blockwise() {
            Some(blockwise) => {
                blockwise.encode_bytes(values, &mut bytes[..values.own.len().next_multiple_of(4)])
            }
            None => self.encode_as(values, bytes, |field| field as u8),
        }
    }

    fn encode_as<T: Copy>(&self, values: Values<'_>, fields: &mut [T], narrow: impl Fn(u32) -> T) {
        let (format, table) = (self.format, self.format.element.table());
        self.arch.vectorize(
            #[inline(always)]
            || {
                for_encoders!(
                    format,
                    match (format.element, table.as_array::<32>()) {
                        // The search of a codebook vectorizes only if its length is a constant.
                        (Element::Table(_), Some(&table)) =>
                            self.encode_by(values, fields, narrow, &table, format),
                        _ => self.encode_by(values, fields, narrow, table, format),
                    }
                )
            },
        );
    }

    #[inline(always)]
    fn encode_by<T: Copy>(
        &self,
        values: Values<'_>,
        fields: &mut [T],
        narrow: impl Fn(u32) -> T,
        table: &[f32],
        format: Format,
    ) {
        self.apply(
            values,
            fields,
            #[inline(always)]
            |x, _, aim, noise| narrow(element::encode(x, aim, noise, table, format)),
        );
    }

    pub fn round_trip(&mut self, values: Values<'_>, output: Output<'_>) {
        match (self.shortcut(), self.format.element) {
            (Some(Shortcut::Blockwise(own)), _) => {
                output.by_vectors(|outlet| own.round_trip(values, outlet))
            }
            (Some(&Shortcut::Columns(integer)), _) => output.by_vectors(|outlet| {
                let steps = &self.blocks[0];
                self.arch.dispatch(columns::RoundTrip { integer, steps, values, outlet });
            }),
            (None, Element::Table(_)) => {
                output.at_once(|floats| self.round_trip_by_fields(values, floats))
            }
            (None, _) => output.at_once(|floats| self.round_trip_fused(values, floats)),
        }
    }

    /// One loop that searched a table and then looked in it would not vectorize.
    fn round_trip_by_fields(&mut self, values: Values<'_>, output: &mut [f32]) {
        let mut octets = std::mem::take(&mut self.octets);
        self.encode_bytes(values, cast_slice_mut(&mut octets));
        self.decode_to(cast_slice(&octets), Fields::Bytes, Output::over(output));
        self.octets = octets;
        for (own, &value) in output.iter_mut().zip(values.own) {
            *own = element::unless_nan(value, *own);
        }
    }

    fn round_trip_fused(&self, values: Values<'_>, output: &mut [f32]) {
        let (format, table) = (self.format, self.format.element.table());
        self.arch.vectorize(
            #[inline(always)]
            || {
                for_encoders!(
                    format,
                    self.apply(
                        values,
                        output,
                        #[inline(always)]
                        |x, step, aim, noise| {
                            let field = element::encode(x, aim, noise, table, format);
                            element::unless_nan(x, element::decode(field, step, table, format))
                        }
                    )
                )
            },
        );
    }

    pub fn gradient(&self, values: Values<'_>, upstream: &[f32], output: &mut [f32]) {
        let format = self.format;
        self.arch.vectorize(
            #[inline(always)]
            || {
                for_encoders!(
                    format,
                    self.apply(
                        values,
                        output,
                        #[inline(always)]
                        |x, _, aim, noise| element::saturates(x, aim, noise, format).into()
                    )
                );
                for (output, &own) in output.iter_mut().zip(upstream) {
                    *output = if *output == 0.0 { own } else { 0.0 };
                }
            },
        );
    }

    /// Writes each value's gradient, and its terms of the gradients of its scale and its origin.
    pub fn slopes(
        &self,
        values: Values<'_>,
        upstream: &[f32],
        [passed, scales, origins]: [&mut [f32]; 3],
    ) {
        let (format, table) = (self.format, self.format.element.table());
        assert_eq!(
            [upstream.len(), passed.len(), scales.len(), origins.len()],
            [values.own.len(); 4]
        );
        self.arch.vectorize(
            #[inline(always)]
            || {
                for_encoders!(
                    format,
                    self.each(
                        values,
                        #[inline(always)]
                        |i, x, step, aim, noise| {
                            let field = element::encode(x, aim, noise, table, format);
                            let saturates = element::saturates(x, aim, noise, format);
                            let slopes = learned::slopes(x, field, saturates, step, table, format);
                            // SAFETY: in bounds by the assertion.
                            unsafe {
                                let own = *upstream.get_unchecked(i);
                                *passed.get_unchecked_mut(i) = if saturates { 0.0 } else { own };
                                *scales.get_unchecked_mut(i) = own * slopes.scale;
                                *origins.get_unchecked_mut(i) = own * slopes.origin;
                            }
                        }
                    )
                )
            },
        );
    }

    pub fn decode(&mut self, words: &[u32], output: Output<'_>) {
        match (self.format.bits(), self.blockwise()) {
            (16, _) => self.decode_to(cast_slice(words), Fields::Shorts, output),
            (8, _) => self.decode_to(cast_slice(words), Fields::Bytes, output),
            (4, Some(blockwise)) => {
                output.by_vectors(|outlet| blockwise.decode(Fields::Nibbles(words), outlet));
            }
            (2, Some(blockwise)) => {
                output.by_vectors(|outlet| blockwise.decode(Fields::Crumbs(words), outlet));
            }
            (bits, _) => {
                self.arch.vectorize(
                    #[inline(always)]
                    || octets::unpack(bits, words, &mut self.octets),
                );
                self.decode_to(cast_slice(&self.octets), Fields::Bytes, output);
            }
        }
    }

    fn decode_to<'a, T: Pod + Into<u32>>(
        &self,
        fields: &'a [T],
        kind: fn(&'a [T]) -> Fields<'a>,
        output: Output<'_>,
    ) {
        let fields = &fields[..output.len()];
        match self.blockwise() {
            Some(blockwise) => output.by_vectors(|outlet| blockwise.decode(kind(fields), outlet)),
            None => output.at_once(|values| {
                self.arch.vectorize(
                    #[inline(always)]
                    || self.decode_from(fields, values),
                )
            }),
        }
    }

    #[inline(always)]
    fn decode_from<T: Pod + Into<u32>>(&self, fields: &[T], values: &mut [f32]) {
        let (format, table) = (self.format, self.format.element.table());
        let steps = self.elements[0].scales.iter().zip(self.elements[0].origins.iter());
        for_decoders!(format, {
            for ((value, &field), (&scale, &origin)) in values.iter_mut().zip(fields).zip(steps) {
                *value = element::decode(field.into(), Step { scale, origin }, table, format);
            }
        });
    }
}
