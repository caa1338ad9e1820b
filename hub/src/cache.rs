//! What the hub's cache says of a repository. `huggingface_hub` reads and writes the same files.

use std::{fs, path::PathBuf};

use serde_json::{Map, Value, json};

const LISTING_VERSION: u32 = 1;

pub struct Commit {
    pub hash: String,
    /// The `size` and `blob_id` of each path. It is empty if the cache has no listing.
    pub files: Map<String, Value>,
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

    /// Where the main branch was last seen.
    pub fn main(&self) -> Option<Commit> {
        let hash = fs::read_to_string(self.0.join("refs/main")).ok()?.trim().to_owned();
        let files = self.listing(&hash).unwrap_or_default();
        Some(Commit { hash, files })
    }

    /// A cache that is read-only still serves its files, so a failure is no error.
    pub fn set_main(&self, Commit { hash, files }: &Commit) {
        let write = |folder: &str, name: &str, text: &str| {
            let folder = self.0.join(folder);
            _ = fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(name), text));
        };
        if self.listing(hash).is_none() {
            let listing = json!({ "format_version": LISTING_VERSION, "files": files });
            write("trees", &format!("{hash}.json"), &listing.to_string());
        }
        if self.main().is_none_or(|old| old.hash != *hash) {
            write("refs", "main", hash);
        }
    }

    fn listing(&self, hash: &str) -> Option<Map<String, Value>> {
        let bytes = fs::read(self.0.join(format!("trees/{hash}.json"))).ok()?;
        let listing: Value = serde_json::from_slice(&bytes).ok()?;
        let is_known = listing["format_version"] == LISTING_VERSION;
        listing["files"].as_object().filter(|_| is_known).cloned()
    }
}
