//! Telling transformers which layers each group is for.
//!
//! It matches targets against the model that it builds, whose names are not the file's: the start of
//! a name changes with the model's class, and in some architectures the rest does too. So the
//! commonest group targets the class `Linear`, and only the exceptions are named, by their ends.

use std::collections::{BTreeSet, HashMap};

use super::roles::{ExportedTensor, HEAD, Model, Role, TOWER, block, is_number, layer};
use crate::{Error, Result};

/// The parts of a name before its first number.
const WORDS: &str = r"([A-Za-z_]\w*\.)*";
/// transformers decodes the experts by the first group that has a pattern with this word.
const EXPERTS: &str = r"re:(.*\.)?experts\.\d+\.";

pub struct Targets {
    /// Those of each group.
    pub groups: Vec<BTreeSet<String>>,
    pub ignore: BTreeSet<String>,
}

/// `main` is the commonest of the `count` groups.
pub fn targets(
    model: &Model<'_>,
    tensors: &[ExportedTensor],
    count: usize,
    main: Option<usize>,
) -> Result<Targets> {
    let (mut groups, mut ignore) = (vec![BTreeSet::new(); count], BTreeSet::new());
    let layers = || tensors.iter().filter_map(|tensor| Some((layer(&tensor.entry)?, tensor)));
    for (name, tensor) in layers() {
        let Some(group) = tensor.group else { continue };
        match tensor.role {
            Role::Expert if count > 1 || main.is_none() => groups[group].insert(EXPERTS.into()),
            // A reader that builds no model can tell groups apart only by the file's names.
            _ if count > 1 || !model.is_built => groups[group].insert(name.into()),
            _ => false,
        };
    }
    let Some(main) = main.filter(|_| model.is_built) else { return Ok(Targets { groups, ignore }) };
    groups[main].insert("Linear".into());
    // This also reaches the layers that the file lacks, such as a tied head or a new classifier.
    let has_head = tensors.iter().any(|tensor| tensor.role == Role::Head && tensor.group.is_some());
    let head = if has_head { format!("|{HEAD}$") } else { String::new() };
    ignore.insert(format!(r"re:(?!(.*\.)?(\d+\.{head}))"));
    ignore.extend(model.spares_tower.then(|| format!(r"re:{WORDS}{TOWER}\w*\.")));

    let inner =
        || layers().filter(|(_, tensor)| matches!(tensor.role, Role::Linear | Role::Doubtful(_)));
    let mut reached = HashMap::<String, BTreeSet<Option<usize>>>::new();
    for (name, tensor) in inner() {
        patterns(name)
            .for_each(|pattern| _ = reached.entry(pattern).or_default().insert(tensor.group));
    }
    for (name, tensor) in inner().filter(|(_, tensor)| tensor.group != Some(main)) {
        let refused = |reason: String| {
            let expected = format!("the scheme of the other linear layers, since {reason}");
            let actual = format!("`{}`", tensor.entry.encoding());
            Error::malformed("its scheme", expected, actual).of_tensor(&tensor.entry.name)
        };
        if let Some(kind) = model.renames.filter(|_| tensor.role == Role::Linear) {
            return Err(refused(format!("transformers renames those of `{kind}`")));
        }
        let pattern = patterns(name).find(|pattern| reached[pattern].len() == 1);
        let pattern = pattern
            .ok_or_else(|| refused("transformers could not tell it apart by name".into()))?;
        tensor.group.map_or(&mut ignore, |group| &mut groups[group]).insert(pattern);
    }
    Ok(Targets { groups, ignore })
}

/// Regular expressions that match a layer whatever its name starts with, the most general first.
/// They vary in two ways: any block or this block, and any stack of blocks or only the stack under
/// one word, such as `encoder`.
fn patterns(name: &str) -> impl Iterator<Item = String> {
    let (start, end) = block(name).unwrap_or(("", name));
    let any_block = end.split('.').map(|part| if is_number(part) { r"\d+" } else { part });
    let ends = [Vec::from_iter(any_block).join(r"\."), end.replace('.', r"\.")];
    // transformers moves whole stacks under `model` and out of it.
    let words = start.rsplit('.').filter(|word| !["", "model"].contains(word));
    let starts = words.map(|word| format!(r"{WORDS}{word}\.{WORDS}"));
    let starts = Vec::from_iter([WORDS.to_owned()].into_iter().chain(starts));
    ends.into_iter().flat_map(move |end| {
        starts.clone().into_iter().map(move |start| format!("re:{start}{end}$"))
    })
}
