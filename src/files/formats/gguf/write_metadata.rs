//! The metadata of a GGUF file that is to be written.

use std::collections::{BTreeMap, BTreeSet};

use cubequant::{Layout, Scheme};

use super::{
    choose_types::GgufTensor,
    mix::MIXES,
    mix_types::MixModel,
    read::{ALIGNMENT, alignment},
    types,
};
use crate::{
    Error, Recipe, Result,
    files::{
        formats::huggingface::CONFIG,
        metadata::Keys,
        tensors::{Contents, Data},
    },
};

pub const FILE_TYPE: &str = "general.file_type";
const ARCHITECTURE: &str = "general.architecture";
/// The architecture of a file that only holds tensors.
const NO_ARCHITECTURE: &str = "unknown";
/// These often have more bits than the rest, so they do not decide a file's type.
const VOCABULARIES: [&str; 3] =
    ["token_embd.weight", "per_layer_token_embd.weight", "output.weight"];

/// The architecture that llama.cpp will run the file as, or `None` for a mere container of tensors.
pub fn architecture(contents: &Contents) -> Result<Option<String>> {
    if let Some(value) = contents.metadata.get(ARCHITECTURE) {
        return Ok(value.as_str().filter(|name| name != NO_ARCHITECTURE).map(String::from));
    }
    // transformers and MLX name their framework in each file that they save.
    let framework = contents.metadata.get("format").and_then(|value| value.as_str());
    let is_hugging_face = framework.is_some_and(|name| matches!(&name[..], "pt" | "mlx"))
        || contents.folder.as_ref().is_some_and(|folder| folder.join(CONFIG).exists());
    if !is_hugging_face {
        return Ok(None);
    }
    let actual = "a Hugging Face model, whose names and tokenizer llama.cpp would not find; \
        give its folder to `cubequant`, to `llm::Export` or to llama.cpp's convert_hf_to_gguf.py";
    Err(Error::malformed(ARCHITECTURE, "a model that was read from GGUF", actual))
}

/// The checkpoint's metadata, with the keys that describe the tensors brought up to date.
pub fn updated_keys(contents: &Contents, tensors: &[GgufTensor]) -> Result<Keys> {
    let mut keys = contents.metadata.clone();
    if keys.get(ARCHITECTURE).is_none() {
        keys.0.insert(0, (ARCHITECTURE.into(), NO_ARCHITECTURE.into()));
    }
    if keys.get(ALIGNMENT).is_some() {
        let alignment = alignment(&keys)?;
        keys.set(ALIGNMENT, alignment as u32);
    }
    if tensors.iter().any(|tensor| tensor.entry.layout().is_some()) {
        keys.set("general.quantization_version", 2u32);
    }
    let old = keys.integer(FILE_TYPE).and_then(|value| u32::try_from(value).ok());
    let default = contents.recipe.as_ref().and_then(Recipe::default_scheme);
    let mix = default.as_ref().zip(architecture(contents)?).and_then(|(base, architecture)| {
        mix_label(base, &MixModel::of_gguf(architecture, &keys), tensors)
    });
    match mix.or_else(|| label(old, default.as_ref(), tensors)) {
        new if new == old => {}
        Some(new) => keys.set(FILE_TYPE, new),
        None => keys.remove(FILE_TYPE),
    }
    Ok(keys)
}

/// The `general.file_type` of a mix of `base` that has exactly these types.
fn mix_label(base: &Scheme, model: &MixModel, tensors: &[GgufTensor]) -> Option<u32> {
    let named =
        Vec::from_iter(tensors.iter().map(|tensor| (&tensor.entry.name[..], &tensor.entry)));
    let mixes = MIXES.into_iter().filter(|mix| mix.base == base.to_string());
    let mix = mixes.flat_map(|mix| [mix, mix.calibrated()]).find(|mix| {
        mix.types(model, &named).is_ok_and(|types| {
            named.iter().all(|(name, entry)| {
                types.get(name).is_none_or(|scheme| scheme.to_string() == entry.encoding())
            }) && !types.is_empty()
        })
    });
    mix.map(|mix| mix.file_type)
}

/// The `general.file_type` of the type that most weights have. `default` is their recipe's.
fn label(old: Option<u32>, default: Option<&Scheme>, tensors: &[GgufTensor]) -> Option<u32> {
    let is_new = |tensor: &GgufTensor| {
        matches!(tensor.entry.data, Data::Quantized { .. } | Data::Decoded { .. })
    };
    if old.is_none() && !tensors.iter().any(is_new) {
        return None;
    }
    let present = BTreeSet::from_iter(tensors.iter().map(|tensor| tensor.id));
    let mut sizes = BTreeMap::<_, [usize; 2]>::new();
    for GgufTensor { entry, id, asked, .. } in tensors.iter().filter(|tensor| !tensor.is_spared) {
        // As in llama.cpp, a fallback type counts as the type that it replaces.
        let replaced = default.filter(|default| {
            let fitted =
                entry.shape.last().and_then(|&cols| types::with_whole_blocks(default, cols));
            fitted.as_ref() == entry.layout().map(Layout::scheme)
        });
        let id = (replaced.and_then(types::block_id).or(*asked))
            .filter(|asked| entry.layout().is_some() && present.contains(asked))
            .unwrap_or(*id);
        let is_copied = matches!(entry.data, Data::Blocks { .. } | Data::Unknown { .. });
        let is_minor = entry.shape.len() < 2 || VOCABULARIES.contains(&&entry.name[..]);
        sizes.entry((id, is_copied)).or_default()[usize::from(is_minor)] += entry.elements();
    }
    let Some(((id, is_copied), _)) = sizes.into_iter().max_by_key(|(_, sizes)| *sizes) else {
        return old;
    };
    // The source's label may say more, as that of a mix such as Q4_K_M does.
    let holds = |&old: &u32| types::main_type(old).is_none_or(|id| present.contains(&id));
    old.filter(|old| is_copied && holds(old)).or(types::file_type(id))
}
