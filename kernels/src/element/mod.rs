//! What one field of a packed tensor means.
//!
//! Each kind of element has one file, with its scalar rule and the same rule in `#[cube]`. The
//! kernels know elements only through the functions here.

pub(crate) mod exact;
pub(crate) mod half;
pub(crate) mod integer;

use cubecl::prelude::*;

pub(crate) use self::{half::Half, integer::Integer};
use crate::format::Step;

/// Four neighbours in a row, which is what kernels load, encode and store at a time.
pub(crate) type Quad = Vector<f32, Const<4>>;
pub(crate) type Fields = Vector<u32, Const<4>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Element {
    Integer(Integer),
    Half(Half),
}

impl Element {
    #[inline(always)]
    pub fn bits(self) -> usize {
        match self {
            Self::Integer(integer) => integer.bits as usize,
            Self::Half(_) => 16,
        }
    }

    #[inline(always)]
    pub fn encode(self, value: f32, step: Step) -> u32 {
        match self {
            Self::Integer(integer) => integer.encode(value, step),
            Self::Half(half) => half.encode(value),
        }
    }

    #[inline(always)]
    pub fn decode(self, field: u32, step: Step) -> f32 {
        match self {
            Self::Integer(_) => Integer::decode(field, step),
            Self::Half(half) => half.decode(field),
        }
    }

    /// Encodes and decodes, but leaves NaN as it is.
    #[inline(always)]
    pub fn round_trip(self, value: f32, step: Step) -> f32 {
        let decoded = self.decode(self.encode(value, step), step);
        if value.is_nan() { value } else { decoded }
    }

    #[inline(always)]
    pub fn saturates(self, value: f32, step: Step) -> bool {
        match self {
            Self::Integer(integer) => integer.saturates(value, step),
            Self::Half(half) => value.abs() > half.max(),
        }
    }

    /// What is added to a user's code to give its field.
    pub fn code_offset(self) -> i32 {
        match self {
            Self::Integer(integer) if integer.signed => integer.middle() as i32,
            _ => 0,
        }
    }

    /// The range of valid codes that `code` is in, or should be.
    pub fn code_range(self, code: i32) -> (i64, i64) {
        let (low, high) = match self {
            Self::Integer(integer) => (integer.bottom(), integer.top()),
            Self::Half(half) if code < 0x8000 => (0, half.max_field()),
            Self::Half(half) => (0x8000, 0x8000 + half.max_field()),
        };
        let offset = i64::from(self.code_offset());
        (i64::from(low) - offset, i64::from(high) - offset)
    }
}

/// The scale and zero field of each value of a quad.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct Steps {
    pub scale: Quad,
    pub zero: Quad,
}

crate::copied::copied_on_deref!(StepsExpand);

#[cube]
pub(crate) fn encode(values: Quad, steps: Steps, #[comptime] element: Element) -> Fields {
    match element {
        Element::Integer(kind) => integer::encode(values, steps, kind),
        Element::Half(kind) => {
            let mut fields = Fields::empty();
            #[unroll]
            for i in 0..4usize {
                fields.insert(i, half::encode(values.extract(i), kind));
            }
            fields
        }
    }
}

/// The value of the field at `shift` in `word`, before scaling.
#[cube]
pub(crate) fn level(
    word: u32,
    zero: f32,
    #[comptime] shift: u32,
    #[comptime] element: Element,
) -> f32 {
    match element {
        Element::Integer(kind) => integer::level(word, zero, shift, kind),
        Element::Half(kind) => half::decode((word >> shift) & 0xffff, kind),
    }
}

/// Decodes the lowest field of each word.
#[cube]
pub(crate) fn decode(fields: Fields, steps: Steps, #[comptime] element: Element) -> Quad {
    let mut levels = Quad::empty();
    #[unroll]
    for i in 0..4usize {
        levels.insert(i, level(fields.extract(i), steps.zero.extract(i), 0u32, element));
    }
    levels * steps.scale
}

/// 1 where a value is beyond the codes, else 0.
#[cube]
pub(crate) fn saturation(values: Quad, steps: Steps, #[comptime] element: Element) -> Quad {
    let saturated = match element {
        Element::Integer(kind) => integer::saturates(values, steps, kind),
        Element::Half(kind) => {
            exact::without_nan(values).abs().greater_than(&Quad::new(comptime![kind.max()]))
        }
    };
    select_many(saturated, Quad::new(1.0f32), Quad::new(0.0f32))
}
