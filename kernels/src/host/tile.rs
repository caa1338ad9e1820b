//! Encoding and decoding one piece of a row.
//!
//! A tile's steps are first written out for each element. Every granularity is then the same
//! flat loop, which the compiler vectorizes for the instruction set that it is inlined into.

use bytemuck::{cast_slice, cast_slice_mut};

use super::fields;
use crate::{
    element::{Element, Half},
    format::Step,
};

/// Steps are written this many at a time, past the block's end if need be.
const STRIDE: usize = 16;

pub(super) struct Tile {
    element: Element,
    scales: Vec<f32>,
    zeros: Vec<f32>,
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
    pub fn new(element: Element, cols: usize) -> Self {
        let scales = vec![0.0; cols + STRIDE];
        Self { element, zeros: scales.clone(), scales, octets: vec![0; cols.div_ceil(32) * 4 + 1] }
    }

    /// Sets the step of `count` elements. Blocks must be set from left to right.
    #[inline(always)]
    pub fn set(&mut self, start: usize, count: usize, step: Step) {
        let mut at = start;
        while at < start + count {
            self.scales[at..at + STRIDE].fill(step.scale);
            self.zeros[at..at + STRIDE].fill(step.zero);
            at += STRIDE;
        }
    }

    /// Writes `rule` of each value and its step.
    #[inline(always)]
    fn apply<I: Copy, O>(
        (scales, zeros): (&[f32], &[f32]),
        input: &[I],
        output: &mut [O],
        rule: impl Fn(I, Step) -> O,
    ) {
        let count = input.len().min(output.len());
        let (input, output) = (&input[..count], &mut output[..count]);
        let (scales, zeros) = (&scales[..count], &zeros[..count]);
        for i in 0..count {
            output[i] = rule(input[i], Step { scale: scales[i], zero: zeros[i] });
        }
    }

    #[inline(always)]
    pub fn encode(&mut self, values: &[f32], words: &mut [u32]) {
        let steps = (&self.scales[..], &self.zeros[..]);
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
        let steps = (&self.scales[..], &self.zeros[..]);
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
    pub fn round_trip(&self, input: &[f32], output: &mut [f32]) {
        for_element!(self.element, |element| {
            let rule = |x, step| element.round_trip(x, step);
            Self::apply((&self.scales, &self.zeros), input, output, rule)
        });
    }

    #[inline(always)]
    pub fn saturation(&self, input: &[f32], output: &mut [f32]) {
        for_element!(self.element, |element| {
            let rule = |x, step| if element.saturates(x, step) { 1.0 } else { 0.0 };
            Self::apply((&self.scales, &self.zeros), input, output, rule)
        });
    }
}
