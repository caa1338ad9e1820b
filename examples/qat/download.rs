//! Downloading a file whole or not at all.

use std::{fs, io, path::Path};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use tempfile::NamedTempFile;

pub fn download(url: &str, path: &Path) -> Result<()> {
    let response = reqwest::blocking::get(url)?.error_for_status()?;
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}")?;
    let bar = response.content_length().map_or_else(ProgressBar::no_length, ProgressBar::new);
    let bar = bar.with_style(style);
    let folder = path.parent().context("the cache has no folder")?;
    fs::create_dir_all(folder)?;
    // Renamed once it is whole, so that a broken download is never taken for the file.
    let mut partial = NamedTempFile::new_in(folder)?;
    io::copy(&mut bar.wrap_read(response), &mut partial)?;
    bar.finish();
    partial.persist(path)?;
    Ok(())
}
