//! Finding a model: at a path, or by its name on the Hugging Face hub.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use hf_hub::{
    Cache, Repo,
    api::sync::{ApiBuilder, ApiError},
};

use crate::download::download;

const INDEX: &str = "model.safetensors.index.json";

/// `model` itself if it is a path. Else a folder of the cache, with the hub's weights and those of
/// `others` that the hub has.
pub fn find(model: &Path, others: &[&str]) -> Result<PathBuf> {
    let Some(name) = model.to_str().filter(|name| is_hub_name(name)) else {
        return Ok(model.into());
    };
    let folder = weights(name)
        .with_context(|| format!("`{name}` is no file or folder, and the hub did not give it"))?;
    for file in others {
        match add(name, file, &folder) {
            Err(error) if !is_absent(&error) => {
                eprintln!("note: the hub did not give {file}: {error}")
            }
            _ => {}
        }
    }
    Ok(folder)
}

/// Like `owner/model`, and not like a path with a slip in it.
fn is_hub_name(name: &str) -> bool {
    let first = name.split('/').next().unwrap_or_default();
    let is_file =
        [".safetensors", ".gguf", ".json"].iter().any(|end| name.to_lowercase().ends_with(end));
    name.split('/').count() <= 2
        && name.split('/').all(is_plain)
        && !is_file
        && !Path::new(first).exists()
}

fn is_plain(part: &str) -> bool {
    part.starts_with(|first: char| first.is_ascii_alphanumeric())
        && part.chars().all(|own| own.is_ascii_alphanumeric() || "-_.".contains(own))
}

fn weights(name: &str) -> Result<PathBuf> {
    let parent = |file: &Path| Ok(file.parent().context("the cache has no folder")?.into());
    let index = match get(name, "model.safetensors") {
        Err(error) if is_absent(&error) => get(name, INDEX).map_err(|_| error)?,
        found => return parent(&found?),
    };
    let listed: serde_json::Value = serde_json::from_slice(&fs::read(&index)?).context(INDEX)?;
    let shards: BTreeMap<String, String> =
        serde_json::from_value(listed["weight_map"].clone()).context(INDEX)?;
    let folder = parent(&index)?;
    for shard in shards.values().collect::<BTreeSet<_>>() {
        ensure!(is_plain(shard), "{INDEX}: expected the name of a file, got `{shard}`");
        add(name, shard, &folder)?;
    }
    Ok(folder)
}

/// The cache keeps the files of each revision, and those of a mirror, in folders of their own.
fn add(name: &str, file: &str, folder: &Path) -> Result<()> {
    let wanted = folder.join(file);
    if !wanted.exists() {
        let found = get(name, file)?;
        if !wanted.exists() {
            fs::hard_link(found.canonicalize()?, &wanted)
                .or_else(|_| fs::copy(found, wanted).map(drop))?;
        }
    }
    Ok(())
}

fn get(name: &str, file: &str) -> Result<PathBuf> {
    let folder = Repo::model(name.into()).folder_name();
    let plain = Cache::from_env().path().join(folder).join("plain").join(file);
    if plain.is_file() {
        return Ok(plain);
    }
    let repo = ApiBuilder::from_env().with_progress(true).build()?.model(name.into());
    match repo.get(file) {
        // Some mirrors leave out the headers that hf-hub names its cached files by.
        Err(ApiError::MissingHeader(_)) => download(&repo.url(file), &plain).map(|()| plain),
        Err(ApiError::RequestError(error)) => Err((*error).into()),
        found => Ok(found?),
    }
}

fn is_absent(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(ureq::Error::Status(403 | 404, _)))
}
