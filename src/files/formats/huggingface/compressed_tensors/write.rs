//! A model's weights and settings in the compressed-tensors format, as transformers loads them.

use std::collections::{BTreeMap, HashMap};

use cubequant::Granularity;
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use super::{
    experts,
    roles::{ExportedTensor, Model, Role, layer},
    storage::{FORMAT, Storage, weight_settings},
    targets::{Targets, targets},
    write_config::{Activations, KV_CACHE, set_float_type, source_config},
};
use crate::{
    Result,
    files::{
        formats::{
            export::{cannot_hold, exportable},
            huggingface::{mxfp4, settings::CONFIG_KEYS},
            plan::Plan,
            safetensors::safetensors_plan,
        },
        tensors::{Contents, Data, Entry, quantized},
    },
};

/// Zero points are packed along the rows, and those of this many rows fill whole words.
const CHUNK_ROWS: usize = 32;
/// Those that the kernels for this format take.
const SMALLER_GROUPS: [usize; 3] = [128, 64, 32];

/// The tensors as they will be written.
#[derive(Default)]
struct Export {
    tensors: Vec<ExportedTensor>,
    /// The entries of `config_groups`, still without their formats and targets.
    groups: Vec<Value>,
    /// For each kind of change that the export made: the first tensor changed, and how many were.
    changes: BTreeMap<String, (String, usize)>,
}

/// The file of weights, and the `config.json` that describes it.
pub fn plan_compressed_tensors(
    contents: &Contents,
    notes: &mut Vec<String>,
) -> Result<(Plan, Value)> {
    let (source, old) = source_config(contents, notes)?;
    let entries = mxfp4::as_transformers_has_them(&contents.entries, &source);
    let (model, activations) = (Model::new(&source, &entries), Activations::new(&old));
    let mut export = Export::default();
    // The experts' group must be the first, and the head follows the other layers.
    let roles = Vec::from_iter(entries.iter().map(|entry| model.role(entry)));
    let mut order = Vec::from_iter(entries.iter().zip(roles));
    order.sort_by_key(|&(_, role)| (role == Role::Head, role != Role::Expert));
    for (entry, role) in order {
        export
            .add(entry, role, &model, &activations)
            .map_err(|error| error.of_tensor(&entry.name))?;
    }

    let (mut config, storage) = (source.clone(), export.storage(&model));
    if export.groups.is_empty() {
        set_float_type(&mut config, &contents.entries);
        if !export.changes.is_empty() {
            let advice = "a `.safetensors` file holds them packed";
            notes.push(format!("transformers loads none of these layers packed, so the folder is no smaller; {advice}"));
        }
    } else if !source["pretrained_cfg"].is_null() {
        let actual = "one of timm, which loads only floats";
        return Err(cannot_hold(FORMAT, "a model of transformers", actual));
    } else {
        config[CONFIG_KEYS[0]] = export.settings(&model, storage, &old)?;
    }
    notes.extend(export.notes(&model));

    let packed = export
        .tensors
        .iter()
        .filter_map(|tensor| Some((layer(&tensor.entry)?, &export.groups[tensor.group?])));
    let packed: HashMap<_, _> = packed.collect();
    let mut written = Vec::new();
    for ExportedTensor { entry, .. } in &export.tensors {
        if !activations.is_stale(&entry.name, !packed.is_empty(), |name| packed.get(name).copied())
        {
            written.extend(
                storage.tensors(entry.clone()).map_err(|error| error.of_tensor(&entry.name))?,
            );
        }
    }
    let mut metadata = contents.metadata.texts();
    metadata.insert("format".into(), "pt".into());
    Ok((safetensors_plan(written, metadata, storage.encoder(), CHUNK_ROWS)?, config))
}

/// transformers has no partial groups, so a layer that is yet to be quantized gets the largest that fit.
fn with_whole_groups(entry: &Entry) -> Result<Option<Entry>> {
    let Data::Quantized { source, layout, rounder } = &entry.data else { return Ok(None) };
    let (scheme, inputs) = (layout.scheme(), entry.shape[1]);
    let Granularity::Block(block) = scheme.granularity() else { return Ok(None) };
    let is_ragged = matches!(block[..], [size] if !inputs.is_multiple_of(size));
    if !is_ragged || !scheme.is_integer() || weight_settings(layout).is_err() {
        return Ok(None);
    }
    let fits = |&size: &usize| size < block[0] && inputs.is_multiple_of(size);
    let Some(size) = SMALLER_GROUPS.into_iter().find(fits) else { return Ok(None) };
    quantized(source, &scheme.with_granularity(Granularity::Block(vec![size]))?, rounder).map(Some)
}

impl Export {
    fn add(
        &mut self,
        entry: &Entry,
        role: Role,
        model: &Model<'_>,
        activations: &Activations<'_>,
    ) -> Result<()> {
        let mut entry = exportable(entry, FORMAT)?;
        if matches!(role, Role::Linear | Role::Head)
            && let Some(other) = with_whole_groups(&entry)?
        {
            let change = format!("{} inputs are not whole groups", entry.shape[1]);
            self.note(
                &entry,
                format!("written as {}: {change} of {}", other.encoding(), entry.encoding()),
            );
            entry = other;
        }
        if let Some(reason) = role.objection(&entry) {
            entry = self.floats(&entry, &reason);
        }
        if role == Role::Expert
            && let Some(other) = experts::symmetric(&entry)?
        {
            let change = "transformers cannot load experts that have zero points";
            self.note(&entry, format!("written as {}: {change}", other.encoding()));
            entry = other;
        }
        let mut group = None;
        if let Some((layout, name)) = entry.layout().zip(layer(&entry)) {
            let mut settings = json!({ "weights": weight_settings(layout)? });
            if entry.unquantized().is_none() {
                activations.carry_over(name, &mut settings)?;
            }
            group = self.groups.iter().position(|known| *known == settings);
            if role == Role::Head && model.initializes_weights.is_some() {
                (entry, group) = (self.floats(&entry, "transformers may tie it"), None);
            } else if role == Role::Head && (group.is_none() || group != self.main()) {
                let reason = "with `dequantize=True`, transformers would decode it by the other layers' scheme";
                (entry, group) = (self.floats(&entry, reason), None);
            } else if group.is_none() {
                group = Some(self.groups.len());
                self.groups.push(settings);
            }
        }
        self.tensors.push(ExportedTensor { entry, role, group });
        Ok(())
    }

    /// The tensor in floats: the originals if it is yet to be quantized, and else its decoded
    /// values.
    fn floats(&mut self, entry: &Entry, reason: &str) -> Entry {
        self.note(entry, format!("written as floats: {reason}"));
        let decoded = || entry.decoded(Dtype::F32);
        entry.unquantized().cloned().unwrap_or_else(decoded)
    }

    fn note(&mut self, entry: &Entry, change: String) {
        self.changes.entry(change).or_insert_with(|| (entry.name.clone(), 0)).1 += 1;
    }

    fn notes(&self, model: &Model<'_>) -> Vec<String> {
        let is_widened = |group: &Value| group["weights"]["num_bits"] != 8;
        let widened = model.initializes_weights.filter(|_| self.groups.iter().any(is_widened));
        let widened = widened.map(|kind| {
            format!("each code takes a byte: transformers cannot load `{kind}` with narrower ones")
        });
        let changes = self.changes.iter().map(|(change, (name, count))| match count - 1 {
            0 => format!("tensor `{name}` is {change}"),
            others => format!("tensor `{name}` and {others} more are {change}"),
        });
        widened.into_iter().chain(changes).collect()
    }

    /// The group that has the most linear layers.
    fn main(&self) -> Option<usize> {
        let mut counts = BTreeMap::<usize, usize>::new();
        let linear = self.tensors.iter().filter(|tensor| tensor.role == Role::Linear);
        linear
            .filter_map(|tensor| tensor.group)
            .for_each(|group| *counts.entry(group).or_default() += 1);
        counts.into_iter().max_by_key(|&(_, count)| count).map(|(group, _)| group)
    }

    fn storage(&self, model: &Model<'_>) -> Storage {
        // compressed-tensors stores W8A8 in bytes, but transformers loads experts only from words.
        let is_w8a8 = |group: &Value| {
            group["weights"]["num_bits"] == 8 && !group["input_activations"].is_null()
        };
        let has_experts = self.tensors.iter().any(|tensor| tensor.role == Role::Expert);
        match model.initializes_weights.is_some() || self.groups.iter().all(is_w8a8) && !has_experts
        {
            true => Storage::Bytes,
            false => Storage::Words,
        }
    }

    /// The `quantization_config`. `old` is the source's.
    fn settings(&self, model: &Model<'_>, storage: Storage, old: &Value) -> Result<Value> {
        if let Some(kind) = model.rearranges {
            let expected = "a model whose layers transformers can load packed";
            return Err(cannot_hold("model_type", expected, format!("`{kind}`")));
        }
        experts::check(&self.tensors, &self.groups, storage)?;
        let Targets { groups, ignore } =
            targets(model, &self.tensors, self.groups.len(), self.main())?;
        let format = |group: &Value| storage.format(&group["weights"]);
        let first = format(&self.groups[0]);
        let is_uniform = self.groups.iter().all(|group| format(group) == first);
        let groups = self.groups.iter().zip(groups).enumerate().map(|(index, (group, targets))| {
            let mut group = group.clone();
            group["format"] = format(&group).into();
            group["targets"] = json!(targets);
            (format!("group_{index}"), group)
        });
        let mut settings = json!({
            "quant_method": FORMAT,
            "format": if is_uniform { first } else { "mixed-precision" },
            "quantization_status": "compressed",
            "config_groups": Map::from_iter(groups),
            "ignore": ignore,
        });
        if !old[KV_CACHE].is_null() {
            settings[KV_CACHE] = old[KV_CACHE].clone();
        }
        Ok(settings)
    }
}
