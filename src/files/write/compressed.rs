//! A model's weights and settings in the compressed-tensors format.

use std::collections::BTreeMap;

use ::safetensors::Dtype;
use cubequant::{FloatType, Granularity, Layout, Mapping};
use serde_json::{Value, json};

use super::{
    cannot_hold, for_others, plain_part, safetensors_plan, stream::Plan, text_metadata,
    unquantized, word_bytes,
};
use crate::{
    Checkpoint, LayerKind, Result,
    files::{
        convert::kind,
        entry::{Data, Entry, Weight},
        foreign::{CONFIG, SETTINGS, field, pack},
        plain,
        pool::SCALE_TYPES,
        region::Region,
        safetensors::Part,
        text::read_json,
    },
};

const FORMAT: &str = "compressed-tensors";
/// Zero points are packed down the rows, and this many fill whole words.
const STRIP_ROWS: usize = 32;

/// The file of weights, and the `config.json` that describes it.
pub(super) fn plan(checkpoint: &Checkpoint, notes: &mut Vec<String>) -> Result<(Plan, Value)> {
    let source = checkpoint.folder.as_ref().map(|own| own.join(CONFIG)).filter(|own| own.exists());
    let mut config =
        source.as_deref().map(read_json).transpose()?.filter(Value::is_object).unwrap_or_else(
            || {
                notes.push(format!(
                    "no model's folder was read, so {CONFIG} has only the quantization"
                ));
                json!({})
            },
        );
    let (mut tensors, mut groups) = (Vec::new(), Vec::<(Value, Vec<String>)>::new());
    let has_tied_head = config["tie_word_embeddings"] == true;
    for entry in &checkpoint.entries {
        let mut add = || -> Result<()> {
            let entry = loadable(for_others(entry, FORMAT)?, has_tied_head, notes);
            let Some(layout) = entry.layout().cloned() else {
                return plain_part(&entry).map(|parts| tensors.push((entry, parts)));
            };
            let (group, layer) =
                (group(&layout)?, entry.name.trim_end_matches(".weight").to_owned());
            match groups.iter_mut().find(|own| own.0 == group) {
                Some(own) => own.1.push(layer),
                None => groups.push((group, vec![layer])),
            }
            if layout.scheme().is_integer() {
                let sizes = layout.shape().iter().flat_map(|&size| (size as i64).to_le_bytes());
                let sizes = Region::owned(Vec::from_iter(sizes));
                let shape = Entry::plain(format!("{}_shape", entry.name), &[2], Dtype::I64, sizes);
                tensors.push((shape.clone(), plain_part(&shape)?));
            }
            let parts = parts(&entry.name, &layout);
            tensors.push((entry, parts));
            Ok(())
        };
        add().map_err(|error| error.of_tensor(&entry.name))?;
    }
    set_groups(&mut config, groups);
    let mut metadata = text_metadata(checkpoint);
    metadata.insert("format".into(), "pt".into());
    let plan = safetensors_plan(tensors, metadata, encode, STRIP_ROWS)?;
    Ok((plan, config))
}

/// transformers takes only `Linear` layers packed, and only in whole groups.
fn loadable(entry: Entry, has_tied_head: bool, notes: &mut Vec<String>) -> Entry {
    let Some(layout) = entry.layout() else { return entry };
    let is_linear = kind(&entry) == LayerKind::Linear && entry.shape.len() == 2;
    let reason = match layout.scheme().granularity() {
        _ if !is_linear || !entry.name.ends_with(".weight") => {
            "it is no linear layer's weight".into()
        }
        _ if has_tied_head && entry.name.ends_with("lm_head.weight") => {
            "it is tied to the embedding".into()
        }
        Granularity::Block(sides)
            if sides.len() == 1 && !entry.shape[1].is_multiple_of(sides[0]) =>
        {
            format!("groups of {} do not divide its {} inputs", sides[0], entry.shape[1])
        }
        _ => return entry,
    };
    notes.push(format!("tensor `{}` is written as floats: {reason}", entry.name));
    let decoded = || entry.derived(|source| Data::Decoded { source, dtype: Dtype::F32 });
    unquantized(&entry).cloned().unwrap_or_else(decoded)
}

fn scale_dtype(layout: &Layout) -> Option<Dtype> {
    SCALE_TYPES.iter().find(|own| Some(own.1) == layout.scheme().scale_type()).map(|own| own.0)
}

/// A group of `config_groups`, without its targets.
fn group(layout: &Layout) -> Result<Value> {
    let scheme = layout.scheme();
    let refused = || {
        let expected =
            "integers of 2 to 8 bits or e4m3, with float scales per tensor, channel or group";
        cannot_hold(FORMAT, expected, format!("`{scheme}`"))
    };
    scale_dtype(layout).ok_or_else(refused)?;
    let (format, kind) = match (scheme.mapping(), scheme.float_type(), scheme.bits()) {
        (Some(mapping), _, 2..=8) if mapping != Mapping::Offset => ("pack-quantized", "int"),
        (_, Some(FloatType::E4M3), _) => ("float-quantized", "float"),
        _ => return Err(refused()),
    };
    let mut weights = match scheme.granularity() {
        Granularity::Tensor => json!({ "strategy": "tensor" }),
        Granularity::Axis(0) => json!({ "strategy": "channel" }),
        Granularity::Block(sides) if sides.len() == 1 => {
            json!({ "strategy": "group", "group_size": sides[0] })
        }
        Granularity::Block(sides) if kind == "float" => {
            json!({ "strategy": "block", "block_structure": sides })
        }
        _ => return Err(refused()),
    };
    weights["num_bits"] = scheme.bits().into();
    weights["type"] = kind.into();
    weights["symmetric"] = (layout.param_parts()[1] == 0).into();
    Ok(json!({ "format": format, "weights": weights }))
}

fn set_groups(config: &mut Value, groups: Vec<(Value, Vec<String>)>) {
    SETTINGS.iter().for_each(|key| _ = config.as_object_mut().map(|own| own.remove(*key)));
    let Some((first, _)) = groups.first() else { return };
    let is_uniform = groups.iter().all(|(group, _)| group["format"] == first["format"]);
    let format = if is_uniform { first["format"].clone() } else { "mixed-precision".into() };
    let groups = groups.into_iter().enumerate().map(|(index, (mut group, targets))| {
        group["targets"] = targets.into();
        (format!("group_{index}"), group)
    });
    config[SETTINGS[0]] = json!({
        "quant_method": FORMAT,
        "format": format,
        "quantization_status": "compressed",
        "config_groups": BTreeMap::from_iter(groups),
    });
}

fn is_per_tensor(layout: &Layout) -> bool {
    *layout.scheme().granularity() == Granularity::Tensor
}

fn parts(name: &str, layout: &Layout) -> Vec<Part> {
    let (rows, bits) = (layout.shape()[0], layout.scheme().bits());
    let grid = if is_per_tensor(layout) { &[1] } else { layout.grid() };
    let codes = match layout.scheme().is_integer() {
        true => Part::new(
            format!("{name}_packed"),
            Dtype::I32,
            [rows, layout.code_words() / rows.max(1)],
        ),
        false => Part::new(name, Dtype::F8_E4M3, layout.shape()),
    };
    let scales = scale_dtype(layout).map(|dtype| Part::new(format!("{name}_scale"), dtype, grid));
    let zeros = (layout.param_parts()[1] > 0).then(|| match grid {
        &[rows, groups] => (Dtype::I32, vec![(rows * bits).div_ceil(32), groups]),
        _ => (Dtype::I8, vec![1]),
    });
    let zeros = zeros.map(|(dtype, shape)| Part::new(format!("{name}_zero_point"), dtype, shape));
    [codes].into_iter().chain(scales).chain(zeros).collect()
}

fn encode(Weight { packed, .. }: &Weight) -> Result<Vec<Vec<u8>>> {
    let (layout, [codes, scales, zeros, _]) = (packed.layout(), word_bytes(packed));
    let (cols, bits) = (layout.shape()[1], layout.scheme().bits());
    let (rows, groups) = (layout.grid()[0], layout.grid()[1]);
    let codes = match layout.scheme().is_integer() {
        true => codes.to_vec(),
        false => {
            Vec::from_iter(codes.chunks(cols.next_multiple_of(4).max(1)).map(|row| &row[..cols]))
                .concat()
        }
    };
    let scale_bytes = scale_dtype(layout).map_or(0, |dtype| plain::size(dtype, rows * groups));
    let mut parts = vec![codes, scales[..scale_bytes].to_vec()];
    if !zeros.is_empty() && is_per_tensor(layout) {
        parts.push(vec![(field(zeros, 0, bits) as u8).wrapping_sub(1 << (bits - 1))]);
    } else if !zeros.is_empty() {
        let run = |group| pack((0..rows).map(|row| field(zeros, row * groups + group, bits)), bits);
        let runs: Vec<_> = (0..groups).map(run).collect();
        let words = (0..runs[0].len()).flat_map(|word| runs.iter().map(move |run| run[word]));
        parts.push(words.flat_map(u32::to_le_bytes).collect());
    }
    Ok(parts)
}
