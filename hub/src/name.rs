//! The spellings of a model on the hub: those of `huggingface_hub`, of llama.cpp and of the web site.

use std::path::Path;

/// The ends of the names of files that are a model.
pub const MODEL_FILES: [&str; 3] = [".gguf", ".safetensors", ".json"];
/// With one of these, a name is never taken for a local path.
const PREFIXES: [&str; 6] = [
    "hf://models/",
    "hf://",
    "https://huggingface.co/",
    "https://hf.co/",
    "huggingface.co/",
    "hf.co/",
];

/// `owner/model[@revision][/path][:tag]`
pub struct Name {
    pub repository: String,
    /// A branch, a tag or a commit.
    pub revision: String,
    /// A file or a folder in the repository. It is empty for the top.
    pub path: String,
    /// A word in the name of a GGUF file, such as `Q4_K_M`.
    pub tag: Option<String>,
}

impl Name {
    /// `None` for what is, or looks like, a local path.
    pub fn parse(text: &str) -> Option<Self> {
        let prefixed = PREFIXES.iter().find_map(|prefix| text.strip_prefix(prefix));
        let first = text.split('/').next().unwrap_or_default();
        if Path::new(text).exists() || prefixed.is_none() && Path::new(first).exists() {
            return None;
        }
        let is_url = prefixed.is_some() && !text.starts_with("hf://");
        let rest = prefixed.unwrap_or(text);
        let rest = if is_url { rest.split(['?', '#']).next()? } else { rest };
        let (rest, tag) =
            rest.split_once(':').map_or((rest, None), |(rest, tag)| (rest, Some(tag)));
        let rest = if prefixed.is_some() { rest.trim_end_matches('/') } else { rest };

        // Early models have no owner, as in `gpt2@main`.
        let second_slash = rest.match_indices('/').nth(1).map(|(at, _)| at);
        let end = [rest.find('@'), second_slash].into_iter().flatten().min();
        let (repository, rest) = rest.split_at(end.unwrap_or(rest.len()));
        let in_url =
            ["/blob/", "/resolve/", "/tree/"].iter().find_map(|word| rest.strip_prefix(word));
        let (revision, path) = match rest.strip_prefix('@').or(in_url.filter(|_| is_url)) {
            Some(rest) => split_revision(rest),
            None => ("main", rest),
        };
        let (revision, path) = (revision.replace("%2F", "/"), path.trim_matches('/'));

        let is_file = rest.is_empty() && prefixed.is_none() && has_end(repository, &MODEL_FILES);
        let is_valid = repository.split('/').chain(revision.split('/')).chain(tag).all(is_plain);
        (is_valid && !is_file).then(|| Self {
            repository: repository.into(),
            revision,
            path: path.into(),
            tag: tag.map(String::from),
        })
    }
}

/// A revision is one part of the path, except `refs/pr/N` and `refs/convert/NAME`.
fn split_revision(text: &str) -> (&str, &str) {
    let is_long = ["refs/pr/", "refs/convert/"].iter().any(|start| text.starts_with(start));
    let end = text.match_indices('/').nth(if is_long { 2 } else { 0 });
    text.split_at(end.map_or(text.len(), |(at, _)| at))
}

fn is_plain(part: &str) -> bool {
    part.starts_with(|first: char| first.is_ascii_alphanumeric())
        && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
}

pub fn has_end(path: &str, ends: &[&str]) -> bool {
    let path = path.to_lowercase();
    ends.iter().any(|end| path.ends_with(end))
}
