//! A GGUF file that may be one part of several.

use std::path::Path;

use super::{Keys, check_understood, integer, read};
use crate::{
    Error, Result,
    files::{entry::Entry, region::Region, shards::Shards},
};

const COUNT: &str = "split.count";

/// The tensors of all its parts, and the first part's metadata.
pub(in crate::files) fn read_parts(path: &Path, file: &Region) -> Result<(Vec<Entry>, Keys)> {
    let (mut entries, mut keys) = read(file)?;
    match (Shards::of(path), integer(&keys, COUNT)) {
        (Some((shards, _)), _) if shards.count > 1 => (entries, keys) = join(path, &shards)?,
        (_, Some(count @ 2..)) => {
            let expected = format!("NAME-00001-of-{count:05}.gguf for a part of a split file");
            return Err(Error::malformed("its name", expected, "another"));
        }
        _ => {}
    }
    check_understood(&entries, &keys)?;
    keys.retain(|(key, _)| !key.starts_with("split."));
    Ok((entries, keys))
}

fn join(path: &Path, shards: &Shards<'_>) -> Result<(Vec<Entry>, Keys)> {
    let (mut entries, mut first) = (Vec::new(), None);
    for number in 1..=shards.count {
        let path = path.with_file_name(shards.file_name(number));
        let read_part = || -> Result<_> {
            let (entries, keys) = read(&Region::map(&path)?)?;
            check_key(&keys, COUNT, shards.count)?;
            check_key(&keys, "split.no", number - 1)?;
            Ok((entries, keys))
        };
        let (own, keys) = read_part().map_err(|error| error.of_file(&path))?;
        entries.extend(own);
        first.get_or_insert(keys);
    }
    let keys = first.unwrap_or_default();
    check_key(&keys, "split.tensors.count", entries.len())?;
    Ok((entries, keys))
}

fn check_key(keys: &Keys, key: &str, expected: usize) -> Result<()> {
    match integer(keys, key).filter(|&own| own != expected as i128) {
        Some(own) => {
            let expected = format!("{expected}, as the parts of one model would have");
            Err(Error::malformed(key, expected, own.to_string()))
        }
        None => Ok(()),
    }
}
