//! Checking and binding operands, and dividing work among units.

pub(crate) mod geometry;
pub(crate) mod operand;
pub(crate) mod teams;
