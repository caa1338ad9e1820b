//! What the writers of other tools' formats share.

use safetensors::Dtype;

use crate::{
    Error, Result,
    files::{plain, tensors::Entry},
};

/// A tensor as other tools' formats hold it, where `f16` and `bf16` are types rather than schemes.
/// Refuses one that has more than a weight.
pub fn exportable(entry: &Entry, format: &str) -> Result<Entry> {
    let extras = &entry.extras;
    let lost = match () {
        () if extras.input.is_some() || extras.output.is_some() => Some("activation quantizers"),
        () if extras.adapter.is_some() => Some("an adapter; merge it first"),
        () if extras.swapped.is_some() => Some("a weight whose axes are swapped"),
        () if entry.is_reordered() => Some("reordered columns"),
        () if entry.transform().is_some() => {
            Some("a transform of its inputs; see `Recipe::folded_only`")
        }
        () => None,
    };
    if let Some(lost) = lost {
        return Err(cannot_hold(format, "a plain or a packed weight alone", lost));
    }
    let half = entry.layout().and_then(|layout| {
        let types = [Dtype::F16, Dtype::BF16];
        types.into_iter().find(|&dtype| plain::name(dtype) == layout.scheme().to_string())
    });
    Ok(match half {
        Some(dtype) => entry.unquantized().unwrap_or(entry).decoded(dtype),
        None => entry.clone(),
    })
}

pub fn cannot_hold(format: &str, expected: impl Into<String>, actual: impl Into<String>) -> Error {
    let actual = format!("{}; a `.safetensors` file holds that", actual.into());
    Error::malformed(format, expected, actual)
}
