//! Looking up blocks in a parameter buffer.

use bytemuck::cast_slice;
use pulp::Arch;

use super::Params;
use crate::{
    Layout, Result, ScaleType, bits,
    error::check_capacity,
    format::{Format, Origin, SUPER_BLOCK, Scale},
    octets,
    step::{self, Stored},
};

/// The narrow fields that are unpacked at a time.
const PIECE: usize = 512;

#[derive(Clone, Copy)]
pub(crate) struct StepReader<'a> {
    layout: &'a Layout,
    scales: &'a [u32],
    origins: &'a [u32],
    outers: &'a [u32],
}

impl<'a> StepReader<'a> {
    pub fn new(layout: &'a Layout, words: &'a [u32]) -> Self {
        let (own, outers) = words.split_at(layout.outer_start());
        let (scales, origins) = own.split_at(layout.scale_words());
        Self { layout, scales, origins, outers }
    }

    pub fn checked(layout: &'a Layout, words: &'a [u32]) -> Result<Self> {
        check_capacity("parameters", layout.param_words(), words.len())?;
        Ok(Self::new(layout, words))
    }

    #[inline(always)]
    pub fn stored(&self, block: usize) -> Stored {
        let format = self.layout.format();
        Stored {
            scale: field(self.scales, block, format.scale_bits()),
            origin: field(self.origins, block, format.origin_bits()),
            outer: field(self.outers, self.layout.outer_of(block), format.outer_bits()),
        }
    }

    /// The steps of consecutive blocks, in loops that vectorize. Implied origins are left alone.
    pub fn fill(&self, arch: Arch, first: usize, scales: &mut [f32], origins: &mut [f32]) {
        arch.dispatch(
            #[inline(always)]
            || self.fill_inline(first, scales, origins),
        );
    }

    #[inline(always)]
    fn fill_inline(&self, first: usize, scales: &mut [f32], origins: &mut [f32]) {
        let format = self.layout.format();
        let [scale_bits, origin_bits] = [format.scale_bits(), format.origin_bits()];
        macro_rules! own {
            ($scale:expr) => {{
                let known = Format { scale: $scale, origin: Origin::Offset, ..format };
                unpack(self.scales, first, scale_bits, scales, |own| step::own_scale(own, known));
                if format.has_offset() {
                    unpack(self.origins, first, scale_bits, origins, |own| {
                        step::own_origin(own, known)
                    });
                }
            }};
        }
        match format.scale {
            Scale::None => scales.fill(1.0),
            Scale::Multiple { bits, zero } => own!(Scale::Multiple { bits, zero }),
            Scale::Float(ScaleType::F32) => own!(Scale::Float(ScaleType::F32)),
            Scale::Float(ScaleType::F16) => own!(Scale::Float(ScaleType::F16)),
            Scale::Float(ScaleType::Bf16) => own!(Scale::Float(ScaleType::Bf16)),
            Scale::Float(ScaleType::E8M0) => own!(Scale::Float(ScaleType::E8M0)),
            Scale::Float(ScaleType::E4M3 | ScaleType::PlainE4M3) => {
                own!(Scale::Float(ScaleType::E4M3))
            }
        }
        if format.origin == Origin::ZeroPoint {
            unpack(self.origins, first, origin_bits, origins, |own| own as i32 as f32);
        }
        if format.has_tensor_scale() {
            scales.iter_mut().for_each(|scale| *scale *= f32::from_bits(self.outers[0]));
        } else if format.has_super_blocks() {
            match SUPER_BLOCK / format.search_side() {
                8 => self.apply_outer::<8>(first, scales, origins),
                _ => self.apply_outer::<16>(first, scales, origins),
            }
        }
    }

    /// `BLOCKS` make a super-block.
    #[inline(always)]
    fn apply_outer<const BLOCKS: usize>(
        &self,
        first: usize,
        scales: &mut [f32],
        origins: &mut [f32],
    ) {
        let (format, grid_cols) = (self.layout.format(), self.layout.grid_cols());
        let (mut at, mut col, mut index) = (0, first % grid_cols, self.layout.outer_of(first));
        let multiply = |values: &mut [f32], factor: f32| match values.as_mut_array::<BLOCKS>() {
            Some(whole) => *whole = whole.map(|value| value * factor),
            None => values.iter_mut().for_each(|value| *value *= factor),
        };
        while at < scales.len() {
            let count = (BLOCKS - col % BLOCKS).min(grid_cols - col).min(scales.len() - at);
            let outer = step::outer(field(self.outers, index, format.outer_bits()), format);
            multiply(&mut scales[at..][..count], outer.scale);
            if format.has_offset() {
                multiply(&mut origins[at..][..count], outer.origin);
            }
            (at, index) = (at + count, index + 1);
            col = if col + count == grid_cols { 0 } else { col + count };
        }
    }

    pub fn params(&self) -> Params {
        let format = self.layout.format();
        let blocks = (0..self.layout.blocks()).map(|block| self.stored(block));
        let origins = blocks.clone().map(|stored| step::own_origin(stored.origin, format));
        let outers = (0..self.layout.outers())
            .map(|index| step::outer(field(self.outers, index, format.outer_bits()), format));
        let scales: Vec<_> = blocks.map(|stored| step::own_scale(stored.scale, format)).collect();
        let outer_scales: Vec<_> = outers.clone().map(|outer| outer.scale).collect();
        let params = Params::new(scales).with_outer_scales(outer_scales);
        if format.has_offset() {
            let outer_offsets: Vec<_> = outers.map(|outer| outer.origin).collect();
            params.with_offsets(origins.collect::<Vec<_>>()).with_outer_offsets(outer_offsets)
        } else if format.integer().is_some() {
            let zero_points = origins.map(|zero| zero as i32 - format.element.code_offset());
            params.with_zero_points(zero_points.collect::<Vec<_>>())
        } else {
            params
        }
    }
}

#[inline(always)]
fn field(words: &[u32], index: usize, bits: usize) -> u32 {
    if bits == 0 { 0 } else { bits::read(words, index, bits) }
}

/// Writes `decode` of each field from `first` on.
#[inline(always)]
fn unpack(
    words: &[u32],
    first: usize,
    bits: usize,
    output: &mut [f32],
    decode: impl Fn(u32) -> f32,
) {
    #[inline(always)]
    fn each<T: Copy + Into<u32>>(fields: &[T], output: &mut [f32], decode: impl Fn(u32) -> f32) {
        output.iter_mut().zip(fields).for_each(|(value, &field)| *value = decode(field.into()));
    }
    match bits {
        32 => each(&words[first..], output, decode),
        16 => each(&cast_slice::<_, u16>(words)[first..], output, decode),
        8 => each(&cast_slice::<_, u8>(words)[first..], output, decode),
        _ => {
            let (mut octets, skipped) = ([0u64; PIECE / 8 + 8], first % 32);
            for (start, output) in (first..).step_by(PIECE).zip(output.chunks_mut(PIECE)) {
                let count = bits::words_for(skipped + output.len(), bits);
                octets::unpack(bits, &words[start / 32 * bits..][..count], &mut octets);
                each(&cast_slice::<_, u8>(&octets)[skipped..], output, &decode);
            }
        }
    }
}
