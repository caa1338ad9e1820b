//! The limits of transformers on a mixture of experts. It decodes all experts with the settings of
//! one group and without zero points, and drops float experts if other weights are packed.

use cubequant::Scheme;
use serde_json::Value;

use super::{
    roles::{ExportedTensor, Role},
    storage::{Storage, has_zero_points, weight_settings},
};
use crate::{
    Error, Result,
    files::tensors::{Data, Entry, quantized},
};

/// If an expert is yet to be quantized with zero points: the same expert in the symmetric scheme.
pub fn symmetric(entry: &Entry) -> Result<Option<Entry>> {
    let Data::Quantized { source, layout, rounder } = &entry.data else { return Ok(None) };
    let scheme = layout.scheme();
    // A scheme that the format lacks is refused for any layer.
    let is_affine = weight_settings(layout).is_ok() && has_zero_points(layout);
    let Some(scale_type) = scheme.scale_type().filter(|_| is_affine) else { return Ok(None) };
    let signed = Scheme::signed(scheme.bits() as u8).granularity(scheme.granularity().clone());
    quantized(source, &signed.scale_type(scale_type).build()?, rounder).map(Some)
}

pub fn check(tensors: &[ExportedTensor], groups: &[Value], storage: Storage) -> Result<()> {
    let loads = |weights: &Value| match weights["type"] == "float" {
        true => weights["strategy"] == "tensor" || weights["strategy"] == "channel",
        false => weights["symmetric"] == true && storage == Storage::Words,
    };
    let mut experts = tensors.iter().filter(|tensor| tensor.role == Role::Expert);
    let first = experts.clone().next().and_then(|expert| expert.group);
    let group = first.filter(|&group| loads(&groups[group]["weights"]));
    let Some(ExportedTensor { entry, .. }) =
        experts.find(|expert| group.is_none() || expert.group != group)
    else {
        return Ok(());
    };
    let expected = "one scheme for all experts that transformers loads: symmetric integers in \
        whole groups, or e4m3 per tensor or channel";
    let actual = format!("`{}`", entry.encoding());
    Err(Error::malformed("its scheme", expected, actual).of_tensor(&entry.name))
}
