//! Laying out our file.

use cubequant::Layout;
use safetensors::Dtype;

use super::manifest::{
    CODES, COLUMNS, INPUT_SCALES, KEY, Manifest, PARAMS, PackedRecord, TYPED_METADATA, VERSION,
    code_shape,
};
use crate::{
    Error, Result,
    algorithms::transform::HostTransform,
    files::{
        disk::Bytes,
        formats::{
            burn_store,
            plan::Plan,
            safetensors::{EntryParts, Part, safetensors_plan},
        },
        metadata::write_key,
        tensors::{Contents, Entry, Extras, Weight, word_bytes},
    },
};

pub fn plan_native(contents: &Contents, notes: &mut Vec<String>) -> Result<Plan> {
    let mut contents = contents.clone();
    burn_store::swap_axes_if_plain(&mut contents)?;
    let (recipe, keeps_types) = (contents.recipe.clone(), contents.keeps_types);
    let mut manifest = Manifest { recipe, keeps_types, ..Manifest::default() };
    let has_packed = contents.has_packed();
    let mut tensors = Vec::new();
    for entry in &contents.entries {
        let name = || entry.name.clone();
        if entry.extras != Extras::default() {
            manifest.layers.insert(name(), entry.extras.clone());
        }
        // A file of floats is for other tools too, which would not find a tied tensor.
        if let Some(owner) = entry.tied_to.clone().filter(|_| has_packed) {
            manifest.ties.insert(name(), owner);
        } else if let Some(layout) = entry.layout() {
            let (scheme, shape) = (layout.scheme().clone(), entry.shape.clone());
            let packed_shape = (layout.shape() != shape).then(|| layout.shape().to_vec());
            let HostTransform { scales, rotation } = entry.transform().cloned().unwrap_or_default();
            manifest.tensors.insert(name(), PackedRecord { scheme, shape, packed_shape, rotation });
            tensors.push(EntryParts { entry: entry.clone(), parts: parts(entry, layout) });
            if let Some(scales) = scales {
                let bytes = Bytes::owned(bytemuck::cast_slice(&scales).to_vec());
                let tensor =
                    Entry::plain(name() + INPUT_SCALES, &[scales.len()], Dtype::F32, bytes);
                tensors.push(EntryParts::plain(tensor)?);
            }
        } else {
            tensors.push(EntryParts::plain(entry.clone())?);
        }
    }

    let mut metadata = contents.metadata.texts();
    metadata.remove(KEY);
    let typed = contents.metadata.0.iter().filter(|(_, value)| value.as_str().is_none());
    let mut bytes = Vec::new();
    typed.for_each(|(key, value)| write_key(key, value, &mut bytes));
    if has_packed && !bytes.is_empty() {
        let entry = Entry::plain(TYPED_METADATA, &[bytes.len()], Dtype::U8, Bytes::owned(bytes));
        tensors.push(EntryParts::plain(entry)?);
    } else if !bytes.is_empty() {
        notes.push("metadata that is not text is left out of a safetensors file of floats".into());
    }
    if manifest != Manifest::default() {
        let text = serde_json::to_string(&Manifest { version: VERSION, ..manifest });
        metadata.insert(KEY.into(), text.map_err(|error| Error::syntax("manifest", error))?);
    }
    safetensors_plan(tensors, metadata, encode, 1)
}

fn parts(entry: &Entry, layout: &Layout) -> Vec<Part> {
    let part =
        |part: &str, shape: &[usize]| Part::new(format!("{}{part}", entry.name), Dtype::U32, shape);
    let params = PARAMS.into_iter().zip(layout.param_parts()).filter(|&(_, words)| words > 0);
    let mut parts = vec![part(CODES, &code_shape(layout))];
    parts.extend(params.map(|(name, words)| part(name, &[words])));
    parts.extend(entry.is_reordered().then(|| part(COLUMNS, &layout.shape()[1..])));
    parts
}

fn encode(Weight { packed, columns }: &Weight) -> Result<Vec<Vec<u8>>> {
    let [codes, params @ ..] = word_bytes(packed);
    let params = params.into_iter().filter(|part| !part.is_empty());
    let parts =
        [codes].into_iter().chain(params).chain(columns.as_deref().map(bytemuck::cast_slice));
    Ok(parts.map(<[u8]>::to_vec).collect())
}
