//! The limits on sizes that a file may declare.

use crate::{Error, Result};

/// The most bytes in a header or a JSON file.
pub const MAX_HEADER: usize = 100_000_000;
/// The most tensors, and the most metadata keys, in a file.
pub const MAX_ENTRIES: usize = 1 << 20;
pub const MAX_RANK: usize = 8;

pub fn check_limit(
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

/// The number of elements of a shape from a file. Refuses one whose size in bits could overflow.
pub fn checked_elements(shape: &[usize]) -> Result<usize> {
    check_limit("shape", "axes", MAX_RANK, shape.len() as u64)?;
    let bits = shape.iter().try_fold(128u64, |bits, &size| bits.checked_mul(size.max(1) as u64));
    let overflow = || Error::malformed("shape", "sizes that do not overflow", format!("{shape:?}"));
    // Only a 32-bit target, such as a browser, reaches this limit.
    check_limit("shape", "elements", usize::MAX / 16, bits.ok_or_else(overflow)? / 128)?;
    Ok(shape.iter().product())
}
