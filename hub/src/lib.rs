//! Finding a model: at a path, or by its name on the Hugging Face hub.

mod cache;
mod choose;
mod name;
mod remote;

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};

use self::{
    cache::{Cache, Commit},
    choose::{Choice, INDEX, choose, parts},
    name::{Name, has_end},
    remote::Remote,
};

/// The path of a model. A local path is returned as it is. For a name on the hub, this downloads the
/// weights, and those of `others` that lie beside them, from one commit, and returns their place in
/// the cache. That is a folder, unless the name means one file. A GGUF file gets no other files.
///
/// A name is `owner/model`, with any of `@revision`, then `/subfolder` or `/file`, then `:Q4_K_M` for
/// a GGUF file of that type. It may start with `hf://`, or be the address of a page on the hub.
///
/// # Errors
///
/// If neither the hub nor the cache has the files.
pub fn find(model: &Path, others: &[&str]) -> Result<PathBuf> {
    find_with(model, &|file| others.contains(&file))
}

/// [`find`], with a predicate that chooses the other files by their paths in the model's folder.
///
/// # Errors
///
/// Those of `find`.
pub fn find_with(model: &Path, is_wanted: &dyn Fn(&str) -> bool) -> Result<PathBuf> {
    match model.to_str().and_then(Name::parse) {
        Some(name) => snapshot(&name, is_wanted).with_context(|| {
            let name = model.display();
            format!("`{name}` is not a file or a folder, and could not be fetched from the hub")
        }),
        None => Ok(model.into()),
    }
}

/// Whether an environment variable is true, by the rule of `huggingface_hub`.
fn is_set(variable: &str) -> bool {
    env::var(variable)
        .is_ok_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
}

fn snapshot(name: &Name, is_wanted: &dyn Fn(&str) -> bool) -> Result<PathBuf> {
    let Name { repository, revision, .. } = name;
    let (cache, remote) = (Cache::new(repository), Remote::new(repository)?);
    let offline =
        ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|variable| is_set(variable));
    match offline
        .map_or_else(|| remote.commit(revision), |variable| Err(anyhow!("{variable} is set")))
    {
        Ok(commit) => {
            let folder = cache.snapshot(&commit);
            let path =
                gather(name, &commit, &folder, is_wanted, &|file| remote.download(&commit, file))?;
            // Only now, so that a broken download leaves the last whole model to work offline with.
            cache.remember(revision, &commit);
            Ok(path)
        }
        Err(error) => {
            let commit =
                cache.commit(revision).ok_or_else(|| anyhow!("it is not cached, and {error:#}"))?;
            let folder = cache.snapshot(&commit);
            let path = gather(name, &commit, &folder, is_wanted, &|file| {
                ensure!(folder.join(file).exists(), "{file} is not cached, and {error:#}");
                Ok(())
            })?;
            if offline.is_none() {
                eprintln!("note: using the cached {repository}: {error:#}");
            }
            Ok(path)
        }
    }
}

/// Calls `fetch`, which puts a file into `snapshot`, for the weights and for each wanted file.
/// Returns the model's path.
fn gather(
    name: &Name,
    commit: &Commit,
    snapshot: &Path,
    is_wanted: &dyn Fn(&str) -> bool,
    fetch: &dyn Fn(&str) -> Result<()>,
) -> Result<PathBuf> {
    let fetch = |file: &str| {
        let is_inside =
            Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_inside, "expected a file within the repository, got {file:?}");
        fetch(file)
    };
    let files = Vec::from_iter(commit.files.keys().map(String::as_str));
    let Choice { file, is_folder } = choose(name, &files)?;
    if has_end(file, &[".gguf"]) {
        return parts(file).try_for_each(|part| fetch(&part)).map(|()| snapshot.join(file));
    }
    let folder = &file[..file.rfind('/').map_or(0, |slash| slash + 1)];
    fetch(file)?;
    if has_end(file, &[INDEX]) {
        let shards = shards_in(&snapshot.join(file)).with_context(|| file.to_owned())?;
        shards.iter().try_for_each(|shard| fetch(&format!("{folder}{shard}")))?;
    }
    let mut others = files.iter().filter(|file| file.strip_prefix(folder).is_some_and(is_wanted));
    others.try_for_each(|file| fetch(file))?;
    // As components, so that the top folder gets no slash at its end.
    Ok(snapshot.join(if is_folder { folder } else { file }).components().collect())
}

fn shards_in(index: &Path) -> Result<BTreeSet<String>> {
    let bytes = fs::read(index)?;
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let mut index: serde_json::Map<_, _> = serde_json::from_slice(json)?;
    let shards: BTreeMap<String, String> =
        serde_json::from_value(index.remove("weight_map").context("it has no `weight_map`")?)?;
    Ok(shards.into_values().collect())
}
