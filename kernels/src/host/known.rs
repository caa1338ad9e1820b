//! Copies of a loop for the kinds of format. In each the kind is a constant, so the rules' branches
//! fold away and the loop vectorizes.

/// Runs `$body` with `$format` rebuilt from the first row that it matches, or else as it is.
///
/// Each value in a row is both a pattern and an expression.
macro_rules! with_known {
    ($format:ident, $body:expr, else $other:expr, $([$($fields:tt)*]),* $(,)?) => {
        match $format {
            $($crate::format::Format { $($fields)*, .. } => {
                let $format = $crate::format::Format { $($fields)*, ..$format };
                $body
            })*
            _ => $other,
        }
    };
    ($format:ident, $body:expr, $($rows:tt)*) => {
        $crate::host::known::with_known!($format, $body, else $body, $($rows)*)
    };
}

pub(super) use with_known;

/// Runs `$body` with `$side` a constant, if it is one of these lengths of a block. The body gives
/// the blocks that it has done, and for any other length none are.
macro_rules! with_side {
    ($side:ident in [$($usual:literal),*], $body:expr) => {
        match $side {
            $($usual => {
                let $side: usize = $usual;
                $body
            })*
            _ => 0,
        }
    };
}

pub(super) use with_side;

macro_rules! for_decoders {
    ($format:ident, $body:expr) => {{
        use $crate::{element::Element, format::Origin};
        $crate::host::known::with_known!(
            $format,
            $body,
            [element: Element::Integer(kind), origin: Origin::Implied],
            [element: Element::Integer(kind), origin: Origin::ZeroPoint],
            [element: Element::Integer(kind), origin: Origin::Offset],
            [element: Element::Float(kind), origin: Origin::Implied],
            [element: Element::Table(kind), origin: Origin::Implied],
            [element: Element::Sign, origin: Origin::Implied],
        )
    }};
}

pub(super) use for_decoders;

macro_rules! for_encoders {
    ($format:ident, $body:expr) => {{
        use $crate::{
            element::Element,
            format::{Origin, Rounding},
        };
        $crate::host::known::with_known!(
            $format,
            $body,
            [element: Element::Integer(kind), origin: Origin::Implied, rounding: Rounding::Quotient],
            [element: Element::Integer(kind), origin: Origin::ZeroPoint, rounding: Rounding::Quotient],
            [element: Element::Integer(kind), origin: Origin::Implied, rounding: Rounding::Threshold],
            [element: Element::Integer(kind), origin: Origin::Implied, rounding: Rounding::TiesAway],
            [element: Element::Integer(kind), origin: Origin::Implied, rounding: Rounding::TiesUp],
            [element: Element::Integer(kind), origin: Origin::Offset, rounding: Rounding::TiesUp],
            [element: Element::Integer(kind), origin: Origin::Implied, rounding: Rounding::Even],
            [element: Element::Integer(kind), origin: Origin::Offset, rounding: Rounding::Even],
            [element: Element::Integer(kind), rounding: Rounding::Stochastic],
            [element: Element::Float(kind), origin: Origin::Implied, rounding: Rounding::Even],
            [element: Element::Float(kind), origin: Origin::Implied, rounding: Rounding::TiesToZero],
            [element: Element::Float(kind), origin: Origin::Implied, rounding: Rounding::Stochastic],
            [element: Element::Table(kind), origin: Origin::Implied, rounding: Rounding::Even],
            [element: Element::Sign, origin: Origin::Implied, rounding: Rounding::Even],
        )
    }};
}

pub(super) use for_encoders;
