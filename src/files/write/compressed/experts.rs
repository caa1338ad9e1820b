//! The experts that transformers can load. It decodes them all by one group, without zero points,
//! and loses any that are floats in a model that has packed weights.

use cubequant::Scheme;
use serde_json::Value;

use super::{
    Tensor,
    model::Role,
    tensors::{Storage, has_zero_points},
};
use crate::{
    Error, Result,
    files::{
        convert::quantized,
        entry::{Data, Entry},
    },
};

/// An expert that is yet to be quantized with zero points, in the same scheme without them.
pub(super) fn symmetric(entry: &Entry) -> Result<Option<Entry>> {
    let Data::Quantized { source, layout, device } = &entry.data else { return Ok(None) };
    let scheme = layout.scheme();
    // A scheme that the format lacks is refused for any layer.
    let is_affine = super::tensors::settings(layout).is_ok() && has_zero_points(layout);
    let Some(scale_type) = scheme.scale_type().filter(|_| is_affine) else { return Ok(None) };
    let signed = Scheme::signed(scheme.bits() as u8).granularity(scheme.granularity().clone());
    quantized(source, &signed.scale_type(scale_type).build()?, device).map(Some)
}

pub(super) fn check(tensors: &[Tensor], groups: &[Value], storage: Storage) -> Result<()> {
    let loads = |weights: &Value| match weights["type"] == "float" {
        true => weights["strategy"] == "tensor" || weights["strategy"] == "channel",
        false => weights["symmetric"] == true && storage == Storage::Words,
    };
    let mut experts = tensors.iter().filter(|tensor| tensor.role == Role::Expert);
    let first = experts.clone().next().and_then(|expert| expert.group);
    let group = first.filter(|&group| loads(&groups[group]["weights"]));
    let Some(Tensor { entry, .. }) =
        experts.find(|expert| group.is_none() || expert.group != group)
    else {
        return Ok(());
    };
    let expected = "one scheme for all experts that transformers loads: symmetric integers in \
        whole groups, or e4m3 per tensor or channel";
    let actual = format!("`{}`", entry.encoding());
    Err(Error::malformed("its scheme", expected, actual).of_tensor(&entry.name))
}
