//! Reading GGUF, versions 2 and 3.

pub(super) mod cursor;
mod split;
pub(super) mod types;

use std::collections::HashMap;

use cubequant::Layout;

use self::cursor::Cursor;
pub(super) use self::split::read_parts;
use super::{
    MAX_ENTRIES, MAX_RANK, Metadata, check_limit, checked_elements,
    entry::{Data, Entry},
    plain,
    region::{Region, check_disjoint},
};
use crate::{Error, Result};

pub(super) const MAGIC: &[u8] = b"GGUF";
pub(super) const ALIGNMENT: &str = "general.alignment";
const MAX_ALIGNMENT: i128 = 1 << 24;

pub(super) type Keys = Vec<(String, Metadata)>;

struct Declared {
    name: String,
    shape: Vec<usize>,
    id: u32,
    offset: u64,
}

fn read(file: &Region) -> Result<(Vec<Entry>, Keys)> {
    let mut cursor = Cursor::new(file);
    cursor.take(MAGIC.len() as u64)?;
    check_version(cursor.u32()?)?;
    let tensors = check_limit("the header", "tensors", MAX_ENTRIES, cursor.u64()?)?;
    let keys = check_limit("the header", "keys", MAX_ENTRIES, cursor.u64()?)?;
    let keys = last_of_each((0..keys).map(|_| read_key(&mut cursor)).collect::<Result<_>>()?);
    let declared = (0..tensors).map(|_| Declared::read(&mut cursor)).collect::<Result<Vec<_>>>()?;

    let start = (cursor.at as u64).next_multiple_of(alignment(&keys)?);
    let mut offsets: Vec<_> = declared.iter().map(|declared| declared.offset).collect();
    offsets.sort_unstable();
    let entries = declared.iter().map(|declared| {
        let next = offsets.get(offsets.partition_point(|&offset| offset <= declared.offset));
        let end = next.copied().unwrap_or(u64::MAX).min((file.len() as u64).saturating_sub(start));
        let room = end.saturating_sub(declared.offset);
        declared.entry(file, start, room).map_err(|error| error.of_tensor(&declared.name))
    });
    let entries = entries.collect::<Result<Vec<_>>>()?;
    check_disjoint(entries.iter().map(|entry| (&entry.name[..], &entry.regions[0])))?;
    Ok((entries, keys))
}

fn integer(keys: &Keys, key: &str) -> Option<i128> {
    keys.iter().find(|own| own.0 == key)?.1.as_integer()
}

/// Refuses blocks that do not give a weight by themselves.
fn check_understood(entries: &[Entry], keys: &Keys) -> Result<()> {
    const VERSION: &str = "general.quantization_version";
    let packed = || entries.iter().filter(|entry| entry.layout().is_some());
    if let Some(version @ 3..) = integer(keys, VERSION).filter(|_| packed().next().is_some()) {
        return Err(Error::malformed(VERSION, "2", version.to_string()));
    }
    let layers: HashMap<_, _> =
        packed().filter_map(|own| Some((own.name.strip_suffix(".weight")?, own))).collect();
    for entry in entries {
        let Some((layer, field)) = entry.name.rsplit_once('.') else { continue };
        let Some(weight) = layers.get(layer) else { continue };
        // llama.cpp multiplies a layer's outputs by its `scale`. Experts have theirs in floats too.
        let is_own = field == "input_scale" || field == "scale" && weight.shape.len() > 2;
        if field.contains("scale") && !is_own {
            let actual = format!("a scale for the blocks of `{}`", weight.name);
            let refused = Error::malformed("its role", "one that is implemented", actual);
            return Err(refused.of_tensor(&entry.name));
        }
    }
    Ok(())
}

fn check_version(version: u32) -> Result<()> {
    let actual = match (version, version.swap_bytes()) {
        (2 | 3, _) => return Ok(()),
        (_, 1..=3) => "a big-endian file".into(),
        _ => format!("version {version}"),
    };
    Err(Error::malformed("GGUF", "version 2 or 3, little-endian", actual))
}

fn read_key(cursor: &mut Cursor<'_>) -> Result<(String, Metadata)> {
    let key = cursor.name()?;
    let value = cursor.kind().and_then(|kind| cursor.value(kind));
    Ok((key, value?))
}

/// Reads keys and values until the bytes end.
pub(super) fn read_keys(bytes: &[u8]) -> Result<Keys> {
    let mut cursor = Cursor::new(bytes);
    let keys = std::iter::from_fn(|| (!cursor.is_at_end()).then(|| read_key(&mut cursor)));
    let keys: Keys = keys.take(MAX_ENTRIES + 1).collect::<Result<_>>()?;
    check_limit("the metadata", "keys", MAX_ENTRIES, keys.len() as u64).map(|_| keys)
}

pub(super) fn write_key(key: &str, value: &Metadata, bytes: &mut Vec<u8>) {
    bytes.extend(Metadata::from(key).bytes);
    bytes.extend((value.kind as u32).to_le_bytes());
    bytes.extend(&value.bytes);
}

/// Older converters write some keys twice.
pub(super) fn last_of_each(keys: Keys) -> Keys {
    let last: HashMap<_, _> =
        keys.iter().zip(0..).map(|((key, _), at)| (key.clone(), at)).collect();
    keys.into_iter().zip(0..).filter(|((key, _), at)| last[key] == *at).map(|own| own.0).collect()
}

pub(super) fn alignment(keys: &Keys) -> Result<u64> {
    let Some((_, value)) = keys.iter().find(|(key, _)| key == ALIGNMENT) else { return Ok(32) };
    match value.as_integer() {
        Some(alignment @ 1..=MAX_ALIGNMENT) => Ok(alignment as u64),
        _ => {
            let actual = value.as_integer().map_or(value.type_name().into(), |n| n.to_string());
            Err(Error::malformed(
                ALIGNMENT,
                format!("an integer from 1 to {MAX_ALIGNMENT}"),
                actual,
            ))
        }
    }
}

impl Declared {
    fn read(cursor: &mut Cursor<'_>) -> Result<Self> {
        let name = cursor.name()?;
        let mut rest = || {
            let rank = check_limit("shape", "axes", MAX_RANK, cursor.u32()?.into())?;
            let size = |_| Ok(usize::try_from(cursor.u64()?).unwrap_or(usize::MAX));
            let mut shape = (0..rank).map(size).collect::<Result<Vec<_>>>()?;
            shape.reverse();
            checked_elements(&shape)?;
            Ok((shape, cursor.u32()?, cursor.u64()?))
        };
        let (shape, id, offset) = rest().map_err(|error: Error| error.of_tensor(&name))?;
        Ok(Self { name, shape, id, offset })
    }

    /// `room` is the bytes up to the next tensor, all of which one of an unknown type is given.
    fn entry(&self, file: &Region, start: u64, room: u64) -> Result<Entry> {
        let Self { name, shape, id, offset } = self;
        let elements = shape.iter().product();
        let bytes = |size: u64| match size {
            // A file need not be padded for tensors that have no bytes.
            0 => file.part("its data", 0, 0),
            _ => file.part("its data", start.saturating_add(*offset), size),
        };
        if let Some(dtype) = types::dtype(*id) {
            return Ok(Entry::plain(
                name,
                shape,
                dtype,
                bytes(plain::size(dtype, elements) as u64)?,
            ));
        }
        let (bytes, layout) = match types::scheme(*id) {
            Some(scheme) => {
                let layout = Layout::new(&scheme, shape)?;
                (bytes(layout.ggml_bytes()? as u64)?, Some(layout))
            }
            None => (bytes(if elements == 0 { 0 } else { room.max(1) })?, None),
        };
        let regions = vec![bytes.clone()];
        let data = match layout {
            Some(layout) => Data::Blocks { layout, bytes },
            None => Data::Unknown { id: *id, bytes },
        };
        Ok(Entry { regions, ..Entry::new(name, shape, data) })
    }
}
