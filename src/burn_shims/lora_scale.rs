//! Keeping a LoRA adapter's scale in Burn's records, which hold only tensors and their ids.
//!
//! One more tensor would make older records fail to load. So the second factor's id is the first
//! one's, with the scale's bits XORed into its lower half.

use burn::module::LoraAdapter;

pub(crate) fn into_ids(mut adapter: LoraAdapter) -> LoraAdapter {
    // Inverted, so that a scale of zero does not give both factors one id.
    let bits = !(adapter.scale as f32).to_bits();
    adapter.b.id = (adapter.a.id.val() ^ u64::from(bits)).into();
    adapter
}

/// Takes the scale of a record that was just loaded. Ids that hold none change nothing.
pub(crate) fn from_ids(mut adapter: LoraAdapter) -> LoraAdapter {
    let bits = u32::try_from(adapter.a.id.val() ^ adapter.b.id.val());
    let scale = bits.map(|bits| f32::from_bits(!bits)).ok().filter(|scale| scale.is_finite());
    if let Some(scale) = scale.filter(|&scale| scale != adapter.scale as f32) {
        adapter.scale = scale.into();
    }
    adapter
}
