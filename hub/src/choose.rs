//! Which of a repository's files a name means.

use anyhow::{Result, bail, ensure};

use super::name::{MODEL_FILES, Name, has_end};

pub const INDEX: &str = ".safetensors.index.json";
const USUAL: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];
/// The GGUF files that llama.cpp takes, in this order, when none is named.
const USUAL_TAGS: [&str; 2] = ["Q4_K_M", "Q8_0"];
/// GGUF files with these in their names only go with a model.
const COMPANIONS: [&str; 6] = ["mmproj", "imatrix", "mtp-", "dflash-", "dspark-", "eagle3-"];
/// An error lists no more files than this.
const MOST_LISTED: usize = 30;

pub struct Choice<'a> {
    /// The file of weights, their index, or the first part of a split GGUF file.
    pub file: &'a str,
    /// Whether its whole folder is the model.
    pub is_folder: bool,
}

/// `files` are the paths of all files in the repository.
pub fn choose<'a>(name: &Name, files: &[&'a str]) -> Result<Choice<'a>> {
    let alone = |file| Ok(Choice { file, is_folder: false });
    let named = files.iter().find(|file| **file == name.path && has_end(file, &MODEL_FILES));
    if let (Some(file), None) = (named, &name.tag) {
        return alone(file);
    }
    let start = if name.path.is_empty() { String::new() } else { format!("{}/", name.path) };
    let below = Vec::from_iter(files.iter().copied().filter(|file| file.starts_with(&start)));
    ensure!(!below.is_empty(), "it has no model at {:?}; {}", name.path, models_in(files));
    let ggufs = Vec::from_iter(below.iter().copied().filter(|file| is_gguf_model(file)));
    if let Some(tag) = &name.tag {
        return match tagged(&ggufs, tag)[..] {
            [file] => alone(file),
            [] => bail!("no GGUF file is named {tag}; {}", models_in(&below)),
            ref several => bail!("several GGUF files are named {tag}; {}", models_in(several)),
        };
    }

    let here = || below.iter().copied().filter(|file| !file[start.len()..].contains('/'));
    let usual = USUAL.iter().find_map(|usual| here().find(|file| file[start.len()..] == **usual));
    let with = |end| Vec::from_iter(here().filter(|file| has_end(file, &[end])));
    match (usual, &with(INDEX)[..], &with(".safetensors")[..], &ggufs[..]) {
        (Some(file), ..) | (_, &[file], ..) => return Ok(Choice { file, is_folder: true }),
        (_, [], &[file], _) if split(file).is_none() => {
            return Ok(Choice { file, is_folder: true });
        }
        (_, [], [], &[file]) => return alone(file),
        (_, [], [], _) => {
            if let Some(&[file]) = USUAL_TAGS
                .iter()
                .map(|tag| tagged(&ggufs, tag))
                .find(|all| !all.is_empty())
                .as_deref()
            {
                eprintln!(
                    "note: using {}; a name that ends in `:TYPE` chooses another",
                    file.escape_debug()
                );
                return alone(file);
            }
        }
        _ => {}
    }
    bail!("expected {} or {}, got neither; {}", USUAL[0], USUAL[1], models_in(&below))
}

/// All parts of a file that may be split, such as `NAME-00001-of-00003.gguf`.
pub fn parts(file: &str) -> Box<dyn Iterator<Item = String> + '_> {
    match split(file) {
        Some(Part { start, count, end, .. }) => Box::new(
            (1..=count).map(move |number| format!("{start}-{number:05}-of-{count:05}.{end}")),
        ),
        None => Box::new([file.into()].into_iter()),
    }
}

struct Part<'a> {
    start: &'a str,
    number: u32,
    count: u32,
    end: &'a str,
}

fn split(file: &str) -> Option<Part<'_>> {
    let (stem, end) = file.rsplit_once('.')?;
    let (numbered, count) = stem.rsplit_once("-of-")?;
    let (start, number) = numbered.rsplit_once('-')?;
    Some(Part { start, number: number.parse().ok()?, count: count.parse().ok()?, end })
}

fn is_gguf_model(file: &str) -> bool {
    let last = file.rsplit('/').next().unwrap_or(file);
    has_end(file, &[".gguf"])
        && split(file).is_none_or(|part| part.number == 1)
        && !COMPANIONS.iter().any(|word| last.contains(word))
}

/// The files that have `tag` as a whole word, so that `F16` does not find `BF16`. If some of them end
/// with it, only those count.
fn tagged<'a>(files: &[&'a str], tag: &str) -> Vec<&'a str> {
    let tag = tag.to_lowercase();
    let has_word = |text: &str, ends: &[&str]| {
        let text = text.to_lowercase();
        text.match_indices(&tag).any(|(at, _)| {
            (at == 0 || text[..at].ends_with(['-', '.', '/']))
                && ends.iter().any(|end| text[at + tag.len()..].starts_with(end))
        })
    };
    let with =
        |ends: &[&str]| Vec::from_iter(files.iter().copied().filter(|file| has_word(file, ends)));
    Some(with(&[".gguf", "-00001-of-"]))
        .filter(|last| !last.is_empty())
        .unwrap_or_else(|| with(&[".", "-"]))
}

fn models_in(files: &[&str]) -> String {
    let is_model = |file: &&&str| {
        is_gguf_model(file) || has_end(file, &[".safetensors", INDEX]) && split(file).is_none()
    };
    let mut names =
        Vec::from_iter(files.iter().filter(is_model).map(|file| file.escape_debug().to_string()));
    if names.len() > MOST_LISTED {
        let more = format!("and {} more", names.split_off(MOST_LISTED).len());
        names.push(more);
    }
    match names.is_empty() {
        true => "it has no safetensors or GGUF file".into(),
        false => format!("name one of {}", names.join(", ")),
    }
}
