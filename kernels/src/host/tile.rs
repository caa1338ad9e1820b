//! Encoding and decoding one piece of a row.
//!
//! A tile's steps are first written out for each element. Every granularity is then the same
//! flat loop, which the compiler vectorizes for the instruction set that it is inlined into.

use bytemuck::{cast_slice, cast_slice_mut};

use super::{
    fields,
    memory::{Aligned, prefetch_all},
};
use crate::{
    element::{Element, Half},
    format::{Format, Step},
};

/// Steps are written this many at a time, past the block's end if need be.
const STRIDE: usize = 16;
/// The values between two rounds of prefetching.
const BURST: usize = 256;

pub(super) struct Tile {
    element: Element,
    is_affine: bool,
    scales: Aligned,
    zeros: Aligned,
    octets: Vec<u64>,
}

/// Gives each kind of element its own copy of a loop, with no branch inside.
macro_rules! for_element {
    ($of:expr, |$element:ident| $body:expr) => {
        match $of {
            Element::Integer(integer) => {
                let $element = Element::Integer(integer);
                $body
            }
            Element::Half(Half::F16) => {
                let $element = Element::Half(Half::F16);
                $body
            }
            Element::Half(Half::Bf16) => {
                let $element = Element::Half(Half::Bf16);
                $body
            }
        }
    };
}

impl Tile {
    pub fn new(format: Format, cols: usize) -> Self {
        let [scales, mut zeros] = [cols + STRIDE; 2].map(Aligned::new);
        zeros.fill(format.implied_zero());
        let octets = vec![0; cols.div_ceil(32) * 4 + 1];
        Self { element: format.element, is_affine: format.is_affine(), scales, zeros, octets }
    }

    /// Sets the steps of the first `count` elements, in blocks of `side` after one of `first`.
    #[inline(always)]
    pub fn set(&mut self, count: usize, [first, side]: [usize; 2], step: impl Fn(usize) -> Step) {
        let (scales, zeros) =
            (&mut self.scales[..count + STRIDE], &mut self.zeros[..count + STRIDE]);
        let (mut at, mut end, mut block) = (0, first, 0);
        while at < count {
            let (Step { scale, zero }, stop) = (step(block), end.min(count));
            while at < stop {
                // SAFETY: `at` is below `count`. A check here would take longer than the stores.
                unsafe {
                    scales.get_unchecked_mut(at..at + STRIDE).fill(scale);
                    if self.is_affine {
                        zeros.get_unchecked_mut(at..at + STRIDE).fill(zero);
                    }
                }
                at += STRIDE;
            }
            (at, end, block) = (stop, end + side, block + 1);
        }
    }

    /// Writes `rule` of each value and its step, and on the way asks memory for `ahead`.
    #[inline(always)]
    fn apply<I: Copy, O>(
        (scales, zeros, ahead): (&[f32], &[f32], &[f32]),
        input: &[I],
        output: &mut [O],
        rule: impl Fn(I, Step) -> O,
    ) {
        // Decoding has nothing to ask for.
        let burst = if ahead.is_empty() { input.len().max(1) } else { BURST };
        for (index, (input, output)) in
            input.chunks(burst).zip(output.chunks_mut(burst)).enumerate()
        {
            let start = index * burst;
            // A processor drops prefetches that come all at once.
            prefetch_all(ahead.get(start..start + BURST).unwrap_or_default());
            let steps = scales[start..].iter().zip(&zeros[start..]);
            for ((output, &input), (&scale, &zero)) in output.iter_mut().zip(input).zip(steps) {
                *output = rule(input, Step { scale, zero });
            }
        }
    }

    #[inline(always)]
    pub fn encode(&mut self, values: &[f32], ahead: &[f32], words: &mut [u32]) {
        let steps = (&self.scales[..], &self.zeros[..], ahead);
        match self.element {
            Element::Integer(integer) if integer.bits <= 8 => {
                let bytes: &mut [u8] = cast_slice_mut(&mut self.octets);
                Self::apply(steps, values, bytes, |x, step| integer.encode(x, step) as u8);
                bytes[values.len()..values.len().next_multiple_of(32)].fill(0);
                fields::pack(integer.bits as usize, &self.octets, words);
            }
            wide => {
                let shorts: &mut [u16] = cast_slice_mut(words);
                shorts[values.len()..].fill(0);
                for_element!(wide, |element| {
                    Self::apply(steps, values, shorts, |x, step| element.encode(x, step) as u16)
                });
            }
        }
    }

    #[inline(always)]
    pub fn decode(&mut self, words: &[u32], values: &mut [f32]) {
        let steps = (&self.scales[..], &self.zeros[..], &[][..]);
        match self.element {
            element @ Element::Integer(integer) if integer.bits <= 8 => {
                fields::unpack(integer.bits as usize, words, &mut self.octets);
                let bytes: &[u8] = cast_slice(&self.octets);
                Self::apply(steps, bytes, values, |field, step| element.decode(field.into(), step));
            }
            wide => for_element!(wide, |element| {
                let shorts: &[u16] = cast_slice(words);
                Self::apply(steps, shorts, values, |field, step| element.decode(field.into(), step))
            }),
        }
    }

    #[inline(always)]
    pub fn round_trip(&self, input: &[f32], ahead: &[f32], output: &mut [f32]) {
        for_element!(self.element, |element| {
            let rule = |x, step| element.round_trip(x, step);
            Self::apply((&self.scales, &self.zeros, ahead), input, output, rule)
        });
    }

    #[inline(always)]
    pub fn saturation(&self, input: &[f32], ahead: &[f32], output: &mut [f32]) {
        for_element!(self.element, |element| {
            let rule = |x, step| if element.saturates(x, step) { 1.0 } else { 0.0 };
            Self::apply((&self.scales, &self.zeros, ahead), input, output, rule)
        });
    }
}
