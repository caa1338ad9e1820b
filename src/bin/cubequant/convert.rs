//! The input and the output of `quantize` and `dequantize`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use burn::tensor::FloatDType;
use burn_cubequant::{
    Checkpoint, OutputFormat, SaveProgress, Saved,
    llm::{Export, Pretrained},
};
use indicatif::DecimalBytes;

use crate::{
    fetch,
    print::{self, Bar},
};

/// A model has hundreds of layers of one shape, and each may get the same note.
const NOTES_SHOWN: usize = 5;

pub struct Input {
    path: PathBuf,
    pub weights: Checkpoint,
}

impl Input {
    /// Also checks that `output` replaces no file of it, and none of `others`.
    pub fn open(name: &Path, others: &[&Path], output: &Output) -> Result<Self> {
        let is_folder = OutputFormat::of(&output.path)? == OutputFormat::Folder;
        let path = fetch::model(name, is_folder)?;
        let weights = Checkpoint::open(&path)?;
        weights.check_keeps(&[&[&*path], others].concat(), &output.path)?;
        Ok(Self { path, weights })
    }

    /// The model, if it is a folder of an architecture that we know. Any other input is converted
    /// tensor by tensor, but llama.cpp could not run such a GGUF file of a folder.
    pub fn language_model(&self, output: &Output) -> Result<Option<Pretrained>> {
        let is_described = self.path.join("config.json").exists();
        match Pretrained::new(self.weights.clone()) {
            Ok(model) => Ok((!model.is_gguf()).then_some(model)),
            Err(error) if is_described && OutputFormat::of(&output.path)? == OutputFormat::Gguf => {
                Err(error.into())
            }
            Err(_) => Ok(None),
        }
    }
}

#[derive(clap::Args)]
pub struct Output {
    /// NAME.safetensors, NAME.gguf, or a folder for Hugging Face's tools.
    #[arg(short = 'o', long = "output", value_name = "OUTPUT")]
    pub path: PathBuf,
    /// Replace files in the output folder, its old shards, and another unfinished calibration. An
    /// input is never replaced.
    #[arg(long)]
    force: bool,
}

impl Output {
    pub fn export(&self, model: &Pretrained) -> Result<Export> {
        Ok(Export::new(model, &self.path)?.overwrite(self.force))
    }

    pub fn save(&self, weights: &Checkpoint, export: Option<&Export>) -> Result<Saved> {
        let mut bar = Bar::new();
        let show = move |now: SaveProgress<'_>| bar.show(now.tensor, now.written, now.total);
        Ok(match export {
            Some(export) => export.save(weights, show)?,
            None if self.force => weights.save_over(&self.path, show)?,
            None => weights.save_with_progress(&self.path, show)?,
        })
    }

    pub fn report(&self, input: &Input, saved: &Saved, note: Option<String>) -> Result<()> {
        let notes: Vec<_> = note.iter().chain(&saved.notes).collect();
        notes.iter().take(NOTES_SHOWN).for_each(|note| print::aside(&format!("note: {note}")));
        if notes.len() > NOTES_SHOWN {
            print::aside(&format!(
                "note: and {} more; `cubequant inspect` lists each tensor's type",
                notes.len() - NOTES_SHOWN
            ));
        }
        let before = input.weights.tensors().map(|tensor| tensor.bytes as u64).sum();
        let (count, [before, after]) =
            (input.weights.tensors().len(), [before, saved.bytes].map(DecimalBytes));
        Ok(print::line(&format!(
            "{}: {count} tensors, {after} from {before}",
            self.path.display()
        ))?)
    }
}

pub fn dequantize(name: &Path, dtype: FloatDType, output: &Output) -> Result<()> {
    let input = Input::open(name, &[], output)?;
    let is_translated = match OutputFormat::of(&output.path)? {
        OutputFormat::Gguf => true,
        // Our own file has the config and the tokenizer in its metadata.
        OutputFormat::Folder => input.path.is_file(),
        // Other tools read a file of floats under the names that it had.
        _ => false,
    };
    let model = if is_translated { input.language_model(output)? } else { None };
    let export = model.as_ref().map(|model| output.export(model)).transpose()?;
    let weights = model.as_ref().map_or(&input.weights, Pretrained::weights);
    let saved = output.save(&weights.clone().dequantize(dtype)?, export.as_ref())?;
    output.report(&input, &saved, None)
}
