//! A Hugging Face model in llama.cpp's names and conventions.

use std::collections::HashMap;

use safetensors::Dtype;
use serde_json::Value;

use super::vocabulary::tokenizer_keys;
use crate::{
    Result, Stored,
    error::listed,
    files::{Contents, Entry, FILE_TYPE, Keys, Translated, permuted_rows, renamed},
    llm::{Config, Pretrained, sampler::GGUF_SAMPLING},
};

pub(super) struct ToGguf {
    config: Config,
    /// Each parameter's name in GGUF, and its place in the file.
    names: HashMap<String, (String, usize)>,
    keys: Keys,
    notes: Vec<String>,
}

impl ToGguf {
    pub fn new(source: &Pretrained) -> Result<Self> {
        let (config, mut notes) = (source.config().clone(), Vec::new());
        let mut keys = Keys(config.gguf_metadata()?);
        keys.set("general.type", "model");
        if let Some(name) = model_name(source) {
            keys.set("general.name", name);
        }
        // The writer puts the type of the tensors here.
        keys.set(FILE_TYPE, 0u32);
        keys.0.extend(tokenizer_keys(source, &mut notes)?.0);
        let generation = source.side_fields("generation_config.json")?;
        for (key, field) in GGUF_SAMPLING {
            match generation.0.get(field).and_then(Value::as_f64) {
                Some(count) if field == "top_k" => keys.set(key, count as i32),
                Some(value) => keys.set(key, value as f32),
                None => {}
            }
        }
        let names = source.gguf_names()?.into_iter().zip(0..);
        let names = names.map(|((name, in_gguf), place)| (name, (in_gguf, place))).collect();
        Ok(Self { config, names, keys, notes })
    }

    pub fn name_of(&self, name: &str) -> Option<&str> {
        self.names.get(name).map(|(in_gguf, _)| &in_gguf[..])
    }

    pub fn translate(&self, mut contents: Contents) -> Result<Translated> {
        let mut entries = contents.take_entries();
        entries.sort_by_key(|entry| self.names.get(&entry.name).map(|&(_, place)| place));
        contents.extend(entries)?;
        let mut left = Vec::new();
        let mut translated = Translated::new(contents, |entry| {
            let Some(name) = self.name_of(&entry.name) else {
                left.push(entry.name);
                return Ok(Vec::new());
            };
            Ok(vec![renamed(self.convert(entry, name)?, name)])
        })?;
        let contents = &mut translated.contents;
        for (name, values) in self.config.gguf_tensors() {
            contents.push(Entry::stored(name, Stored::Plain(values[..].into()))?)?;
        }
        contents.metadata = self.keys.clone();
        contents.notes.extend(self.notes.iter().cloned());
        if !left.is_empty() {
            contents
                .notes
                .push(listed("the text model has no use for these, so they are left out:", &left));
        }
        Ok(translated)
    }

    fn convert(&self, entry: Entry, name: &str) -> Result<Entry> {
        let architecture = self.config.architecture;
        // llama.cpp adds and multiplies by vectors only in `f32`.
        let entry = if entry.shape.len() == 1 { entry.decoded(Dtype::F32) } else { entry };
        let layer = name.rsplit('.').nth(1).unwrap_or_default();
        if architecture.gguf_permutes_rotary && matches!(layer, "attn_q" | "attn_k") {
            return permuted_rows(
                &entry,
                interleaved_halves(entry.shape[0], self.config.head_size),
            );
        }
        if architecture.norm_offset != 0.0 && layer.ends_with("norm") {
            let mut gains = entry.decoder()?.read(0..entry.elements())?.into_owned();
            gains.iter_mut().for_each(|gain| *gain += architecture.norm_offset);
            return Entry::stored(name, Stored::Plain(gains[..].into()));
        }
        Ok(entry)
    }
}

/// Decodes the weights that are packed in a way that GGUF lacks, such as FP8, to be quantized again.
pub(super) fn decode_other_schemes(contents: &mut Contents) {
    let mut names = Vec::new();
    for entry in &mut contents.entries {
        let is_other = entry.layout().is_some_and(|layout| !layout.scheme().is_ggml());
        if is_other || entry.is_reordered() || entry.transform().is_some() {
            names.push(entry.name.clone());
            *entry = entry.decoded(Dtype::F32);
        }
    }
    if !names.is_empty() {
        contents
            .notes
            .push(listed("GGUF lacks the source's scheme, so these are decoded first:", &names));
    }
}

/// transformers rotates row `i` of a head with row `i + size / 2`, and llama.cpp two neighbours.
fn interleaved_halves(rows: usize, size: usize) -> Vec<usize> {
    (0..rows).map(|row| row - row % size + row % size / 2 + row % 2 * (size / 2)).collect()
}

/// The name of the model's folder, or of its repository if that is in the hub's cache.
fn model_name(source: &Pretrained) -> Option<String> {
    let contents = &source.weights().0;
    let path = std::path::absolute(contents.folder.as_ref().or(contents.path.as_ref())?).ok()?;
    let names = Vec::from_iter(path.iter().rev().map(|name| name.to_string_lossy()));
    let repository = names.iter().find_map(|name| name.strip_prefix("models--")?.split_once("--"));
    let name = repository.map_or(&names.first()?[..], |(_, name)| name);
    Some(name.strip_suffix(".safetensors").unwrap_or(name).into())
}
