//! Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence).

use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use burn::{data::dataloader::batcher::Batcher, prelude::*};
use flate2::read::GzDecoder;

use crate::download::download;

const SIDE: usize = 28;
const DEBIAN: &str = "/usr/share/datasets/fashion-mnist";
const SOURCE: &str =
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion";

#[derive(Debug, Clone)]
pub struct Item {
    pixels: [u8; SIDE * SIDE],
    label: u8,
}

#[derive(Debug, Clone)]
pub struct Batch {
    pub images: Tensor<4>,
    pub labels: Tensor<1, Int>,
}

pub struct Stack;

impl Batcher<Item, Batch> for Stack {
    fn batch(&self, items: Vec<Item>, device: &Device) -> Batch {
        let pixels: Vec<_> = items
            .iter()
            .flat_map(|item| item.pixels)
            .map(|pixel| f32::from(pixel) / 255.0)
            .collect();
        let labels: Vec<_> = items.iter().map(|item| i32::from(item.label)).collect();
        Batch {
            images: Tensor::from_data(
                TensorData::new(pixels, [items.len(), 1, SIDE, SIDE]),
                device,
            ),
            labels: Tensor::from_data(&labels[..], device),
        }
    }
}

/// `split` is `train` or `t10k`. With no folder, it takes Debian's copy or downloads one.
pub fn load(folder: Option<&Path>, split: &str) -> Result<Vec<Item>> {
    let images = read(&find(folder, &format!("{split}-images-idx3-ubyte"))?, &[SIDE, SIDE])?;
    let labels = read(&find(folder, &format!("{split}-labels-idx1-ubyte"))?, &[])?;
    let images = images.as_chunks().0;
    ensure!(
        images.len() == labels.len(),
        "{split}: {} images, but {} labels",
        images.len(),
        labels.len()
    );
    ensure!(labels.iter().all(|&label| label < 10), "{split}: expected labels from 0 to 9");
    Ok(images.iter().zip(labels).map(|(&pixels, label)| Item { pixels, label }).collect())
}

fn find(folder: Option<&Path>, name: &str) -> Result<PathBuf> {
    let zipped = format!("{name}.gz");
    // Some tools that unpack the files put a dot before `idx`.
    let names = [zipped.clone(), name.into(), name.replace("-idx", ".idx")];
    let within =
        |folder: &Path| names.iter().map(|name| folder.join(name)).find(|path| path.is_file());
    if let Some(folder) = folder {
        return within(folder)
            .with_context(|| format!("{} has neither {zipped} nor {name}", folder.display()));
    }
    let cache = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/fashion-mnist");
    if let Some(path) = within(DEBIAN.as_ref()).or_else(|| within(&cache)) {
        return Ok(path);
    }
    download(&format!("{SOURCE}/{zipped}"), &cache.join(&zipped)).context(
        "cannot download Fashion-MNIST; pass --data, or install Debian's dataset-fashion-mnist",
    )?;
    Ok(cache.join(zipped))
}

/// The bytes of an IDX file, zipped or not, whose items have these sides.
fn read(path: &Path, sides: &[usize]) -> Result<Vec<u8>> {
    let unreadable = || format!("cannot read {}", path.display());
    let mut bytes = fs::read(path).with_context(unreadable)?;
    if bytes.starts_with(&[0x1f, 0x8b]) {
        let zipped = std::mem::take(&mut bytes);
        GzDecoder::new(&zipped[..])
            .take(1 << 30)
            .read_to_end(&mut bytes)
            .with_context(unreadable)?;
    }
    let start = 4 * (sides.len() + 2);
    let (length, size) = (bytes.len().saturating_sub(start), sides.iter().product::<usize>());
    let header = [0x801 + sides.len(), length / size].into_iter().chain(sides.iter().copied());
    let header: Vec<_> = header.flat_map(|word| (word as u32).to_be_bytes()).collect();
    let is_whole = bytes.starts_with(&header) && length > 0 && length.is_multiple_of(size);
    ensure!(
        is_whole,
        "{}: expected a whole IDX file of bytes, with items of shape {sides:?}",
        path.display()
    );
    Ok(bytes.split_off(start))
}
