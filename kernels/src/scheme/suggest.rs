//! The name that a mistyped one most likely stands for.

use super::Scheme;

/// What other tools call our schemes.
const FOREIGN: [(&str, &str); 11] = [
    ("fp16", "f16"),
    ("float16", "f16"),
    ("half", "f16"),
    ("bfloat16", "bf16"),
    ("fp8", "e4m3-channel"),
    ("float8", "e4m3-channel"),
    ("fp4", "e2m1-g32"),
    ("float4", "e2m1-g32"),
    ("w4a16", "int4-g128"),
    ("w8a16", "int8-channel"),
    ("w8a8", "int8-channel"),
];
/// Keeps the search short, whatever came.
const LONGEST: usize = 64;

/// Each candidate is a spelling, and the name to give for it.
pub(super) fn nearest<'a>(
    word: &str,
    candidates: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> &'a str {
    let word: String = word.chars().take(LONGEST).collect();
    let distance = |(spelling, _): &(&str, &str)| strsim::osa_distance(&word, spelling);
    candidates.into_iter().min_by_key(distance).map_or("", |(_, name)| name)
}

pub(super) fn element<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> String {
    let dashed = word.replace(['_', ' '], "-");
    if dashed != word && dashed.parse::<Scheme>().is_ok() {
        return dashed;
    }
    let known = known.map(|name| (name, name));
    nearest(word, known.chain(FOREIGN)).into()
}
