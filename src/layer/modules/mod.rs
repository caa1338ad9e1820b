//! `qforward` on the modules of `burn::nn` that are built from other layers.
//!
//! A trait has one signature, so there is one for each number of arguments that `forward` takes.

mod attention;
mod feed_forward;
mod recurrent;
mod sequence;
mod traits;
mod transformer;

pub use self::traits::{PackedAttention, PackedMasked, PackedRecurrent};
