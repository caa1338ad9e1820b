//! Checking and binding operands, and dividing work among units.
//!
//! These words recur in all kernels:
//!
//! - A *team* is a power of two of neighbouring units that work on one thing, each as a *lane*.
//! - A *chunk* is the neighbouring values or codes of a row that a unit loads at a time.
//! - A *K-tile* is the part of a matmul's reduction axis that a team takes at a time.
//! - A *level* is a code's value before it is scaled.

pub(crate) mod geometry;
pub(crate) mod operand;
pub(crate) mod teams;
