//! From a path to a checkpoint: which files it has, and which reader they need.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Component, Path, PathBuf},
};

use super::{
    Checkpoint, foreign, gguf, manifest, pool::Pool, region::Region, safetensors,
    shards::check_one_model, text::read_json,
};
use crate::{Error, Result};

pub(super) const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = ".safetensors.index.json";

/// How other files start, and what they are.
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

pub(super) fn open(path: &Path) -> Result<Checkpoint> {
    if !path.metadata()?.is_dir() {
        return open_files(&[path.into()], None);
    }
    let names = list(path)?;
    let with = |end: &str| -> Vec<_> {
        let own = names.iter().filter(|name| name.to_lowercase().ends_with(end));
        own.map(|name| path.join(name)).collect()
    };
    let (indices, ggufs) = (with(INDEX), with(".gguf"));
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

/// The names in a folder, without hidden ones such as macOS's `._model.safetensors`.
pub(super) fn list(folder: &Path) -> Result<BTreeSet<String>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().into_string().ok()));
    let names: Vec<_> = names.collect::<Result<_>>()?;
    Ok(names.into_iter().flatten().filter(|name| !name.starts_with('.')).collect())
}

fn open_files(files: &[PathBuf], folder: Option<&Path>) -> Result<Checkpoint> {
    let first = &files[0];
    let beside = first.parent().unwrap_or(Path::new(""));
    if first.to_string_lossy().ends_with(INDEX) {
        return open_index(first, beside);
    }
    let file = Region::map(first).map_err(|error| error.of_file(first))?;
    if file.starts_with(gguf::MAGIC) {
        return open_gguf(first, &file).map_err(|error| error.of_file(first));
    }
    open_safetensors(files, beside, folder.is_some(), &BTreeMap::new())
}

fn open_index(index: &Path, folder: &Path) -> Result<Checkpoint> {
    let listed = serde_json::from_value(read_json(index)?.get("weight_map").cloned().into());
    let listed: BTreeMap<String, PathBuf> =
        listed.map_err(|error| Error::syntax("weight_map", error).of_file(index))?;
    let shards: BTreeSet<_> = listed.values().collect();
    let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if let Some(shard) = shards.iter().find(|shard| !shard.components().all(is_inside)) {
        let actual = format!("`{}`", shard.display());
        return Err(Error::malformed("weight_map", "files in its folder", actual).of_file(index));
    }
    let files: Vec<_> = shards.into_iter().map(|shard| folder.join(shard)).collect();
    open_safetensors(&files, folder, true, &listed)
}

/// `listed` has tensors that the files must hold.
fn open_safetensors(
    files: &[PathBuf],
    folder: &Path,
    is_model_folder: bool,
    listed: &BTreeMap<String, PathBuf>,
) -> Result<Checkpoint> {
    let (mut raws, mut metadata) = (Vec::new(), BTreeMap::new());
    for path in files {
        let read = |file: Region| check_start(&file).and_then(|()| safetensors::read(&file));
        let (own, keys) = Region::map(path).and_then(read).map_err(|error| error.of_file(path))?;
        raws.extend(own);
        metadata.extend(keys);
    }
    let pool = Pool::new(raws)?;
    if let Some((name, shard)) = listed.iter().find(|(name, _)| pool.get(name).is_none()) {
        let missing = Error::MissingTensor { name: name.clone(), nearest: Vec::new() };
        return Err(missing.of_file(&folder.join(shard)));
    }
    let own = metadata.remove(manifest::KEY);
    let mut checkpoint = Checkpoint::new();
    checkpoint.metadata = metadata.into_iter().map(|(key, text)| (key, text.into())).collect();
    checkpoint.folder = is_model_folder.then(|| Path::new(".").join(folder));
    match &own {
        Some(text) => manifest::read(text, pool, &mut checkpoint)?,
        None => {
            manifest::check_no_parts(&pool)?;
            let entries = foreign::read(pool, folder, is_model_folder)?;
            entries.into_iter().try_for_each(|entry| checkpoint.push(entry))?;
        }
    }
    checkpoint.metadata = gguf::last_of_each(checkpoint.metadata);
    if checkpoint.take_burns_mark() && own.is_none() {
        return checkpoint.turn_burns_linears().map(|()| checkpoint);
    }
    checkpoint.with_burns_axes()
}

/// Names what a file is, if it does not start like safetensors.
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

fn open_gguf(path: &Path, file: &Region) -> Result<Checkpoint> {
    let (entries, keys) = gguf::read_parts(path, file)?;
    let mut checkpoint = Checkpoint::new();
    checkpoint.metadata = keys;
    entries.into_iter().try_for_each(|entry| checkpoint.push(entry))?;
    Ok(checkpoint)
}
