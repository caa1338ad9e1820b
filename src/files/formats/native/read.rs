//! Reading our file.

use cubequant::Layout;
use safetensors::Dtype;

use super::manifest::{
    CODES, COLUMNS, INPUT_SCALES, KEY, Manifest, PARAMS, PackedRecord, TYPED_METADATA, code_shape,
};
use crate::{
    Error, Recipe, Result,
    algorithms::transform::HostTransform,
    files::{
        disk::checked_elements,
        formats::safetensors::{PackedHeader, RawTensor, TensorSet, Words},
        metadata::{Keys, read_keys},
        tensors::Contents,
    },
};

/// Joins the parts of packed tensors, as the manifest in `text` describes them.
pub fn read_native(text: &str, mut tensor_set: TensorSet, contents: &mut Contents) -> Result<()> {
    let Manifest { version, tensors, ties, layers, recipe, keeps_types } = Manifest::parse(text)?;
    let recipe = if version == 1 { recipe.map(Recipe::of_version_1) } else { recipe };
    for (name, record) in tensors {
        join_parts(&name, record, &mut tensor_set).map_err(|error| error.of_tensor(&name))?;
    }
    check_no_parts(&tensor_set)?;
    if let Some(typed) = tensor_set.take_optional(TYPED_METADATA) {
        contents.metadata =
            Keys::new([contents.metadata.0.clone(), read_keys(&typed.bytes.read()?)?].concat());
    }
    (contents.recipe, contents.keeps_types) = (recipe, keeps_types);
    contents.extend(tensor_set.into_entries())?;
    for (name, owner) in ties {
        contents.push(contents.entry(&owner)?.tied(name))?;
    }
    for (name, extras) in layers {
        let index = contents.index_of(&name)?;
        contents.entries[index].extras = extras;
    }
    Ok(())
}

/// Refuses a part of a packed tensor that no manifest accounts for.
pub fn check_no_parts(tensor_set: &TensorSet) -> Result<()> {
    let is_part =
        |name: &str| [CODES, COLUMNS].iter().chain(&PARAMS).any(|suffix| name.ends_with(suffix));
    match tensor_set.raw_tensors().find(|raw| raw.dtype == Dtype::U32 && is_part(&raw.name)) {
        Some(raw) => {
            let expected = format!("one that the metadata key `{KEY}` describes");
            Err(raw.malformed("its role", expected, "a part of another packed tensor"))
        }
        None => Ok(()),
    }
}

fn join_parts(name: &str, record: PackedRecord, tensor_set: &mut TensorSet) -> Result<()> {
    let PackedRecord { scheme, shape, packed_shape, rotation } = record;
    let packed_shape = packed_shape.as_ref().unwrap_or(&shape);
    if checked_elements(packed_shape)? != checked_elements(&shape)? {
        let expected = format!("the size of {shape:?}");
        return Err(Error::malformed("packed_shape", expected, format!("{packed_shape:?}")));
    }
    let layout = Layout::new(&scheme, packed_shape)?;
    let has_columns = tensor_set.get(&format!("{name}{COLUMNS}")).is_some();
    let mut take = |part: &str, shape: &[usize]| {
        let raw = tensor_set.take(&format!("{name}{part}"))?.of_type(&[Dtype::U32])?;
        raw.check_shape(shape).map(|()| raw)
    };
    let codes = take(CODES, &code_shape(&layout))?;
    let mut params = [None, None, None];
    for ((raw, part), words) in params.iter_mut().zip(PARAMS).zip(layout.param_parts()) {
        *raw = (words > 0).then(|| take(part, &[words])).transpose()?;
    }
    let columns = has_columns
        .then(|| take(COLUMNS, packed_shape.get(1..).unwrap_or_default()))
        .transpose()?;
    let scales = tensor_set.take_optional(&format!("{name}{INPUT_SCALES}")).map(|raw| raw.floats());
    let transform =
        HostTransform { scales: scales.transpose()?, rotation }.checked(packed_shape)?;
    if has_columns && transform != HostTransform::default() {
        return Err(Error::malformed("its inputs", "reordered or transformed ones", "both"));
    }
    let columns = columns.map(|raw| raw.words()).transpose()?;
    let header = PackedHeader { name: name.into(), shape, layout, columns, transform };
    tensor_set.insert_packed(header, move |_, _| {
        let [scales, zero_points, outer_scales] =
            params.each_ref().map(|raw| raw.as_ref().map_or(Ok(Vec::new()), RawTensor::words));
        Ok(Words {
            codes: codes.words()?,
            scales: scales?,
            zero_points: zero_points?,
            outer_scales: outer_scales?,
        })
    });
    Ok(())
}
