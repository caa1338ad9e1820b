//! All the metadata of a file, and its encoding in GGUF.

use std::collections::{BTreeMap, HashSet};

use super::{cursor::Cursor, value::Metadata};
use crate::{
    Result,
    files::disk::{MAX_ENTRIES, check_limit},
};

/// Keys and their values, in the order of the file.
#[derive(Clone, Default)]
pub struct Keys(pub Vec<(String, Metadata)>);

impl Keys {
    /// Keeps the last value of each key, because older converters write some keys twice.
    pub fn new(pairs: Vec<(String, Metadata)>) -> Self {
        let mut seen = HashSet::new();
        let mut pairs =
            Vec::from_iter(pairs.into_iter().rev().filter(|(key, _)| seen.insert(key.clone())));
        pairs.reverse();
        Self(pairs)
    }

    pub fn get(&self, key: &str) -> Option<&Metadata> {
        self.0.iter().find_map(|(name, value)| (name == key).then_some(value))
    }

    pub fn integer(&self, key: &str) -> Option<i128> {
        self.get(key)?.as_integer()
    }

    pub fn set(&mut self, key: &str, value: impl Into<Metadata>) {
        match self.0.iter_mut().find(|(name, _)| name == key) {
            Some((_, old)) => *old = value.into(),
            None => self.0.push((key.into(), value.into())),
        }
    }

    pub fn remove(&mut self, key: &str) {
        self.0.retain(|(name, _)| name != key);
    }

    /// The keys whose values are text, which is all that safetensors can hold.
    pub fn texts(&self) -> BTreeMap<String, String> {
        self.0
            .iter()
            .filter_map(|(key, value)| Some((key.clone(), value.as_str()?.into())))
            .collect()
    }
}

pub fn read_key(cursor: &mut Cursor<'_>) -> Result<(String, Metadata)> {
    let (key, kind) = (cursor.name()?, cursor.kind()?);
    Ok((key, Metadata { kind, bytes: cursor.value(kind)? }))
}

/// Reads keys and values until the bytes end.
pub fn read_keys(bytes: &[u8]) -> Result<Vec<(String, Metadata)>> {
    let mut cursor = Cursor::new(bytes);
    let keys = std::iter::from_fn(|| (!cursor.is_at_end()).then(|| read_key(&mut cursor)));
    let keys: Vec<_> = keys.take(MAX_ENTRIES + 1).collect::<Result<_>>()?;
    check_limit("the metadata", "keys", MAX_ENTRIES, keys.len() as u64).map(|_| keys)
}

pub fn write_key(key: &str, value: &Metadata, bytes: &mut Vec<u8>) {
    bytes.extend(Metadata::from(key).bytes);
    bytes.extend((value.kind as u32).to_le_bytes());
    bytes.extend(&value.bytes);
}
