//! What this crate attaches to one of Burn's layers, and the calls that use it.

pub(crate) mod adapters;
mod batch_norm;
mod cache;
mod column_order;
mod convolution;
mod edit;
mod experts;
mod fake_quant_weight;
mod fused;
mod join;
mod matrix;
mod merge;
mod modules;
mod packed_param;
mod packed_weight;
mod params;
mod qforward;
mod state;
mod weight;

#[cfg(feature = "llm")]
pub(crate) use self::fused::activated;
pub use self::{
    batch_norm::FoldBatchNorm,
    cache::{Attention, KvCache, KvCacheConfig, KvStep, Rotary},
    convolution::PackedConv,
    experts::PackedExperts,
    fused::FusedLinear,
    modules::{PackedAttention, PackedMasked, PackedRecurrent},
    qforward::{PackedEmbedding, PackedLinear, PackedParam},
    weight::Weight,
};
pub(crate) use self::{
    edit::{Edited, Editor, edit_layers},
    fake_quant_weight::FakeQuantWeight,
    matrix::{as_matrix, as_rows, from_matrix, leaf_like, reshaped},
    merge::merge_adapters,
    packed_param::{move_packed, with_placeholder},
    packed_weight::PackedWeight,
    params::{FloatParam, check_roles, declared_params, float_params},
    state::{LayerState, LayerStates, Parts, activation_quantizer},
};
