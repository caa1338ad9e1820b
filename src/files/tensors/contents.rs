//! What a checkpoint holds: the readers' output and the writers' input.

use std::{collections::HashMap, path::PathBuf};

use cubequant::Scheme;

use super::entry::Entry;
use crate::{Error, Recipe, Result, error::nearest, files::metadata::Keys};

/// A tensor that the default scheme would have ruined.
#[derive(Clone)]
pub struct Spared {
    pub name: String,
    /// The scheme that it got instead.
    pub scheme: Scheme,
    pub reason: &'static str,
}

#[derive(Clone, Default)]
pub struct Contents {
    pub entries: Vec<Entry>,
    indices: HashMap<String, usize>,
    pub metadata: Keys,
    pub recipe: Option<Recipe>,
    pub spared: Vec<Spared>,
    /// What was changed to suit a format before the save, which reports it.
    pub notes: Vec<String>,
    /// Whether a model that loads it takes its float types.
    pub keeps_types: bool,
    /// The path that was opened.
    pub path: Option<PathBuf>,
    /// The absolute paths of the files that its tensors are read from.
    pub files: Vec<PathBuf>,
    /// The folder of its `config.json` and its tokenizer, if a whole model was opened.
    pub folder: Option<PathBuf>,
    /// The names and the texts of those files, if they came from somewhere else.
    pub side_files: Vec<(&'static str, String)>,
}

impl Contents {
    pub fn extend(&mut self, entries: impl IntoIterator<Item = Entry>) -> Result<()> {
        entries.into_iter().try_for_each(|entry| self.push(entry))
    }

    pub fn push(&mut self, entry: Entry) -> Result<()> {
        if self.indices.contains_key(&entry.name) {
            return Err(Error::duplicate(&entry.name));
        }
        self.indices.insert(entry.name.clone(), self.entries.len());
        self.entries.push(entry);
        Ok(())
    }

    pub fn take_entries(&mut self) -> Vec<Entry> {
        self.indices.clear();
        std::mem::take(&mut self.entries)
    }

    pub fn find(&self, name: &str) -> Option<&Entry> {
        self.indices.get(name).map(|&index| &self.entries[index])
    }

    pub fn index_of(&self, name: &str) -> Result<usize> {
        self.indices.get(name).copied().ok_or_else(|| {
            let nearest = nearest(name, self.entries.iter().map(|entry| &entry.name[..]));
            Error::MissingTensor { name: name.into(), nearest }
        })
    }

    pub fn entry(&self, name: &str) -> Result<&Entry> {
        self.index_of(name).map(|index| &self.entries[index])
    }

    pub fn has_packed(&self) -> bool {
        self.entries.iter().any(|entry| entry.layout().is_some())
    }
}
