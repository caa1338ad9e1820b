//! Reading GGUF, versions 2 and 3.

use std::collections::HashMap;

use cubequant::Layout;

use super::{repacked_types::TYPES, types};
use crate::{
    Error, Result,
    files::{
        disk::{MAX_ENTRIES, MAX_RANK, Region, check_disjoint, check_limit, checked_elements},
        metadata::{Cursor, Keys, read_key},
        plain,
        tensors::{Data, Entry},
    },
};

pub const MAGIC: &[u8] = b"GGUF";
pub const ALIGNMENT: &str = "general.alignment";
const MAX_ALIGNMENT: i128 = 1 << 24;

struct Declared {
    name: String,
    shape: Vec<usize>,
    id: u32,
    offset: u64,
}

/// The keys, the tensors, and where the header ends. Only parsing it shows its length.
fn read_header(file: &Region) -> Result<(Keys, Vec<Declared>, u64)> {
    let mut length = 1 << 16;
    loop {
        let start = file.read_start(length)?;
        let mut cursor = Cursor::at_start(&start, file.size());
        match parse_header(&mut cursor) {
            Err(_) if cursor.needs_more => length *= 4,
            parsed => return parsed.map(|(keys, declared)| (keys, declared, cursor.at as u64)),
        }
    }
}

fn parse_header(cursor: &mut Cursor<'_>) -> Result<(Keys, Vec<Declared>)> {
    cursor.take(MAGIC.len() as u64)?;
    check_version(cursor.u32()?)?;
    let tensors = check_limit("the header", "tensors", MAX_ENTRIES, cursor.u64()?)?;
    let keys = check_limit("the header", "keys", MAX_ENTRIES, cursor.u64()?)?;
    let keys = Keys::new((0..keys).map(|_| read_key(cursor)).collect::<Result<_>>()?);
    let declared = (0..tensors).map(|_| Declared::read(cursor)).collect::<Result<_>>()?;
    Ok((keys, declared))
}

pub fn read_one_file(file: &Region) -> Result<(Vec<Entry>, Keys)> {
    let (keys, declared, header_end) = read_header(file)?;
    let start = header_end.next_multiple_of(alignment(&keys)?);
    let mut offsets: Vec<_> = declared.iter().map(|declared| declared.offset).collect();
    offsets.sort_unstable();
    let entries = declared.iter().map(|declared| {
        let next = offsets.get(offsets.partition_point(|&offset| offset <= declared.offset));
        let end = next.copied().unwrap_or(u64::MAX).min(file.size().saturating_sub(start));
        let room = end.saturating_sub(declared.offset);
        declared.entry(file, start, room).map_err(|error| error.of_tensor(&declared.name))
    });
    let entries = entries.collect::<Result<Vec<_>>>()?;
    check_disjoint(entries.iter().map(|entry| (&entry.name[..], &entry.regions[0])))?;
    Ok((entries, keys))
}

/// Refuses quantized tensors that their blocks alone do not decode.
pub fn check_understood(entries: &[Entry], keys: &Keys) -> Result<()> {
    const VERSION: &str = "general.quantization_version";
    let packed = || entries.iter().filter(|entry| entry.layout().is_some());
    if let Some(version @ 3..) = keys.integer(VERSION).filter(|_| packed().next().is_some()) {
        return Err(Error::malformed(VERSION, "2", version.to_string()));
    }
    // llama.cpp rotates the inputs of the weights that these keys name.
    if let Some((key, _)) = keys.0.iter().find(|(key, _)| key.starts_with("prism.hadamard.")) {
        return Err(Error::malformed(
            "its metadata",
            "keys that are implemented",
            format!("`{key}`"),
        ));
    }
    let layers: HashMap<_, _> =
        packed().filter_map(|entry| Some((entry.name.strip_suffix(".weight")?, entry))).collect();
    for entry in entries {
        let Some((layer, role)) = entry.name.rsplit_once('.') else { continue };
        let Some(weight) = layers.get(layer) else { continue };
        // llama.cpp multiplies a layer's outputs by its `scale`, which we do not apply. A stack of
        // experts is the exception: its `scale` is a parameter that the float model has too.
        let is_harmless = matches!(role, "input_scale" | "k_scale" | "v_scale")
            || role == "scale" && weight.shape.len() > 2;
        if role.contains("scale") && !is_harmless {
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

pub fn alignment(keys: &Keys) -> Result<u64> {
    let Some(value) = keys.get(ALIGNMENT) else { return Ok(32) };
    match value.as_integer() {
        Some(alignment @ 1..=MAX_ALIGNMENT) => Ok(alignment as u64),
        _ => {
            let actual = value.as_integer().map_or(value.type_name().into(), |n| n.to_string());
            let expected = format!("an integer from 1 to {MAX_ALIGNMENT}");
            Err(Error::malformed(ALIGNMENT, expected, actual))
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

    /// `room` is the distance to the next tensor. A tensor of an unknown type is given all of it.
    fn entry(&self, file: &Region, start: u64, room: u64) -> Result<Entry> {
        let Self { name, shape, id, offset } = self;
        let elements = shape.iter().product();
        let bytes = |size: u64| match size {
            // A file need not be padded for tensors that have no bytes.
            0 => file.part("its data", 0, 0),
            _ => file.part("its data", start.saturating_add(*offset), size),
        };
        if let Some(dtype) = types::dtype(*id) {
            let bytes = bytes(plain::size(dtype, elements) as u64)?;
            return Ok(Entry::plain(name, shape, dtype, bytes));
        }
        if let Some(kind) = TYPES.iter().find(|kind| kind.id == *id) {
            let bytes = bytes(kind.bytes(shape)? as u64)?;
            let (regions, repacked) = (vec![bytes.clone()], kind.repacked(shape, bytes.clone())?);
            let type_name = kind.name.into();
            let data = Data::Unknown { id: *id, type_name, bytes, repacked: Some(repacked) };
            return Ok(Entry { regions, ..Entry::new(name, shape, data) });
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
            None => Data::Unknown { id: *id, type_name: types::name(*id), bytes, repacked: None },
        };
        Ok(Entry { regions, ..Entry::new(name, shape, data) })
    }
}
