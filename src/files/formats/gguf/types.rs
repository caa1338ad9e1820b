//! ggml's ids for the types of tensors.

use cubequant::{Granularity, Scheme};
use safetensors::Dtype;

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

struct BlockType {
    id: u32,
    scheme: &'static str,
    /// The type with blocks of 32 that llama.cpp uses where this one's blocks do not divide a row.
    fallback: Option<&'static str>,
    /// The `general.file_type` of a file that is mostly of this type.
    file_type: Option<u32>,
}

const BLOCKS: &[BlockType] = &[
    BlockType { id: 2, scheme: "q4_0", fallback: None, file_type: Some(2) },
    BlockType { id: 3, scheme: "q4_1", fallback: None, file_type: Some(3) },
    BlockType { id: 6, scheme: "q5_0", fallback: None, file_type: Some(8) },
    BlockType { id: 7, scheme: "q5_1", fallback: None, file_type: Some(9) },
    BlockType { id: 8, scheme: "q8_0", fallback: None, file_type: Some(7) },
    BlockType { id: 10, scheme: "q2_k", fallback: Some("q4_0"), file_type: Some(10) },
    BlockType { id: 11, scheme: "q3_k", fallback: Some("q4_0"), file_type: Some(11) },
    BlockType { id: 12, scheme: "q4_k", fallback: Some("q5_0"), file_type: Some(14) },
    BlockType { id: 13, scheme: "q5_k", fallback: Some("q5_1"), file_type: Some(16) },
    BlockType { id: 14, scheme: "q6_k", fallback: Some("q8_0"), file_type: Some(18) },
    BlockType { id: 15, scheme: "q8_k", fallback: Some("q8_0"), file_type: None },
    BlockType { id: 20, scheme: "iq4_nl", fallback: None, file_type: Some(25) },
    BlockType { id: 23, scheme: "iq4_xs", fallback: Some("iq4_nl"), file_type: Some(30) },
    BlockType { id: 34, scheme: "tq1_0", fallback: Some("q4_0"), file_type: Some(36) },
    BlockType { id: 35, scheme: "tq2_0", fallback: Some("q4_0"), file_type: Some(37) },
    BlockType { id: 39, scheme: "ggml_mxfp4", fallback: None, file_type: Some(38) },
];

const NOT_IMPLEMENTED: [(u32, &str); 2] = [(9, "q8_1"), (43, "ggml_f8_e4m3")];

/// The name of a type that is not implemented.
pub fn name(id: u32) -> String {
    let known = NOT_IMPLEMENTED.iter().find(|pair| pair.0 == id);
    known.map_or_else(|| format!("unknown_{id}"), |pair| pair.1.into())
}

pub fn dtype(id: u32) -> Option<Dtype> {
    PLAIN.iter().find(|pair| pair.0 == id).map(|pair| pair.1)
}

fn block_type(id: u32) -> Option<&'static BlockType> {
    BLOCKS.iter().find(|block| block.id == id)
}

pub fn scheme(id: u32) -> Option<Scheme> {
    block_type(id)?.scheme.parse().ok()
}

pub fn plain_id(dtype: Dtype) -> Option<u32> {
    PLAIN.iter().find(|pair| pair.1 == dtype).map(|pair| pair.0)
}

pub fn block_id(scheme: &Scheme) -> Option<u32> {
    // The two differ only in how they round.
    let name = scheme.to_string();
    let name = if name == "mxfp4" { "ggml_mxfp4" } else { &name };
    BLOCKS.iter().find(|block| block.scheme == name).map(|block| block.id)
}

pub fn block_names() -> String {
    Vec::from_iter(BLOCKS.iter().map(|block| block.scheme)).join(", ")
}

/// The columns in one block of a ggml type.
pub fn block_size(scheme: &Scheme) -> usize {
    if let Granularity::Block(block_shape) = scheme.granularity() { block_shape[0] } else { 1 }
}

fn fallback(id: u32) -> Option<Scheme> {
    block_type(id)?.fallback?.parse().ok()
}

/// `scheme`, or else its fallback, if its blocks divide rows of `cols` values.
pub fn with_whole_blocks(scheme: &Scheme, cols: usize) -> Option<Scheme> {
    let choices = [Some(scheme.clone()), block_id(scheme).and_then(fallback)];
    choices.into_iter().flatten().find(|choice| cols.is_multiple_of(block_size(choice)))
}

pub fn file_type(id: u32) -> Option<u32> {
    match dtype(id) {
        Some(Dtype::F32) => Some(0),
        Some(Dtype::F16) => Some(1),
        Some(Dtype::BF16) => Some(32),
        _ => block_type(id)?.file_type,
    }
}

/// The type that a file of this `general.file_type` is mostly of, unless that names a mix.
pub fn main_type(value: u32) -> Option<u32> {
    let mut ids = PLAIN.iter().map(|plain| plain.0).chain(BLOCKS.iter().map(|block| block.id));
    ids.find(|&id| file_type(id) == Some(value))
}
