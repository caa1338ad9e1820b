//! `quantize` and `dequantize`.

use std::path::PathBuf;

use anyhow::Result;
use burn::tensor::{Device, FloatDType};
use burn_cubequant::{Checkpoint, Recipe, SaveProgress};
use indicatif::DecimalBytes;

use crate::print::{self, Bar};

/// A model has hundreds of layers of one shape, and each may get the same note.
const NOTES_SHOWN: usize = 5;

#[derive(clap::Args)]
pub struct Output {
    /// NAME.safetensors, NAME.gguf, or a folder for Hugging Face's tools.
    #[arg(short = 'o', long = "output", value_name = "OUTPUT")]
    pub path: PathBuf,
    /// Replace files in the output folder, and remove its old shards. An input is never replaced.
    #[arg(long)]
    force: bool,
}

impl Output {
    pub fn is_folder(&self) -> bool {
        let extension = self.path.extension().unwrap_or_default().to_ascii_lowercase();
        extension != "safetensors" && extension != "gguf"
    }
}

pub fn quantize(
    input: Checkpoint,
    recipe: &Recipe,
    device: &Device,
    output: &Output,
) -> Result<()> {
    let packed = input.tensors().filter(|tensor| tensor.scheme.is_some()).count();
    let notes = (packed > 0).then(|| format!("{packed} tensors were quantized already and are copied; dequantize first to change them"));
    save(bytes(&input), &input.quantize(recipe, device)?, output, notes)
}

pub fn dequantize(input: Checkpoint, dtype: FloatDType, output: &Output) -> Result<()> {
    save(bytes(&input), &input.dequantize(dtype)?, output, None)
}

fn bytes(checkpoint: &Checkpoint) -> u64 {
    checkpoint.tensors().map(|tensor| tensor.bytes as u64).sum()
}

fn save(before: u64, checkpoint: &Checkpoint, output: &Output, note: Option<String>) -> Result<()> {
    let mut bar = Bar::new();
    let show = move |now: SaveProgress<'_>| bar.show(now.tensor, now.written, now.total);
    let saved = match output.force {
        true => checkpoint.save_over(&output.path, show)?,
        false => checkpoint.save_with_progress(&output.path, show)?,
    };
    let notes: Vec<_> = note.into_iter().chain(saved.notes).collect();
    notes.iter().take(NOTES_SHOWN).for_each(|note| print::aside(&format!("note: {note}")));
    if notes.len() > NOTES_SHOWN {
        print::aside(&format!(
            "note: and {} more; `cubequant inspect` lists each tensor's type",
            notes.len() - NOTES_SHOWN
        ));
    }
    let (count, [before, after]) =
        (checkpoint.tensors().len(), [before, saved.bytes].map(DecimalBytes));
    Ok(print::line(&format!("{}: {count} tensors, {after} from {before}", output.path.display()))?)
}
