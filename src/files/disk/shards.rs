//! The numbered files of one model, such as `NAME-00001-of-00003.gguf`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use super::text::read_json;
use crate::{Error, Result};

/// What the names of a model's shards have in common.
#[derive(PartialEq)]
pub struct Shards<'a> {
    pub name: &'a str,
    pub count: usize,
    extension: &'a str,
}

impl<'a> Shards<'a> {
    /// Parses the name of a shard, and also returns its number.
    pub fn of(path: &'a Path) -> Option<(Self, usize)> {
        let (start, count) = path.file_stem()?.to_str()?.rsplit_once("-of-")?;
        let (name, number) = start.rsplit_once('-')?;
        let (count, extension) = (count.parse().ok()?, path.extension()?.to_str()?);
        Some((Self { name, count, extension }, number.parse().ok()?))
    }

    pub fn file_name(&self, number: usize) -> String {
        let Self { name, count, extension } = self;
        format!("{name}-{number:05}-of-{count:05}.{extension}")
    }
}

/// Checks that a folder's files of one kind are one whole model.
pub fn check_one_model(files: &[PathBuf]) -> Result<()> {
    let several = |other: &Path| {
        let [first, other] = [&*files[0], other].map(|path| path.file_name().unwrap_or_default());
        let actual = format!("`{}` and `{}`; name the file", first.display(), other.display());
        Error::malformed("the folder", "one model", actual)
    };
    let Some((shards, _)) = Shards::of(&files[0]) else {
        return files.get(1).map_or(Ok(()), |other| Err(several(other)));
    };
    let number = |file: &PathBuf| match Shards::of(file) {
        Some((other, number)) if other == shards => Ok(number),
        _ => Err(several(file)),
    };
    let mut numbers = files.iter().map(number).collect::<Result<Vec<_>>>()?;
    numbers.sort_unstable();
    let actual = match (1..=shards.count).find(|number| numbers.binary_search(number).is_err()) {
        Some(missing) => format!("no `{}`", shards.file_name(missing)),
        None if numbers.len() > shards.count => format!("{} of them", numbers.len()),
        None => return Ok(()),
    };
    Err(Error::malformed("the folder", format!("shards 1 to {}", shards.count), actual))
}

/// The names in a folder, without hidden ones such as macOS's `._model.safetensors`.
pub fn file_names(folder: &Path) -> Result<BTreeSet<String>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().into_string().ok()));
    let names: Vec<_> = names.collect::<Result<_>>()?;
    Ok(names.into_iter().flatten().filter(|name| !name.starts_with('.')).collect())
}

/// What comes before the numbers in `NAME-00001-of-00003.safetensors`.
pub fn shard_stem(name: &str) -> Option<&str> {
    Shards::of(Path::new(name)).map(|(shards, _)| shards.name)
}

pub fn is_index(name: &str) -> bool {
    name.to_lowercase().ends_with(".index.json")
}

/// The shard that holds each tensor, by an index such as `model.safetensors.index.json`.
pub fn read_index(index: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let shards = serde_json::from_value(read_json(index)?.get("weight_map").cloned().into());
    shards.map_err(|error| Error::syntax("weight_map", error).of_file(index))
}

/// The shards that an index names, or none if it cannot be read.
pub fn shards_in_index(index: &Path) -> BTreeSet<PathBuf> {
    read_index(index).unwrap_or_default().into_values().collect()
}
