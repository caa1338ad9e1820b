//! The ways of rounding a value to a level.

/// How a value becomes a level. All but the first two multiply it by the scale's reciprocal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Rounding {
    /// Divides by the scale, with ties to even.
    Quotient,
    /// Keeps the sign of what is past a threshold.
    Threshold,
    Even,
    TiesAway,
    TiesUp,
    TiesToZero,
    Stochastic,
}
