//! The part of a scheme that kernels are compiled for.

use crate::{
    ScaleType,
    element::{Element, Half, Integer},
};

/// How a block's smallest and largest values give its scale and zero point.
///
/// The examples are for 8 signed bits. Unsigned codes are the same plus 128.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mapping {
    /// Codes -127 to 127, scale = absmax / 127.
    Symmetric,
    /// Codes -128 to 127, scale = absmax / 127.5, as PyTorch's symmetric observers give.
    FullRange,
    /// Codes -128 to 127, scale = max(min / -128, max / 127), so that nothing is clipped.
    NoClipping,
    /// Codes -128 to 127, scale = (max - min) / 255, and a stored zero point.
    Affine,
}

/// A block's scale, and the field that stands for zero.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Step {
    pub scale: f32,
    pub zero: f32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Format {
    pub element: Element,
    /// `None` for elements that stand for themselves.
    pub scale: Option<ScaleType>,
    /// The bits of an `f32`, which itself cannot be hashed.
    pub min_scale_bits: Option<u32>,
}

impl Format {
    pub fn unscaled(half: Half) -> Self {
        Self { element: Element::Half(half), scale: None, min_scale_bits: None }
    }

    pub fn integer(self) -> Option<Integer> {
        match self.element {
            Element::Integer(integer) => Some(integer),
            Element::Half(_) => None,
        }
    }

    pub fn bits(self) -> usize {
        self.element.bits()
    }

    pub fn scale_bits(self) -> usize {
        self.scale.map_or(0, ScaleType::bits)
    }

    pub fn is_affine(self) -> bool {
        self.integer().is_some_and(|integer| integer.mapping == Mapping::Affine)
    }

    pub fn zero_bits(self) -> usize {
        if self.is_affine() { self.bits() } else { 0 }
    }

    /// The field that stands for zero where none is stored.
    pub fn implied_zero(self) -> f32 {
        self.integer().map_or(0.0, |integer| integer.middle() as f32)
    }

    /// The fewest codes, at least four, that fill whole words.
    pub fn run(self) -> usize {
        (32 >> self.bits().trailing_zeros()).max(4)
    }

    /// The bounds on a fitted scale. The upper one keeps every decoded value finite.
    pub fn scale_bounds(self) -> (f32, f32) {
        let (Some(scale), Some(integer)) = (self.scale, self.integer()) else {
            return (1.0, 1.0);
        };
        let finite = scale.round_down((f32::MAX / integer.farthest_level() as f32).next_down());
        let floor = self.min_scale_bits.map_or(0.0, f32::from_bits);
        (floor.clamp(scale.min(), finite), finite)
    }

    /// The scale of a block of zeros.
    pub fn empty_scale(self) -> f32 {
        if self.min_scale_bits.is_some() { self.scale_bounds().0 } else { 1.0 }
    }
}
