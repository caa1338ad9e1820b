//! From the hub's checkpoints to float models.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
};

use anyhow::{Context, Result, bail};
use burn::prelude::*;
use burn_cubequant::{Checkpoint, Error, NameMap, Stored};
use hf_hub::{
    Cache, Repo,
    api::sync::{ApiBuilder, ApiError},
};

use crate::port::Port;

pub fn fetch(model: &str, file: &str) -> Result<PathBuf> {
    let folder =
        Cache::from_env().path().join(Repo::model(model.into()).folder_name()).join("plain");
    let plain = folder.join(file);
    if plain.is_file() {
        return Ok(plain);
    }
    let repo = ApiBuilder::from_env().build()?.model(model.into());
    match repo.get(file) {
        // Some mirrors leave out the headers that hf-hub names its cached files by.
        Err(ApiError::MissingHeader(_)) => {
            let agent = ureq::builder().try_proxy_from_env(true).build();
            let mut body = agent.get(&repo.url(file)).call()?.into_reader();
            let partial = plain.with_extension(format!("{}.part", std::process::id()));
            fs::create_dir_all(folder)?;
            io::copy(&mut body, &mut File::create(&partial)?)?;
            fs::rename(partial, &plain)?;
            Ok(plain)
        }
        found => found.with_context(|| format!("{file} of {model}")),
    }
}

pub fn load<M: Port>(adapt: fn(Checkpoint) -> Result<Checkpoint>, device: &Device) -> Result<M> {
    let file = adapt(Checkpoint::open(fetch(M::NAME, "model.safetensors")?)?)?;
    let names = M::RENAMES.iter().fold(NameMap::new(), |names, own| names.rename(own.0, own.1));
    Ok(file.load(M::init(device), &names.allow_unused()).map_err(Error::from)?)
}

/// GPT-2 stores its linear layers as `[inputs, outputs]`, and has one for query, key and value.
/// A `NameMap` can neither transpose a tensor nor split one.
pub fn conv1d_as_linear(file: Checkpoint) -> Result<Checkpoint> {
    let mut adapted = Checkpoint::new();
    for info in file.tensors() {
        let (name, stored) = (&info.name, file.read(&info.name)?);
        if !name.contains(".c_") {
            adapted.insert(name, stored)?;
            continue;
        }
        let Stored::Plain(data) = stored else { bail!("{name}: expected floats") };
        let parts: &[_] = if name.contains("c_attn") { &["query", "key", "value"] } else { &[""] };
        let pieces: Vec<_> = if name.ends_with("bias") {
            let bias = Tensor::<1>::from_data(data, &Device::flex());
            bias.chunk(parts.len(), 0).into_iter().map(Tensor::into_data).collect()
        } else {
            let weight = Tensor::<2>::from_data(data, &Device::flex()).transpose();
            weight.chunk(parts.len(), 0).into_iter().map(Tensor::into_data).collect()
        };
        for (part, piece) in parts.iter().zip(pieces) {
            adapted.insert(&name.replace("c_attn", part), Stored::Plain(piece))?;
        }
    }
    Ok(adapted)
}
