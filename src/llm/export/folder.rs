//! A model as transformers keeps it in a folder.

use crate::{
    Result,
    files::{Contents, Translated, unstacked},
    llm::{Pretrained, SIDE_FILES},
};

/// Our name for a stack of experts, and MLX's.
const STACKS: [&str; 2] = [".experts.", ".switch_mlp."];

pub(super) fn translate(source: &Pretrained, mut contents: Contents) -> Result<Translated> {
    // Our own file has these in its metadata.
    if contents.folder.is_none() {
        for name in SIDE_FILES {
            contents.side_files.extend(source.side_file(name)?.map(|text| (name, text)));
        }
        contents.metadata.0.clear();
    }
    Translated::new(contents, |entry| {
        match STACKS.iter().find_map(|stack| entry.name.split_once(stack)) {
            Some((mixture, layer)) if entry.shape.len() == 3 => {
                unstacked(&entry, &|expert| format!("{mixture}.experts.{expert}.{layer}"))
            }
            _ => Ok(vec![entry]),
        }
    })
}
