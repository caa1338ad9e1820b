//! The numbered files of one model, such as `NAME-00001-of-00003.gguf`.

use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// What the names of a model's shards have in common.
#[derive(PartialEq)]
pub(super) struct Shards<'a> {
    pub name: &'a str,
    pub count: usize,
    extension: &'a str,
}

impl<'a> Shards<'a> {
    /// With the number of this one.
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
pub(super) fn check_one_model(files: &[PathBuf]) -> Result<()> {
    let several = |other: &Path| {
        let [first, other] = [&*files[0], other].map(|own| own.file_name().unwrap_or_default());
        let actual = format!("`{}` and `{}`; name the file", first.display(), other.display());
        Error::malformed("the folder", "one model", actual)
    };
    let Some((shards, _)) = Shards::of(&files[0]) else {
        return files.get(1).map_or(Ok(()), |other| Err(several(other)));
    };
    let number = |file: &PathBuf| match Shards::of(file) {
        Some((own, number)) if own == shards => Ok(number),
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
