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

use super::broadcast::Steps;
use crate::{host::{tile::blockwise::{Blockwise, Codes}, simd::{specialize::{for_decoders, for_encoders}, lanes::{MAX_LANES, Vectorize}}, runtime::memory::{Ahead, Output}, ranges::Ranges}, format::{encoding, bits, element::{self, Element, Integer}, Format, rounding::Rounding, noise, packing, qparams::QParams}, Layout, rules::learned};

/// A tile's values and steps fit in a 32 KiB cache.
pub(crate) const TILE_COLS: usize = 1024;
/// The values between two rounds of prefetching.
const BURST: usize = 256;

/// Whether a tile will decode, and whether it will encode.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Uses {
    pub steps: bool,
    pub inverses: bool,
    /// Whether it encodes for no gradient.
    pub only_rounds: bool,
}

impl Uses {
    pub const DECODING: Self = Self { steps: true, inverses: false, only_rounds: false };
    pub const ROUND_TRIP: Self = Self { steps: true, inverses: true, only_rounds: true };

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
pub(crate) struct Values<'a> {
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

pub(crate) struct Tile {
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
        block_sizes: [usize; 2],
        ranges: Option<&Ranges>,
    ) {
        self.skips_elements = match &mut self.shortcut {
            Some(Shortcut::Blockwise(own)) => own.set(simd, &self.blocks[0], count, ranges),
            Some(Shortcut::Columns(_)) => columns::can_divide(&self.blocks[0], count),
            None => false,
        };
        let kinds = self.blocks.iter().zip(&mut self.elements);
        for ((blocks, elements), used) in kinds.zip([self.uses.steps, self.uses.inverses]) {
            if used && !self.skips_elements {
                elements.spread(blocks, count, block_sizes, &self.format);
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
    fn each(&self, values: Values<'_>, mut rule: impl FnMut(usize, f32, QParams, QParams, f32)) {
        let steps = &self.elements[usize::from(!self.uses.steps)];
        let inverses = &self.elements[usize::from(self.uses.inverses)];
        let (key, mut ahead) = (self.noise_key, values.ahead);
        for (start, input) in (0..).step_by(BURST).zip(values.own.chunks(BURST)) {
            ahead.ask(input.len().div_ceil(MAX_LANES));
            let (own, first) = (start..start + input.len(), (values.first + start) as u32);
            let (scales, zero_points) = (&steps.scales[own.clone()], &steps.zero_points[own.clone()]);
            let (inverse_scales, inverse_zero_points) = (&inverses.scales[own.clone()], &inverses.zero_points[own]);
            for (i, &value) in input.iter().enumerate() {
                // SAFETY: all four are as long as the input. A check would leave a scalar tail.
                let (step, inverse) = unsafe {
                    let step = |scales: &[f32], zero_points: &[f32]| QParams {
                        scale: *scales.get_unchecked(i),
                        zero_point: *zero_points.get_unchecked(i),
                    };
                    (step(scales, zero_points), step(inverse_scales, inverse_zero_points))
                };
                rule(
                    start + i,
                    value,
                    step,
                    inverse,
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
        rule: impl Fn(f32, QParams, QParams, f32) -> O,
    ) {
        assert!(output.len() >= values.own.len());
        self.each(
            values,
            #[inline(always)]
            // SAFETY: in bounds by the assertion.
            |i, value, step, inverse, noise| unsafe {
                *output.get_unchecked_mut(i) = rule(value, step, inverse, noise)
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
            16 => self.encode_as(values, cast_slice_mut(words), |code| code as u16),
            8 => self.encode_bytes(values, cast_slice_mut(words)),
            _ => {
                let mut octets = std::mem::take(&mut self.octets);
                self.encode_bytes(values, cast_slice_mut(&mut octets));
                self.arch.vectorize(
                    #[inline(always)]
                    || packing::pack(bits, &octets, words),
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
            None => self.encode_as(values, bytes, |code| code as u8),
        }
    }

    fn encode_as<T: Copy>(&self, values: Values<'_>, codes: &mut [T], narrow: impl Fn(u32) -> T) {
        let (format, table) = (self.format, self.format.element.table());
        self.arch.vectorize(
            #[inline(always)]
            || {
                for_encoders!(
                    format,
                    match (format.element, table.as_array::<32>()) {
                        // The search of a codebook vectorizes only if its length is a constant.
                        (Element::Table(_), Some(&table)) =>
                            self.encode_by(values, codes, narrow, &table, format),
                        _ => self.encode_by(values, codes, narrow, table, format),
                    }
                )
            },
        );
    }

    #[inline(always)]
    fn encode_by<T: Copy>(
        &self,
        values: Values<'_>,
        codes: &mut [T],
        narrow: impl Fn(u32) -> T,
        table: &[f32],
        format: Format,
    ) {
        self.apply(
            values,
            codes,
            #[inline(always)]
            |x, _, inverse, noise| narrow(encoding::encode(x, inverse, noise, table, format)),
        );
    }

    pub fn fake_quant(&mut self, values: Values<'_>, output: Output<'_>) {
        match (self.shortcut(), self.format.element) {
            (Some(Shortcut::Blockwise(own)), _) => {
                output.by_vectors(|outlet| own.fake_quant(values, outlet))
            }
            (Some(&Shortcut::Columns(integer)), _) => output.by_vectors(|outlet| {
                let steps = &self.blocks[0];
                self.arch.dispatch(columns::FakeQuant { integer, steps, values, outlet });
            }),
            (None, Element::Table(_)) => {
                output.at_once(|floats| self.fake_quant_by_fields(values, floats))
            }
            (None, _) => output.at_once(|floats| self.fake_quant_fused(values, floats)),
        }
    }

    /// One loop that searched a table and then looked in it would not vectorize.
    fn fake_quant_by_fields(&mut self, values: Values<'_>, output: &mut [f32]) {
        let mut octets = std::mem::take(&mut self.octets);
        self.encode_bytes(values, cast_slice_mut(&mut octets));
        self.decode_to(cast_slice(&octets), Codes::Bytes, Output::over(output));
        self.octets = octets;
        for (own, &value) in output.iter_mut().zip(values.own) {
            *own = encoding::unless_nan(value, *own);
        }
    }

    fn fake_quant_fused(&self, values: Values<'_>, output: &mut [f32]) {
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
                        |x, step, inverse, noise| {
                            let code = encoding::encode(x, inverse, noise, table, format);
                            encoding::unless_nan(x, encoding::decode(code, step, table, format))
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
                        |x, _, inverse, noise| encoding::saturates(x, inverse, noise, format).into()
                    )
                );
                for (output, &own) in output.iter_mut().zip(upstream) {
                    *output = if *output == 0.0 { own } else { 0.0 };
                }
            },
        );
    }

    /// Writes each value's gradient, and its terms of the gradients of its scale and its zero point.
    pub fn slopes(
        &self,
        values: Values<'_>,
        upstream: &[f32],
        [passed, scales, zero_points]: [&mut [f32]; 3],
    ) {
        let (format, table) = (self.format, self.format.element.table());
        assert_eq!(
            [upstream.len(), passed.len(), scales.len(), zero_points.len()],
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
                        |i, x, step, inverse, noise| {
                            let code = encoding::encode(x, inverse, noise, table, format);
                            let saturates = encoding::saturates(x, inverse, noise, format);
                            let slopes = learned::slopes(x, code, saturates, step, table, format);
                            // SAFETY: in bounds by the assertion.
                            unsafe {
                                let own = *upstream.get_unchecked(i);
                                *passed.get_unchecked_mut(i) = if saturates { 0.0 } else { own };
                                *scales.get_unchecked_mut(i) = own * slopes.scale;
                                *zero_points.get_unchecked_mut(i) = own * slopes.zero_point;
                            }
                        }
                    )
                )
            },
        );
    }

    pub fn decode(&mut self, words: &[u32], output: Output<'_>) {
        match (self.format.bits(), self.blockwise()) {
            (16, _) => self.decode_to(cast_slice(words), Codes::Shorts, output),
            (8, _) => self.decode_to(cast_slice(words), Codes::Bytes, output),
            (4, Some(blockwise)) => {
                output.by_vectors(|outlet| blockwise.decode(Codes::Nibbles(words), outlet));
            }
            (2, Some(blockwise)) => {
                output.by_vectors(|outlet| blockwise.decode(Codes::Crumbs(words), outlet));
            }
            (bits, _) => {
                self.arch.vectorize(
                    #[inline(always)]
                    || packing::unpack(bits, words, &mut self.octets),
                );
                self.decode_to(cast_slice(&self.octets), Codes::Bytes, output);
            }
        }
    }

    fn decode_to<'a, T: Pod + Into<u32>>(
        &self,
        codes: &'a [T],
        kind: fn(&'a [T]) -> Codes<'a>,
        output: Output<'_>,
    ) {
        let codes = &codes[..output.len()];
        match self.blockwise() {
            Some(blockwise) => output.by_vectors(|outlet| blockwise.decode(kind(codes), outlet)),
            None => output.at_once(|values| {
                self.arch.vectorize(
                    #[inline(always)]
                    || self.decode_from(codes, values),
                )
            }),
        }
    }

    #[inline(always)]
    fn decode_from<T: Pod + Into<u32>>(&self, codes: &[T], values: &mut [f32]) {
        let (format, table) = (self.format, self.format.element.table());
        let steps = self.elements[0].scales.iter().zip(self.elements[0].zero_points.iter());
        for_decoders!(format, {
            for ((value, &code), (&scale, &zero_point)) in values.iter_mut().zip(codes).zip(steps) {
                *value = encoding::decode(code.into(), QParams { scale, zero_point }, table, format);
            }
        });
    }
}
