//! Reading, converting and writing files of tensors.

mod burn_store;
mod checkpoint;
mod convert;
mod decoder;
mod entry;
mod foreign;
mod gguf;
mod json;
mod manifest;
mod merge;
mod metadata;
mod model;
mod open;
mod plain;
mod pool;
mod rearrange;
mod region;
mod safetensors;
mod shards;
mod strip;
mod text;
mod write;

pub use self::{
    checkpoint::Checkpoint,
    decoder::Decoder,
    entry::{Stored, TensorInfo},
    metadata::Metadata,
    model::{NameMap, QuantizedFile},
    write::{SaveProgress, Saved},
};
use crate::{Error, Result};

/// The most bytes in a header or a JSON file.
const MAX_HEADER: usize = 100_000_000;
/// The most tensors, and the most metadata keys, in a file.
const MAX_ENTRIES: usize = 1 << 20;
const MAX_RANK: usize = 8;

fn check_limit(
    tensor: &'static str,
    unit: &'static str,
    limit: usize,
    actual: u64,
) -> Result<usize> {
    match usize::try_from(actual) {
        Ok(actual) if actual <= limit => Ok(actual),
        _ => Err(cubequant::Error::too_large(tensor, unit, limit as u128, actual.into()).into()),
    }
}

/// The elements of a shape from a file. No product of its sizes overflows, even counted in bits.
fn checked_elements(shape: &[usize]) -> Result<usize> {
    check_limit("shape", "axes", MAX_RANK, shape.len() as u64)?;
    let bits = shape.iter().try_fold(128usize, |bits, &size| bits.checked_mul(size.max(1)));
    match bits {
        Some(_) => Ok(shape.iter().product()),
        None => Err(Error::malformed("shape", "sizes that do not overflow", format!("{shape:?}"))),
    }
}
