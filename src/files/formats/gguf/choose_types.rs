//! Choosing the ggml type in which each tensor is written.

use super::{llama_cpp, types};
use crate::{
    Error, Result,
    files::{
        disk::check_limit,
        formats::export::{cannot_hold, exportable},
        plain,
        tensors::{Contents, Data, Entry, quantized},
    },
};

const FORMAT: &str = "GGUF";
/// ggml refuses a file that exceeds these.
const MAX_NAME: usize = 63;
const MAX_AXES: usize = 4;

pub struct GgufTensor {
    pub entry: Entry,
    pub id: u32,
    pub bytes: u64,
    /// The block type that was asked for, which may not have suited its rows.
    pub asked: Option<u32>,
    /// Whether llama.cpp needs it in another type than the checkpoint's.
    pub is_spared: bool,
}

pub fn choose_type(
    entry: &Entry,
    architecture: Option<&str>,
    notes: &mut Vec<String>,
) -> Result<GgufTensor> {
    let entry = exportable(entry, FORMAT)?;
    let asked = entry.layout().and_then(|layout| types::block_id(layout.scheme()));
    let spared = architecture.and_then(|name| llama_cpp::spared(&entry, name));
    let is_spared = spared.is_some();
    let entry = spared.unwrap_or(entry);
    if architecture.is_some() {
        llama_cpp::check_type(&entry)?;
    }
    let entry = with_whole_blocks(entry, notes)?;
    let (id, bytes) = stored_as(&entry)?;
    Ok(GgufTensor { entry, id, bytes: bytes as u64, asked, is_spared })
}

/// Refuses to quantize a model whose only float tensors are those that llama.cpp needs in floats.
pub fn check_any_is_quantized(contents: &Contents, tensors: &[GgufTensor]) -> Result<()> {
    let is_pending = |entry: &Entry| matches!(entry.data, Data::Quantized { .. });
    let pairs = contents.entries.iter().flat_map(Entry::with_ggml_scale).zip(tensors);
    let mut asked = pairs.filter(|(entry, _)| is_pending(entry)).map(|pair| pair.1).peekable();
    // A scheme of 16 bits is no type of blocks, and is done once the tensor has that type.
    let is_done = |tensor: &GgufTensor| {
        is_pending(&tensor.entry) || tensor.asked.is_none() && !tensor.is_spared
    };
    if asked.peek().is_none() || asked.any(is_done) {
        return Ok(());
    }
    let actual =
        "only tensors that llama.cpp needs in floats; `dequantize` first to change packed ones";
    Err(Error::malformed("quantizing", "a float weight", actual))
}

/// GGUF has no partial blocks, so a tensor whose rows they do not divide gets a fallback type.
fn with_whole_blocks(entry: Entry, notes: &mut Vec<String>) -> Result<Entry> {
    let Data::Quantized { source, layout, rounder } = &entry.data else { return Ok(entry) };
    let (scheme, axis) = (layout.scheme(), entry.shape.len() - 1);
    let (cols, block_size) = (entry.shape[axis], types::block_size(scheme));
    if types::block_id(scheme).is_none() || cols.is_multiple_of(block_size) {
        return Ok(entry);
    }
    let other = match types::with_whole_blocks(scheme, cols) {
        Some(other) => quantized(source, &other, rounder)?,
        None => Entry::clone(source),
    };
    notes.push(format!(
        "tensor `{}`: blocks of {block_size} do not divide the {cols} values of axis {axis}, so it is {} and not {scheme}",
        entry.name,
        other.encoding()
    ));
    Ok(other)
}

/// Its type's id, and its bytes.
fn stored_as(entry: &Entry) -> Result<(u32, usize)> {
    check_limit("a name in GGUF", "bytes", MAX_NAME, entry.name.len() as u64)?;
    check_limit("a shape in GGUF", "axes", MAX_AXES, entry.shape.len() as u64)?;
    let encoding = format!("`{}`", entry.encoding());
    Ok(match (&entry.data, entry.layout(), entry.dtype()) {
        (Data::Unknown { id, bytes, .. }, ..) => (*id, bytes.size() as usize),
        (_, Some(layout), _) => {
            let expected = format!("f16, bf16, {}", types::block_names());
            let id = types::block_id(layout.scheme())
                .ok_or_else(|| cannot_hold(FORMAT, expected, encoding))?;
            let (block_size, axis) =
                (types::block_size(layout.scheme()), entry.shape.len().saturating_sub(1));
            if !entry.shape.last().is_some_and(|cols| cols.is_multiple_of(block_size)) {
                let expected = format!("whole blocks of {block_size} on axis {axis}");
                return Err(cannot_hold(FORMAT, expected, format!("shape {:?}", entry.shape)));
            }
            (id, layout.ggml_bytes()?)
        }
        (.., dtype) => {
            let refused = || cannot_hold(FORMAT, "floats or signed integers", encoding);
            let (id, dtype) = dtype.and_then(types::plain_id).zip(dtype).ok_or_else(refused)?;
            (id, plain::size(dtype, entry.elements()))
        }
    })
}
