//! ggml's ids for the types of tensors.

use ::safetensors::Dtype;
use cubequant::{Granularity, Scheme};

const PLAIN: [(u32, Dtype); 8] = [
    (0, Dtype::F32),
    (1, Dtype::F16),
    (24, Dtype::I8),
    (25, Dtype::I16),
    (26, Dtype::I32),
    (27, Dtype::I64),
    (28, Dtype::F64),
    (30, Dtype::BF16),
];

/// An id, a scheme, the type that serves where its blocks do not divide a row, and the
/// `general.file_type` of a file that is mostly of it.
const BLOCKS: &[(u32, &str, Option<&str>, Option<u32>)] = &[
    (2, "q4_0", None, Some(2)),
    (3, "q4_1", None, Some(3)),
    (6, "q5_0", None, Some(8)),
    (7, "q5_1", None, Some(9)),
    (8, "q8_0", None, Some(7)),
    (10, "q2_k", Some("q4_0"), Some(10)),
    (11, "q3_k", Some("q4_0"), Some(11)),
    (12, "q4_k", Some("q5_0"), Some(14)),
    (13, "q5_k", Some("q5_1"), Some(16)),
    (14, "q6_k", Some("q8_0"), Some(18)),
    (15, "q8_k", Some("q8_0"), None),
    (20, "iq4_nl", None, Some(25)),
    (23, "iq4_xs", Some("iq4_nl"), Some(30)),
    (34, "tq1_0", Some("q4_0"), Some(36)),
    (35, "tq2_0", Some("q4_0"), Some(37)),
    (39, "ggml_mxfp4", None, Some(38)),
];

const NOT_IMPLEMENTED: &[(u32, &str)] = &[
    (9, "q8_1"),
    (16, "iq2_xxs"),
    (17, "iq2_xs"),
    (18, "iq3_xxs"),
    (19, "iq1_s"),
    (21, "iq3_s"),
    (22, "iq2_s"),
    (29, "iq1_m"),
    (40, "ggml_nvfp4"),
    (41, "q1_0"),
];

/// The name of a type that is not implemented.
pub(in crate::files) fn name(id: u32) -> String {
    let known = NOT_IMPLEMENTED.iter().find(|own| own.0 == id);
    known.map_or_else(|| format!("unknown_{id}"), |own| own.1.into())
}

pub(in crate::files) fn dtype(id: u32) -> Option<Dtype> {
    PLAIN.iter().find(|own| own.0 == id).map(|own| own.1)
}

pub(in crate::files) fn scheme(id: u32) -> Option<Scheme> {
    BLOCKS.iter().find(|own| own.0 == id)?.1.parse().ok()
}

pub(in crate::files) fn plain_id(dtype: Dtype) -> Option<u32> {
    PLAIN.iter().find(|own| own.1 == dtype).map(|own| own.0)
}

pub(in crate::files) fn block_id(scheme: &Scheme) -> Option<u32> {
    // The two differ only in how they round.
    let name = scheme.to_string();
    let name = if name == "mxfp4" { "ggml_mxfp4" } else { &name };
    BLOCKS.iter().find(|own| own.1 == name).map(|own| own.0)
}

pub(in crate::files) fn block_names() -> String {
    Vec::from_iter(BLOCKS.iter().map(|own| own.1)).join(", ")
}

/// The columns in one block of a ggml type.
pub(in crate::files) fn side(scheme: &Scheme) -> usize {
    if let Granularity::Block(sides) = scheme.granularity() { sides[0] } else { 1 }
}

/// The type with blocks of 32 that llama.cpp also puts in this one's place.
pub(in crate::files) fn fallback(id: u32) -> Option<Scheme> {
    BLOCKS.iter().find(|own| own.0 == id)?.2?.parse().ok()
}

pub(in crate::files) fn file_type(id: u32) -> Option<u32> {
    match dtype(id) {
        Some(Dtype::F32) => Some(0),
        Some(Dtype::F16) => Some(1),
        Some(Dtype::BF16) => Some(32),
        _ => BLOCKS.iter().find(|own| own.0 == id)?.3,
    }
}

/// The type that a file of this `general.file_type` is mostly of, unless that names a mix.
pub(in crate::files) fn labelled(label: u32) -> Option<u32> {
    let mut ids = PLAIN.iter().map(|plain| plain.0).chain(BLOCKS.iter().map(|block| block.0));
    ids.find(|&id| file_type(id) == Some(label))
}
