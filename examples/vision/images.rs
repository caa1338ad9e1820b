//! Photographs as the model takes them.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use image::{DynamicImage, ImageDecoder, ImageReader, RgbImage, imageops::FilterType};

const SIDE: usize = 224;
const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];

/// The folder's PNG and JPEG files, by name. Hidden ones, such as macOS leaves, are not images.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        !name.starts_with('.') && [".png", ".jpg", ".jpeg"].iter().any(|end| name.ends_with(end))
    });
    ensure!(!paths.is_empty(), "{} has no PNG or JPEG file", folder.display());
    paths.sort();
    Ok(paths)
}

/// Upright, scaled to fill the model's square, and cut to it.
pub fn read(path: &Path) -> Result<RgbImage> {
    let decode = || -> Result<DynamicImage> {
        let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
        let orientation = decoder.orientation()?;
        let mut image = DynamicImage::from_decoder(decoder)?;
        image.apply_orientation(orientation);
        Ok(image)
    };
    let image = decode().with_context(|| format!("cannot read {}", path.display()))?;
    Ok(image.resize_to_fill(SIDE as u32, SIDE as u32, FilterType::CatmullRom).into_rgb8())
}

pub fn stack(images: &[RgbImage], device: &Device) -> Tensor<4> {
    let planes = images.iter().flat_map(|image| (0..3).map(move |channel| (image, channel)));
    let values = planes.flat_map(|(image, channel)| {
        image.pixels().map(move |pixel| {
            (f32::from(pixel[channel]) / 255.0 - MEAN[channel]) / DEVIATION[channel]
        })
    });
    Tensor::from_data(TensorData::new(values.collect(), [images.len(), 3, SIDE, SIDE]), device)
}
