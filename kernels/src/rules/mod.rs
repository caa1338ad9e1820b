//! The rules that choose a block's qparams. They run both on the host and in kernels.

mod grid_search;
pub(crate) mod histogram;
pub(crate) mod learned;
pub(crate) mod mean;
pub(crate) mod min_max;
pub(crate) mod search;

use cubecl::prelude::*;

use crate::format::{
    Format,
    qparams::{QParams, RawQParams},
};

/// A block's stored qparams, and those that encode its values. ggml's rules encode with the scale
/// before it is rounded, so the second do not always follow from the first.
#[derive(CubeType, Clone, Copy, Default)]
#[expand(derive(Clone, Copy))]
pub(crate) struct Choice {
    pub stored: RawQParams,
    pub inverse: QParams,
}

/// The scale nearest to `wanted` that the format allows a block whose extent is `size`.
#[cube]
#[inline(always)]
fn bounded(wanted: f32, size: f32, #[comptime] format: Format) -> f32 {
    let limits = comptime![format.limits];
    let bits = wanted.to_bits().max(comptime![limits.low]).min(comptime![limits.high]);
    f32::from_bits(select(size == 0.0f32, comptime![limits.empty], bits))
}
