//! Copies of a loop for the kinds of format. In each the kind is a constant, so the rules' branches
//! fold away and the loop vectorizes.

/// Runs `$body` with `$format` rebuilt from the first row that it matches, or else as it is.
///
/// Each value in a row is both a pattern and an expression.
macro_rules! with_known {
    ($format:ident, $body:expr, else $other:expr, $([$($codes:tt)*]),* $(,)?) => {
        match $format {
            $($crate::format::Format { $($codes)*, .. } => {
                let $format = $crate::format::Format { $($codes)*, ..$format };
                $body
            })*
            _ => $other,
        }
    };
    ($format:ident, $body:expr, $($rows:tt)*) => {
        $crate::host::simd::specialize::with_known!($format, $body, else $body, $($rows)*)
    };
}

pub(crate) use with_known;

/// Runs `$body` with `$side` a constant, if it is one of these lengths of a block. The body gives
/// the blocks that it has done, and for any other length none are.
macro_rules! with_side {
    ($block_size:ident in [$($usual:literal),*], $body:expr) => {
        match $block_size {
            $($usual => {
                let $block_size: usize = $usual;
                $body
            })*
            _ => 0,
        }
    };
}

pub(crate) use with_side;

macro_rules! for_decoders {
    ($format:ident, $body:expr) => {{
        use $crate::{element::Element, format::ZeroKind};
        $crate::host::simd::specialize::with_known!(
            $format,
            $body,
            [element: Element::Integer(kind), zero_point: ZeroKind::Implied],
            [element: Element::Integer(kind), zero_point: ZeroKind::ZeroPoint],
            [element: Element::Integer(kind), zero_point: ZeroKind::Offset],
            [element: Element::Float(kind), zero_point: ZeroKind::Implied],
            [element: Element::Table(kind), zero_point: ZeroKind::Implied],
            [element: Element::Sign, zero_point: ZeroKind::Implied],
        )
    }};
}

pub(crate) use for_decoders;

macro_rules! for_encoders {
    ($format:ident, $body:expr) => {{
        use $crate::{
            element::Element,
            format::{ZeroKind, Rounding},
        };
        $crate::host::simd::specialize::with_known!(
            $format,
            $body,
            [element: Element::Integer(kind), zero_point: ZeroKind::Implied, rounding: Rounding::Quotient],
            [element: Element::Integer(kind), zero_point: ZeroKind::ZeroPoint, rounding: Rounding::Quotient],
            [element: Element::Integer(kind), zero_point: ZeroKind::Implied, rounding: Rounding::Threshold],
            [element: Element::Integer(kind), zero_point: ZeroKind::Implied, rounding: Rounding::TiesAway],
            [element: Element::Integer(kind), zero_point: ZeroKind::Implied, rounding: Rounding::TiesUp],
            [element: Element::Integer(kind), zero_point: ZeroKind::Offset, rounding: Rounding::TiesUp],
            [element: Element::Integer(kind), zero_point: ZeroKind::Implied, rounding: Rounding::Even],
            [element: Element::Integer(kind), zero_point: ZeroKind::Offset, rounding: Rounding::Even],
            [element: Element::Integer(kind), rounding: Rounding::Stochastic],
            [element: Element::Float(kind), zero_point: ZeroKind::Implied, rounding: Rounding::Even],
            [element: Element::Float(kind), zero_point: ZeroKind::Implied, rounding: Rounding::TiesToZero],
            [element: Element::Float(kind), zero_point: ZeroKind::Implied, rounding: Rounding::Stochastic],
            [element: Element::Table(kind), zero_point: ZeroKind::Implied, rounding: Rounding::Even],
            [element: Element::Sign, zero_point: ZeroKind::Implied, rounding: Rounding::Even],
        )
    }};
}

pub(crate) use for_encoders;
