//! A GGUF file that may be one part of several.

use std::path::Path;

use super::{
    read::{check_understood, read_one_file},
    repack::join_nvfp4_scales,
};
use crate::{
    Error, Result,
    files::{
        disk::{Bytes, Region, Shards},
        metadata::Keys,
        tensors::{Contents, Entry},
    },
};

const COUNT: &str = "split.count";

/// The tensors of all its parts, and the first part's metadata. Without a path it must be whole.
pub fn read_gguf(path: Option<&Path>, file: &Region) -> Result<Contents> {
    let mut files = Vec::from_iter(path.map(Path::to_owned));
    let (mut entries, mut keys) = read_one_file(file)?;
    match (path.zip(path.and_then(Shards::of)), keys.integer(COUNT)) {
        (Some((path, (shards, _))), _) if shards.count > 1 => {
            (entries, keys) = join(path, &shards)?;
            files = (1..=shards.count)
                .map(|number| path.with_file_name(shards.file_name(number)))
                .collect();
        }
        (_, Some(count @ 2..)) if path.is_none() => {
            let actual = format!(
                "one of {count} parts; join them with llama.cpp's `llama-gguf-split --merge`"
            );
            return Err(Error::malformed("the file", "a whole model", actual));
        }
        (_, Some(count @ 2..)) => {
            let expected = format!("NAME-00001-of-{count:05}.gguf for a part of a split file");
            return Err(Error::malformed("its name", expected, "another"));
        }
        _ => {}
    }
    let entries = join_nvfp4_scales(entries)?;
    check_understood(&entries, &keys)?;
    keys.0.retain(|(key, _)| !key.starts_with("split."));
    let mut contents = Contents::default();
    (contents.metadata, contents.files) = (keys, files);
    contents.extend(entries).map(|()| contents)
}

fn join(path: &Path, shards: &Shards<'_>) -> Result<(Vec<Entry>, Keys)> {
    let (mut entries, mut first) = (Vec::new(), None);
    for number in 1..=shards.count {
        let path = path.with_file_name(shards.file_name(number));
        let read_part = || -> Result<_> {
            let (entries, keys) = read_one_file(&Bytes::map(&path)?.into())?;
            check_key(&keys, COUNT, shards.count)?;
            check_key(&keys, "split.no", number - 1)?;
            Ok((entries, keys))
        };
        let (part, keys) = read_part().map_err(|error| error.of_file(&path))?;
        entries.extend(part);
        first.get_or_insert(keys);
    }
    let keys = first.unwrap_or_default();
    check_key(&keys, "split.tensors.count", entries.len())?;
    Ok((entries, keys))
}

fn check_key(keys: &Keys, key: &str, expected: usize) -> Result<()> {
    match keys.integer(key).filter(|&actual| actual != expected as i128) {
        Some(actual) => {
            let expected = format!("{expected}, as the parts of one model would have");
            Err(Error::malformed(key, expected, actual.to_string()))
        }
        None => Ok(()),
    }
}
