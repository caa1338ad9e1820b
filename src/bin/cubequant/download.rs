//! Downloading a file whole or not at all.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

pub fn download(url: &str, path: &Path) -> Result<()> {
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
