//! Finding a model's files, in a folder or on the Hugging Face hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hf_hub::{
    Cache, Repo,
    api::sync::{ApiBuilder, ApiError},
};

use crate::download::download;

pub fn find(model: &str, file: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(Path::new(model).join(file));
    }
    let folder = Repo::model(model.into()).folder_name();
    let plain = Cache::from_env().path().join(folder).join("plain").join(file);
    if plain.is_file() {
        return Ok(plain);
    }
    let repo = ApiBuilder::from_env().with_progress(true).build()?.model(model.into());
    match repo.get(file) {
        // Some mirrors leave out the headers that hf-hub names its cached files by.
        Err(ApiError::MissingHeader(_)) => download(&repo.url(file), &plain).map(|()| plain),
        found => found.map_err(anyhow::Error::from),
    }
    .with_context(|| format!("`{model}` is no folder, and the hub did not give its {file}"))
}
