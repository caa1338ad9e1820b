//! From the hub's checkpoints to float models.

use std::path::PathBuf;

use anyhow::Result;
use burn::prelude::*;
use burn_cubequant::{Checkpoint, Error, NameMap};

use crate::port::Port;

pub fn folder<M: Port>() -> Result<PathBuf> {
    cubequant_hub::find(M::NAME.as_ref(), &["tokenizer.json"])
}

pub fn load<M: Port>(device: &Device) -> Result<M> {
    let file = M::arranged(Checkpoint::open(folder::<M>()?)?)?;
    Ok(file.load(M::init(device), &NameMap::new().renames(M::RENAMES)).map_err(Error::from)?)
}
