//! Copies of a loop for the common kinds of format. In each copy the kind is a constant, so the rules'
//! branches fold away and the loop vectorizes.

/// Runs `$body`, compiled for `$arch`, with `$format` rebuilt from the first row that it matches, or
/// else as it is. Each value in a row is both a pattern and an expression.
macro_rules! specialize {
    ($arch:expr, $format:ident, $body:expr, $([$($members:tt)*]),* $(,)?) => {
        $crate::host::simd::lanes::Vectorize::vectorize(
            $arch,
            #[inline(always)]
            || match $format {
                $($crate::format::Format { $($members)*, .. } => {
                    let $format = $crate::format::Format { $($members)*, ..$format };
                    $body
                })*
                _ => $body,
            },
        )
    };
}

macro_rules! for_decoders {
    ($arch:expr, $format:ident, $body:expr) => {{
        use $crate::format::{ZeroKind::*, element::Element::*};
        $crate::host::simd::specialize::specialize!(
            $arch,
            $format,
            $body,
            [element: Integer(kind), zero_point: Implied],
            [element: Integer(kind), zero_point: ZeroPoint],
            [element: Integer(kind), zero_point: Offset],
            [element: Float(kind), zero_point: Implied],
            [element: Table(kind), zero_point: Implied],
            [element: Sign, zero_point: Implied],
        )
    }};
}

macro_rules! for_encoders {
    ($arch:expr, $format:ident, $body:expr) => {{
        use $crate::format::{ZeroKind::*, element::Element::*, rounding::Rounding::*};
        $crate::host::simd::specialize::specialize!(
            $arch,
            $format,
            $body,
            [element: Integer(kind), zero_point: Implied, rounding: Quotient],
            [element: Integer(kind), zero_point: ZeroPoint, rounding: Quotient],
            [element: Integer(kind), zero_point: Implied, rounding: Threshold],
            [element: Integer(kind), zero_point: Implied, rounding: TiesAway],
            [element: Integer(kind), zero_point: Implied, rounding: TiesUp],
            [element: Integer(kind), zero_point: Offset, rounding: TiesUp],
            [element: Integer(kind), zero_point: Implied, rounding: Even],
            [element: Integer(kind), zero_point: Offset, rounding: Even],
            [element: Integer(kind), rounding: Stochastic],
            [element: Float(kind), zero_point: Implied, rounding: Even],
            [element: Float(kind), zero_point: Implied, rounding: TiesToZero],
            [element: Float(kind), zero_point: Implied, rounding: Stochastic],
            [element: Table(kind), zero_point: Implied, rounding: Even],
            [element: Sign, zero_point: Implied, rounding: Even],
        )
    }};
}

pub(crate) use {for_decoders, for_encoders, specialize};
