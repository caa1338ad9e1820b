//! Finding a model's files, in a folder or on the Hugging Face hub.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use hf_hub::{
    Cache, Repo,
    api::sync::{ApiBuilder, ApiError},
};
use indicatif::{ProgressBar, ProgressStyle};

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

fn download(url: &str, path: &Path) -> Result<()> {
    let response = ureq::builder().try_proxy_from_env(true).build().get(url).call()?;
    let length = response.header("content-length").and_then(|length| length.parse().ok());
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}")?;
    let progress = length.map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style);
    // Renamed once it is whole, so that a broken download is never taken for the file.
    let partial = path.with_extension(format!("{}.part", std::process::id()));
    fs::create_dir_all(path.parent().context("the cache has no folder")?)?;
    io::copy(&mut progress.wrap_read(response.into_reader()), &mut File::create(&partial)?)?;
    progress.finish();
    Ok(fs::rename(partial, path)?)
}
