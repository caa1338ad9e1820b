//! What the hub's cache says of a repository. `huggingface_hub` reads and writes the same files.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value, json};

const LISTING_VERSION: u32 = 1;

pub struct Commit {
    pub hash: String,
    /// The `size` and `blob_id` of each path. Without a listing, the cache gives only its own paths.
    pub files: Map<String, Value>,
}

pub fn is_hash(text: &str) -> bool {
    text.len() == 40 && text.chars().all(|digit| digit.is_ascii_hexdigit())
}

/// A repository's folder.
pub struct Cache(PathBuf);

impl Cache {
    pub fn new(name: &str) -> Self {
        Self(hf_hub::resolve_cache_dir().join(format!("models--{}", name.replace('/', "--"))))
    }

    pub fn snapshot(&self, commit: &Commit) -> PathBuf {
        self.0.join("snapshots").join(&commit.hash)
    }

    /// Where a revision was last seen.
    pub fn commit(&self, revision: &str) -> Option<Commit> {
        let hash = if is_hash(revision) { revision.into() } else { self.hash_of(revision)? };
        let files = self.listing(&hash).or_else(|| {
            let paths = paths_under(&self.0.join("snapshots").join(&hash))?;
            Some(paths.into_iter().map(|path| (path, Value::Null)).collect())
        })?;
        Some(Commit { hash, files })
    }

    /// A cache that is read-only still serves its files, so a failure is no error.
    pub fn remember(&self, revision: &str, Commit { hash, files }: &Commit) {
        let write = |name: &str, text: &str| {
            let path = self.0.join(name);
            _ = path.parent().map(fs::create_dir_all);
            _ = fs::write(path, text);
        };
        if self.listing(hash).is_none() {
            let listing = json!({ "format_version": LISTING_VERSION, "files": files });
            write(&format!("trees/{hash}.json"), &listing.to_string());
        }
        if revision != hash && self.hash_of(revision).is_none_or(|old| old != *hash) {
            write(&format!("refs/{revision}"), hash);
        }
    }

    fn hash_of(&self, revision: &str) -> Option<String> {
        Some(fs::read_to_string(self.0.join("refs").join(revision)).ok()?.trim().into())
    }

    fn listing(&self, hash: &str) -> Option<Map<String, Value>> {
        let bytes = fs::read(self.0.join(format!("trees/{hash}.json"))).ok()?;
        let listing: Value = serde_json::from_slice(&bytes).ok()?;
        let is_known = listing["format_version"] == LISTING_VERSION;
        listing["files"].as_object().filter(|_| is_known).cloned()
    }
}

/// The relative paths of the files under a folder, with `/` between their parts.
fn paths_under(folder: &Path) -> Option<Vec<String>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).ok()?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        match entry.file_type().ok()?.is_dir() {
            true => paths
                .extend(paths_under(&entry.path())?.iter().map(|path| format!("{name}/{path}"))),
            false => paths.push(name),
        }
    }
    Some(paths)
}
