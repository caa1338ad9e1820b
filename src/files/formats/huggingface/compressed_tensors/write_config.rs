//! A model's `config.json`: what its old quantization settings said, and its new ones.

use std::collections::HashMap;

use safetensors::Dtype;
use serde_json::{Value, json};

use super::storage::FORMAT;
use crate::{
    Error, Result,
    files::{
        disk::{parse_json, read_json},
        formats::huggingface::settings::{CONFIG, CONFIG_KEYS, is_quantization},
        names::split_last,
        tensors::{Contents, Data, Entry},
    },
};

/// The keys of a group for its activations, and how the names of their tensors start.
const ACTIVATIONS: [(&str, &str); 2] =
    [("input_activations", "input"), ("output_activations", "output")];
pub const KV_CACHE: &str = "kv_cache_scheme";
const TYPE_NAMES: [(Dtype, &str); 4] = [
    (Dtype::F64, "float64"),
    (Dtype::F32, "float32"),
    (Dtype::F16, "float16"),
    (Dtype::BF16, "bfloat16"),
];

/// The source's config with its quantization removed, and the removed settings if they were
/// compressed-tensors'.
pub fn source_config(contents: &Contents, notes: &mut Vec<String>) -> Result<(Value, Value)> {
    let path = contents.folder.as_ref().map(|folder| folder.join(CONFIG));
    let config = path.filter(|path| path.exists()).as_deref().map(read_json).transpose()?;
    let text = contents.side_files.iter().find(|file| file.0 == CONFIG);
    let config = config.or(text.map(|(_, text)| parse_json(text)).transpose()?);
    let Some(mut config) = config.filter(Value::is_object) else {
        notes.push(format!("no model's folder was read, so {CONFIG} has only the quantization"));
        return Ok((json!({}), Value::Null));
    };
    let mut old = Vec::new();
    each_part(&mut config, &mut |part| {
        for key in CONFIG_KEYS {
            if is_quantization(key, &part[key]) {
                old.extend(part.as_object_mut().and_then(|fields| fields.remove(key)));
            }
        }
    });
    let is_compressed = |settings: &Value| {
        settings["quant_method"].as_str().is_some_and(|name| name.replace('_', "-") == FORMAT)
    };
    Ok((config, old.into_iter().find(is_compressed).unwrap_or_default()))
}

/// Sets `dtype` to the type that the tensors were decoded to, so that transformers loads them in
/// it.
pub fn set_float_type(config: &mut Value, entries: &[Entry]) {
    let name = |entry: &Entry| TYPE_NAMES.iter().find(|known| Some(known.0) == entry.dtype());
    let decoded = entries.iter().find(|entry| matches!(entry.data, Data::Decoded { .. }));
    let is_shared = |first: &_| entries.iter().filter_map(name).all(|other| other == *first);
    let Some(&(_, name)) = decoded.and_then(name).filter(is_shared) else { return };
    each_part(config, &mut |part| {
        for key in ["dtype", "torch_dtype"] {
            if part[key].is_string() {
                part[key] = name.into();
            }
        }
    });
}

/// Visits a config and those within it, such as a multimodal model's `text_config`.
fn each_part(config: &mut Value, visit: &mut impl FnMut(&mut Value)) {
    visit(config);
    let values = config.as_object_mut().into_iter().flat_map(|fields| fields.values_mut());
    values.filter(|value| value.is_object()).for_each(|part| each_part(part, visit));
}

/// How a compressed-tensors source quantizes the activations of the layers that it has packed.
pub struct Activations<'a> {
    settings: &'a Value,
    groups: Vec<&'a Value>,
    by_target: HashMap<&'a str, &'a Value>,
}

impl<'a> Activations<'a> {
    pub fn new(settings: &'a Value) -> Self {
        let groups = settings["config_groups"].as_object().into_iter().flat_map(|all| all.values());
        let groups: Vec<_> = groups.collect();
        let mut by_target = HashMap::new();
        for &group in &groups {
            let targets = group["targets"].as_array().into_iter().flatten();
            by_target.extend(targets.filter_map(Value::as_str).map(|target| (target, group)));
        }
        Self { settings, groups, by_target }
    }

    /// Adds the source's settings for `layer` to its new group.
    pub fn carry_over(&self, layer: &str, group: &mut Value) -> Result<()> {
        let refused = |actual| {
            let expected = "one setting for the activations of each kind of packed weight";
            Err(Error::malformed("config_groups", expected, actual))
        };
        let has_any = |old: &Value| ACTIVATIONS.iter().any(|(key, _)| !old[key].is_null());
        if self.groups.iter().any(|old| old["weights"].is_null() && has_any(old)) {
            return refused("a group that quantizes only activations");
        }
        // Other targets are classes and regular expressions, so there the weights' settings decide.
        let suits = |old: &&Value| {
            ["num_bits", "type", "symmetric", "group_size"].iter().all(|key| {
                let [old, new] = [&old["weights"][key], &group["weights"][key]];
                old.is_null() || new.is_null() || old == new
            })
        };
        let candidates = match self.by_target.get(layer) {
            Some(&old) => vec![old],
            None => self.groups.iter().copied().filter(suits).collect(),
        };
        let Some((first, others)) = candidates.split_first() else { return Ok(()) };
        for (key, _) in ACTIVATIONS {
            if others.iter().any(|other| other[key] != first[key]) {
                return refused("several");
            }
            if !first[key].is_null() {
                group[key] = first[key].clone();
            }
        }
        Ok(())
    }

    /// Whether a tensor is a scale or a zero point that the new settings have no use for.
    /// `group_of` gives a layer's new group.
    pub fn is_stale<'g>(
        &self,
        name: &str,
        keeps_cache: bool,
        group_of: impl Fn(&str) -> Option<&'g Value>,
    ) -> bool {
        let (layer, last) = split_last(name);
        let ends = ["_global_scale", "_scale", "_zero_point"];
        let Some(of) = ends.iter().find_map(|end| last.strip_suffix(end)) else { return false };
        match ACTIVATIONS.iter().find(|(_, start)| *start == of) {
            Some((key, _)) => {
                self.groups.iter().any(|old| !old[key].is_null())
                    && group_of(layer).is_none_or(|group| group[key].is_null())
            }
            None => matches!(of, "k" | "v") && !keeps_cache && !self.settings[KV_CACHE].is_null(),
        }
    }
}
