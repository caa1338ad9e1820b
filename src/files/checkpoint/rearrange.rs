//! Fitting a checkpoint's tensors to the layers that a model has.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::{
    Error, Layers, Result,
    error::nearest,
    files::tensors::{Contents, Entry, some_rows, stacked, swapped_axes},
};

pub fn without(contents: &mut Contents, pattern: &str) -> Result<()> {
    replace_matching(contents, pattern, |_| Ok(Vec::new()))
}

pub fn transposed(contents: &mut Contents, pattern: &str) -> Result<()> {
    replace_matching(contents, pattern, |entry| {
        if entry.shape.len() != 2 {
            return Ok(vec![entry.clone()]);
        }
        let mut swapped = swapped_axes(entry)?;
        swapped.extras.transposed_in_burn =
            entry.extras.from_burn && !entry.extras.transposed_in_burn;
        Ok(vec![swapped])
    })
}

pub fn update(contents: &mut Contents, other: &Contents) -> Result<()> {
    let place = |new: &Entry| {
        let index = contents.index_of(&new.name)?;
        new.check_shape(&contents.entries[index].shape).map(|()| index)
    };
    let places = other.entries.iter().map(place).collect::<Result<Vec<_>>>()?;
    // A tensor that was tied to a replaced one keeps the old data.
    for entry in &mut contents.entries {
        entry.tied_to.take_if(|owner| other.find(owner).is_some());
    }
    for (index, new) in places.into_iter().zip(&other.entries) {
        contents.entries[index] = new.clone();
    }
    contents.files.extend(other.files.iter().cloned());
    Ok(())
}

pub fn split(contents: &mut Contents, layer: &str, parts: &[&str]) -> Result<()> {
    replace_matching(contents, layer, |entry| {
        let rows = entry.shape.first().copied().unwrap_or(1);
        if rows == 0 || entry.shape.is_empty() || !rows.is_multiple_of(parts.len()) {
            let expected = format!("outputs that divide into {} parts", parts.len());
            return Err(Error::malformed("its shape", expected, format!("{:?}", entry.shape)));
        }
        let each = rows / parts.len();
        let part = |(at, &part): (usize, &&str)| {
            let is_layer = |word: &str| word.eq_ignore_ascii_case(layer);
            let name = entry.name.split('.').map(|word| if is_layer(word) { part } else { word });
            let name = Vec::from_iter(name).join(".");
            Ok(Entry { name, ..some_rows(entry, at * each..(at + 1) * each)? })
        };
        parts.iter().enumerate().map(part).collect()
    })
}

pub fn stack(contents: &mut Contents, list: &str) -> Result<()> {
    let mut lists = HashMap::<_, BTreeMap<_, _>>::new();
    for entry in &contents.entries {
        if let Some((place, number)) = numbered(&entry.name, list) {
            lists.entry(place).or_default().insert(number, entry.clone());
        }
    }
    if lists.is_empty() {
        let nearest = nearest(list, contents.entries.iter().map(|entry| &entry.name[..]));
        return Err(Error::UnmatchedRule { rule: format!("`{list}.NUMBER`"), nearest });
    }
    for mut entry in contents.take_entries() {
        let Some((place, _)) = numbered(&entry.name, list) else {
            entry.tied_to.take_if(|owner| numbered(owner, list).is_some());
            contents.push(entry)?;
            continue;
        };
        // The stack takes the place of its first tensor.
        let Some(parts) = lists.remove(&place) else { continue };
        let (before, after) = place;
        if let Some(gap) = (0..parts.len()).find(|number| !parts.contains_key(number)) {
            let name = format!("{before}.{gap}{after}");
            return Err(Error::MissingTensor { name, nearest: Vec::new() });
        }
        contents.push(stacked(&(before + &after), parts.into_values().collect())?)?;
    }
    contents.recipe = None;
    Ok(())
}

/// The text before and after `.NUMBER` in a name that has `list.NUMBER`, and that number.
fn numbered(name: &str, list: &str) -> Option<((String, String), usize)> {
    let parts = Vec::from_iter(name.split('.'));
    parts.windows(2).zip(1..).find_map(|(pair, at)| {
        let number: usize = pair[1].parse().ok().filter(|_| pair[0].eq_ignore_ascii_case(list))?;
        let after = parts[at + 1..].iter().flat_map(|part| [".", part]).collect();
        (number.to_string() == pair[1]).then(|| ((parts[..at].join("."), after), number))
    })
}

/// Puts what `by` gives in the place of each tensor that matches.
fn replace_matching(
    contents: &mut Contents,
    pattern: &str,
    by: impl Fn(&Entry) -> Result<Vec<Entry>>,
) -> Result<()> {
    let layers = Layers::from(pattern);
    layers.check_matches(
        contents.entries.iter().map(|entry| (&entry.name[..], entry.layer_kind())),
    )?;
    let matches = |entry: &Entry| layers.matches(&entry.name, entry.layer_kind());
    let entries = contents.take_entries();
    let changed = entries.iter().filter(|entry| matches(entry)).map(|entry| entry.name.clone());
    let changed = HashSet::<_>::from_iter(changed);
    for mut entry in entries {
        // Tying ends where either tensor changes, and each keeps its data.
        if changed.contains(&entry.name) || changed.contains(entry.owner()) {
            entry.tied_to = None;
        }
        let name = entry.name.clone();
        let made = if matches(&entry) { by(&entry) } else { Ok(vec![entry]) };
        contents.extend(made.map_err(|error| error.of_tensor(&name))?)?;
    }
    contents.recipe = None;
    Ok(())
}
