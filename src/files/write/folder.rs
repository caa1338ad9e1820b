//! Writing a model's folder: its weights, its settings and the source's other files.

use std::{fs, path::Path};

use super::{
    compressed,
    output::{Finished, Output, in_folder},
    stream::Observer,
};
use crate::{
    Checkpoint, Error, Result,
    files::{
        foreign::{CONFIG, OWN_FILES},
        open::{WEIGHTS, list},
    },
};

/// Those of a tokenizer's and a processor's files.
const COPIED: [&str; 5] = ["json", "txt", "model", "jinja", "tiktoken"];

pub(super) fn write(
    checkpoint: &Checkpoint,
    folder: &Path,
    notes: &mut Vec<String>,
    observer: Observer<'_>,
) -> Result<u64> {
    let (plan, config) = compressed::plan(checkpoint, notes)?;
    in_folder(folder, || {
        let mut files = vec![plan.write(&folder.join(WEIGHTS), observer)?];
        files.push(Output::whole(&folder.join(CONFIG), format!("{config:#}\n").as_bytes())?);
        if let Some(source) = &checkpoint.folder {
            files.extend(copies(source, folder)?);
        }
        files.into_iter().try_for_each(Finished::commit)
    })?;
    Ok(plan.length)
}

/// The source's other files, without those that describe its old weights.
fn copies(source: &Path, folder: &Path) -> Result<Vec<Finished>> {
    let is_kept = |name: &String| {
        name.rsplit_once('.').is_some_and(|own| COPIED.contains(&own.1))
            && !(name == CONFIG || name.ends_with(".index.json"))
            && OWN_FILES.iter().all(|own| own.0 != name)
            && source.join(name).is_file()
    };
    let copy = |name: String| {
        let path = source.join(&name);
        let bytes = fs::read(&path).map_err(|error| Error::from(error).of_file(&path))?;
        Output::whole(&folder.join(name), &bytes)
    };
    list(source)?.into_iter().filter(is_kept).map(copy).collect()
}
