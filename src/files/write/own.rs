//! Laying out our own file.

use ::safetensors::Dtype;
use cubequant::Layout;

use super::{plain_part, safetensors_plan, stream::Plan, text_metadata, word_bytes};
use crate::{
    Checkpoint, Error, Result,
    algorithms::transform::HostTransform,
    files::{
        entry::{Entry, Weight},
        gguf::write_key,
        manifest::{self, Extras, Manifest, PackedRecord},
        region::Region,
        safetensors::Part,
    },
};

pub(super) fn plan(checkpoint: &Checkpoint, notes: &mut Vec<String>) -> Result<Plan> {
    let checkpoint = &checkpoint.clone().with_burns_axes()?;
    let (recipe, keeps_types) = (checkpoint.recipe.clone(), checkpoint.keeps_types);
    let mut manifest = Manifest { recipe, keeps_types, ..Manifest::default() };
    let has_packed = checkpoint.entries.iter().any(|entry| entry.layout().is_some());
    let mut tensors = Vec::new();
    for entry in &checkpoint.entries {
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
            tensors.push((entry.clone(), parts(entry, layout)));
            if let Some(scales) = scales {
                let bytes = Region::owned(bytemuck::cast_slice(&scales).to_vec());
                let own = Entry::plain(
                    name() + manifest::INPUT_SCALES,
                    &[scales.len()],
                    Dtype::F32,
                    bytes,
                );
                tensors.push((own.clone(), plain_part(&own)?));
            }
        } else {
            let part = plain_part(entry).map_err(|error| error.of_tensor(&entry.name))?;
            tensors.push((entry.clone(), part));
        }
    }

    let mut metadata = text_metadata(checkpoint);
    metadata.remove(manifest::KEY);
    let typed = checkpoint.all_metadata().filter(|(_, value)| value.as_str().is_none());
    let mut bytes = Vec::new();
    typed.for_each(|(key, value)| write_key(key, value, &mut bytes));
    if has_packed && !bytes.is_empty() {
        let entry =
            Entry::plain(manifest::TYPED_METADATA, &[bytes.len()], Dtype::U8, Region::owned(bytes));
        tensors.push((entry.clone(), plain_part(&entry)?));
    } else if !bytes.is_empty() {
        notes.push("metadata that is not text is left out of a safetensors file of floats".into());
    }
    if manifest != Manifest::default() {
        let text = serde_json::to_string(&Manifest { version: manifest::VERSION, ..manifest });
        metadata
            .insert(manifest::KEY.into(), text.map_err(|error| Error::syntax("manifest", error))?);
    }
    safetensors_plan(tensors, metadata, encode, 1)
}

fn parts(entry: &Entry, layout: &Layout) -> Vec<Part> {
    let part =
        |part: &str, shape: &[usize]| Part::new(format!("{}{part}", entry.name), Dtype::U32, shape);
    let params = manifest::PARAMS.into_iter().zip(layout.param_parts()).filter(|own| own.1 > 0);
    let mut parts = vec![part(manifest::CODES, &manifest::code_shape(layout))];
    parts.extend(params.map(|(name, words)| part(name, &[words])));
    parts.extend(entry.is_reordered().then(|| part(manifest::COLUMNS, &layout.shape()[1..])));
    parts
}

fn encode(Weight { packed, columns }: &Weight) -> Result<Vec<Vec<u8>>> {
    let [codes, params @ ..] = word_bytes(packed);
    let params = params.into_iter().filter(|part| !part.is_empty());
    let parts =
        [codes].into_iter().chain(params).chain(columns.as_deref().map(bytemuck::cast_slice));
    Ok(parts.map(<[u8]>::to_vec).collect())
}
