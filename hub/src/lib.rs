//! Finding a model: at a path, or by its name on the Hugging Face hub.

mod cache;
mod remote;

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};

use self::{
    cache::{Cache, Commit},
    remote::Remote,
};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The path of a model. A local path is returned as it is. For a name on the hub, this downloads the
/// weights, and those of `others` that exist, from one commit, and returns their folder in the cache.
///
/// # Errors
///
/// If neither the hub nor the cache has the files.
pub fn find(model: &Path, others: &[&str]) -> Result<PathBuf> {
    find_with(model, &|file| others.contains(&file))
}

/// [`find`], with a predicate that chooses the other files by their paths.
///
/// # Errors
///
/// Those of `find`.
pub fn find_with(model: &Path, is_wanted: &dyn Fn(&str) -> bool) -> Result<PathBuf> {
    match model.to_str().filter(|name| is_hub_name(name)) {
        Some(name) => snapshot(name, is_wanted).with_context(|| {
            format!("`{name}` is not a file or a folder, and could not be fetched from the hub")
        }),
        None => Ok(model.into()),
    }
}

/// Whether it looks like `owner/model`, rather than like a mistyped path.
fn is_hub_name(name: &str) -> bool {
    let first = name.split('/').next().unwrap_or_default();
    let is_file =
        [".safetensors", ".gguf", ".json"].iter().any(|end| name.to_lowercase().ends_with(end));
    let is_plain = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    name.split('/').count() <= 2
        && name.split('/').all(is_plain)
        && !is_file
        && !Path::new(first).exists()
}

/// Whether an environment variable is true, by the rule of `huggingface_hub`.
fn is_set(variable: &str) -> bool {
    env::var(variable)
        .is_ok_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
}

fn snapshot(name: &str, is_wanted: &dyn Fn(&str) -> bool) -> Result<PathBuf> {
    let (cache, remote) = (Cache::new(name), Remote::new(name)?);
    let offline =
        ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|variable| is_set(variable));
    match offline.map_or_else(|| remote.main(), |variable| Err(anyhow!("{variable} is set"))) {
        Ok(commit) => {
            let folder = cache.snapshot(&commit);
            gather(&commit, &folder, is_wanted, &|file| remote.download(&commit, file))?;
            // Only now, so that a broken download leaves the last whole model to work offline with.
            cache.set_main(&commit);
            Ok(folder)
        }
        Err(error) => {
            let commit = cache.main().ok_or_else(|| anyhow!("it is not cached, and {error:#}"))?;
            let folder = cache.snapshot(&commit);
            gather(&commit, &folder, is_wanted, &|file| {
                ensure!(folder.join(file).exists(), "{file} is not cached, and {error:#}");
                Ok(())
            })?;
            if offline.is_none() {
                eprintln!("note: using the cached {name}: {error:#}");
            }
            Ok(folder)
        }
    }
}

/// Calls `fetch`, which puts a file into `folder`, for the weights and for each wanted file.
fn gather(
    commit: &Commit,
    folder: &Path,
    is_wanted: &dyn Fn(&str) -> bool,
    fetch: &dyn Fn(&str) -> Result<()>,
) -> Result<()> {
    let fetch = |file: &str| {
        let is_inside =
            Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_inside, "expected a file within the repository, got {file:?}");
        fetch(file)
    };
    let has = |file: &str| commit.files.contains_key(file) || folder.join(file).exists();
    if has(WEIGHTS) {
        fetch(WEIGHTS)?;
    } else {
        ensure!(has(INDEX), "expected {WEIGHTS} or {INDEX}, got neither");
        fetch(INDEX)?;
        let bytes = fs::read(folder.join(INDEX)).context(INDEX)?;
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let index: serde_json::Value = serde_json::from_slice(json).context(INDEX)?;
        let shards: BTreeMap<String, String> =
            serde_json::from_value(index["weight_map"].clone()).context(INDEX)?;
        BTreeSet::from_iter(shards.values()).into_iter().try_for_each(|shard| fetch(shard))?;
    }
    commit.files.keys().filter(|file| is_wanted(file)).try_for_each(|file| fetch(file))
}
