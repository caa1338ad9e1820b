//! From a path or a reader to a checkpoint: which files it has, and which reader they need.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path, PathBuf},
};

use crate::{
    Error, Result,
    files::{
        disk::{Bytes, Region, check_one_model, file_names, read_index},
        formats::{
            burn_store,
            gguf::{MAGIC, read_gguf},
            huggingface::{WEIGHTS, read_huggingface},
            native::{KEY, check_no_parts, read_native},
            safetensors::{RawTensor, TensorSet, read_safetensors},
        },
        metadata::Keys,
        tensors::Contents,
    },
};

const INDEX_SUFFIX: &str = ".safetensors.index.json";

/// The magic bytes of files that users open by mistake, and what to tell them.
const OTHERS: [(&[u8], &str); 9] = [
    (b"version https://git-lfs", "a Git LFS pointer; run `git lfs pull`"),
    (b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint; save it as safetensors"),
    (b"\x80\x02", "a Python pickle; save it as safetensors"),
    (b"\x1f\x8b", "a gzip archive; unpack it"),
    (b"<", "a web page; download the file itself"),
    (b"{", "JSON; name the model's folder"),
    (b"lmgg", "a GGML file from before GGUF"),
    (b"fmgg", "a GGML file from before GGUF"),
    (b"tjgg", "a GGML file from before GGUF"),
];

pub fn open(path: &Path) -> Result<Contents> {
    let mut contents = open_path(path)?;
    contents.path = Some(path.into());
    // The working directory may change before the checkpoint is saved.
    contents.files = contents.files.iter().map(std::path::absolute).collect::<Result<_, _>>()?;
    Ok(contents)
}

/// One file, with nothing beside it.
pub fn read(file: &Region) -> Result<Contents> {
    if *file.read_start(MAGIC.len())? == *MAGIC {
        return read_gguf(None, file);
    }
    let (raw_tensors, metadata) = read_checked(file)?;
    assemble(TensorSet::new(raw_tensors)?, metadata, None, false)
}

fn open_path(path: &Path) -> Result<Contents> {
    if !path.metadata()?.is_dir() {
        return open_files(&[path.into()], None);
    }
    let names = file_names(path)?;
    let with = |end: &str| -> Vec<_> {
        let matching = names.iter().filter(|name| name.to_lowercase().ends_with(end));
        matching.map(|name| path.join(name)).collect()
    };
    let (indices, ggufs) = (with(INDEX_SUFFIX), with(".gguf"));
    let files = match (with(".safetensors"), &indices[..], &ggufs[..]) {
        _ if names.contains(WEIGHTS) => vec![path.join(WEIGHTS)],
        (_, [_], _) => indices,
        (files, [], _) if !files.is_empty() => check_one_model(&files).map(|()| files)?,
        (_, [], [_, ..]) => check_one_model(&ggufs).map(|()| ggufs)?,
        _ => {
            let actual = match indices.len() {
                0 if !with(".bin").is_empty() => "PyTorch pickles; save them as safetensors",
                0 => "neither",
                _ => "several models; name the file",
            };
            return Err(Error::malformed("the folder", "safetensors files or a GGUF file", actual));
        }
    };
    open_files(&files, Some(path))
}

fn open_files(files: &[PathBuf], folder: Option<&Path>) -> Result<Contents> {
    let first = &files[0];
    let beside = first.parent().unwrap_or(Path::new(""));
    if first.to_string_lossy().to_lowercase().ends_with(INDEX_SUFFIX) {
        return open_index(first, beside);
    }
    let file = Bytes::map(first).map_err(|error| error.of_file(first))?;
    if file.starts_with(MAGIC) {
        return read_gguf(Some(first), &file.into()).map_err(|error| error.of_file(first));
    }
    open_safetensors(files, beside, folder.is_some(), &BTreeMap::new())
}

fn open_index(index: &Path, folder: &Path) -> Result<Contents> {
    let listed = read_index(index)?;
    let shards: BTreeSet<_> = listed.values().collect();
    let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if let Some(shard) = shards.iter().find(|shard| !shard.components().all(is_inside)) {
        let actual = format!("`{}`", shard.display());
        return Err(Error::malformed("weight_map", "files in its folder", actual).of_file(index));
    }
    let files: Vec<_> = shards.into_iter().map(|shard| folder.join(shard)).collect();
    open_safetensors(&files, folder, true, &listed)
}

/// `listed` is the index's map from tensors to shards. Each of those tensors must exist.
fn open_safetensors(
    files: &[PathBuf],
    folder: &Path,
    is_model_folder: bool,
    listed: &BTreeMap<String, PathBuf>,
) -> Result<Contents> {
    let (mut raw_tensors, mut metadata) = (Vec::new(), BTreeMap::new());
    for path in files {
        let read = |file: Bytes| read_checked(&file.into());
        let (file_tensors, keys) =
            Bytes::map(path).and_then(read).map_err(|error| error.of_file(path))?;
        raw_tensors.extend(file_tensors);
        metadata.extend(keys);
    }
    let tensor_set = TensorSet::new(raw_tensors)?;
    if let Some((name, shard)) = listed.iter().find(|(name, _)| tensor_set.get(name).is_none()) {
        let missing = Error::MissingTensor { name: name.clone(), nearest: Vec::new() };
        return Err(missing.of_file(&folder.join(shard)));
    }
    let mut contents = assemble(tensor_set, metadata, Some(folder), is_model_folder)?;
    contents.files = files.into();
    contents.folder = is_model_folder.then(|| Path::new(".").join(folder));
    Ok(contents)
}

/// Joins the parts of packed tensors, as our manifest or the settings in `folder` describe them.
fn assemble(
    tensor_set: TensorSet,
    mut metadata: BTreeMap<String, String>,
    folder: Option<&Path>,
    is_model_folder: bool,
) -> Result<Contents> {
    let manifest = metadata.remove(KEY);
    let mut contents = Contents::default();
    contents.metadata = Keys(metadata.into_iter().map(|(key, text)| (key, text.into())).collect());
    match &manifest {
        Some(text) => read_native(text, tensor_set, &mut contents)?,
        None => {
            check_no_parts(&tensor_set)?;
            contents.extend(read_huggingface(tensor_set, folder, is_model_folder)?)?;
        }
    }
    if burn_store::take_mark(&mut contents) && manifest.is_none() {
        burn_store::put_outputs_first(&mut contents)?;
    } else {
        burn_store::swap_axes_if_plain(&mut contents)?;
    }
    Ok(contents)
}

fn read_checked(file: &Region) -> Result<(Vec<RawTensor>, BTreeMap<String, String>)> {
    check_start(&file.read_start(1 << 12)?).and_then(|()| read_safetensors(file))
}

/// Says what a file is, if it does not start like safetensors.
fn check_start(file: &[u8]) -> Result<()> {
    // A header's length has zeros for its high bytes.
    if matches!(file.get(4..9), Some([0, 0, 0, 0, _]) | Some([.., b'{'])) {
        return Ok(());
    }
    let known = OTHERS.iter().find(|other| file.trim_ascii_start().starts_with(other.0));
    let actual = match known {
        _ if file.is_empty() => "an empty file",
        _ if file.len() < 9 => "one that is cut short",
        Some(other) => other.1,
        None => "bytes that start like neither",
    };
    Err(Error::malformed("the file", "safetensors or GGUF", actual))
}
