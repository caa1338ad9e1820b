//! Scales and zero points, as plain numbers and as the words of a parameter buffer.

use crate::{
    Error, Layout, Result, bits,
    error::{check_capacity, check_length, check_range},
    format::{Format, Step},
};

/// A scale and a zero point for each block, in row-major order of [`Layout::grid`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Params {
    /// The distance between neighbouring codes.
    pub scales: Vec<f32>,
    /// The codes that stand for zero. Left empty, each is the scheme's own: the middle code if it
    /// is symmetric, and 0 if it is affine.
    pub zero_points: Vec<i32>,
}

impl Params {
    /// Scales without zero points.
    pub fn new(scales: impl Into<Vec<f32>>) -> Self {
        Self { scales: scales.into(), zero_points: Vec::new() }
    }

    /// Adds a zero point for each scale.
    #[must_use]
    pub fn with_zero_points(self, zero_points: impl Into<Vec<i32>>) -> Self {
        Self { zero_points: zero_points.into(), ..self }
    }

    /// Checks the values and packs them as a parameter buffer of `layout`. Each scale is rounded
    /// to the nearest value of the scheme's scale type.
    ///
    /// # Errors
    ///
    /// [`Error::Length`], [`Error::Scale`] or [`Error::OutOfRange`].
    pub fn pack(&self, layout: &Layout) -> Result<Vec<u32>> {
        let format = layout.format();
        check_length("scales", layout.blocks(), self.scales.len())?;
        if !self.zero_points.is_empty() {
            check_length("zero_points", layout.blocks(), self.zero_points.len())?;
        }
        let (min, max) = format.scale.map_or((1.0, 1.0), |scale| (scale.min(), scale.max()));
        let offset = format.element.code_offset();
        let implied = format.implied_zero() as i32 - offset;
        let (default, range) = match format.is_affine() {
            true => (0, format.element.code_range(0)),
            false => (implied, (implied.into(), implied.into())),
        };
        let step = |(index, &value): (usize, &f32)| {
            if !(min..=max).contains(&value) {
                return Err(Error::Scale { index, value, min, max });
            }
            let zero = self.zero_points.get(index).copied().unwrap_or(default);
            check_range("zero_points", index, zero.into(), range)?;
            Ok(Step { scale: value, zero: (zero + offset) as f32 })
        };
        let steps: Vec<_> = self.scales.iter().enumerate().map(step).collect::<Result<_>>()?;
        Ok(pack_steps(layout, &steps))
    }

    /// Reads a parameter buffer of `layout`.
    ///
    /// # Errors
    ///
    /// [`Error::Length`] if the buffer is short.
    pub fn unpack(layout: &Layout, words: &[u32]) -> Result<Self> {
        Ok(StepReader::checked(layout, words)?.params(0..layout.blocks()))
    }
}

pub(crate) fn pack_steps(layout: &Layout, steps: &[Step]) -> Vec<u32> {
    let mut words = vec![0; layout.param_words()];
    let (scales, zeros) = words.split_at_mut(layout.scale_words());
    write_steps(layout.format(), steps, scales, zeros);
    words
}

/// Packs steps from the start of both buffers, which must be zero.
#[inline(always)]
pub(crate) fn write_steps(format: Format, steps: &[Step], scales: &mut [u32], zeros: &mut [u32]) {
    match format.scale {
        None => {}
        Some(scale) if scale.bits() == 32 => {
            scales.iter_mut().zip(steps).for_each(|(word, step)| *word = scale.encode(step.scale));
        }
        Some(scale) => {
            let fields: &mut [u16] = bytemuck::cast_slice_mut(scales);
            for (field, step) in fields.iter_mut().zip(steps) {
                *field = scale.encode(step.scale) as u16;
            }
        }
    }
    if format.is_affine() {
        for (block, step) in steps.iter().enumerate() {
            bits::write(zeros, block, format.bits(), step.zero as u32);
        }
    }
}

/// Looks up blocks in a parameter buffer.
#[derive(Clone, Copy)]
pub(crate) struct StepReader<'a> {
    format: Format,
    scales: &'a [u32],
    zeros: &'a [u32],
}

impl<'a> StepReader<'a> {
    pub fn new(layout: &Layout, words: &'a [u32]) -> Self {
        let (scales, zeros) = words.split_at(layout.scale_words());
        Self { format: layout.format(), scales, zeros }
    }

    pub fn checked(layout: &Layout, words: &'a [u32]) -> Result<Self> {
        check_capacity("parameters", layout.param_words(), words.len())?;
        Ok(Self::new(layout, words))
    }

    #[inline(always)]
    pub fn step(&self, block: usize) -> Step {
        let read = |scale: crate::ScaleType| bits::read(self.scales, block, scale.bits());
        let scale = self.format.scale.map_or(1.0, |scale| scale.decode(read(scale)));
        Step { scale, zero: self.zero(block) }
    }

    #[inline(always)]
    pub fn zero(&self, block: usize) -> f32 {
        match self.format.is_affine() {
            true => bits::read(self.zeros, block, self.format.bits()) as f32,
            false => self.format.implied_zero(),
        }
    }

    /// Decodes the scales of consecutive blocks, in loops that vectorize.
    #[inline(always)]
    pub fn scales(&self, first: usize, scales: &mut [f32]) {
        let Some(scale) = self.format.scale else { return scales.fill(1.0) };
        match scale.half() {
            None => {
                scales.copy_from_slice(&bytemuck::cast_slice(self.scales)[first..][..scales.len()])
            }
            Some(half) => {
                let fields: &[u16] = bytemuck::cast_slice(self.scales);
                for (scale, &field) in scales.iter_mut().zip(&fields[first..]) {
                    *scale = half.decode(field.into());
                }
            }
        }
    }

    /// The same for the zero fields of an affine format whose `BITS` divide a byte.
    #[inline(always)]
    pub fn zeros<const BITS: usize>(&self, first: usize, zeros: &mut [f32]) {
        let (per_byte, count) = (8 / BITS, zeros.len());
        let head = (first.next_multiple_of(per_byte) - first).min(count);
        let bytes = &bytemuck::cast_slice::<_, u8>(self.zeros)[first.div_ceil(per_byte)..];
        for (zeros, &byte) in zeros[head..].chunks_exact_mut(per_byte).zip(bytes) {
            for (field, zero) in zeros.iter_mut().enumerate() {
                *zero = ((u32::from(byte) >> (field * BITS)) & bits::mask(BITS)) as f32;
            }
        }
        for index in (0..head).chain(count - (count - head) % per_byte..count) {
            zeros[index] = self.zero(first + index);
        }
    }

    pub fn params(&self, blocks: impl Iterator<Item = usize>) -> Params {
        let offset = self.format.element.code_offset();
        let plain = |step: Step| (step.scale, step.zero as i32 - offset);
        let (scales, zero_points) = blocks.map(|block| plain(self.step(block))).unzip();
        Params { scales, zero_points }
    }
}
