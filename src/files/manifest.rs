//! Our own file: safetensors, with a manifest that says which tensors make a packed one.

use std::collections::BTreeMap;

use ::safetensors::Dtype;
use cubequant::{Layout, Scheme};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Checkpoint, checked_elements, entry::Data, gguf, pool::Pool};
use crate::{ActivationQuant, Error, Recipe, Result, algorithms::transform::HostTransform};

/// The key of the manifest in the file's metadata.
pub(super) const KEY: &str = "cubequant";
pub(super) const VERSION: u32 = 2;

/// What follows a packed tensor's name in those of its parts. An empty part of the parameters is
/// left out.
pub(super) const CODES: &str = ":codes";
pub(super) const PARAMS: [&str; 3] = [":scales", ":origins", ":outer_scales"];
pub(super) const COLUMNS: &str = ":columns";
pub(super) const INPUT_SCALES: &str = ":input_scales";
/// What follows a weight's name in those of its adapter's and its quantizers' tensors.
pub(super) const STATE: &str = ".quantized.";
/// The tensor with the metadata that is not text, in GGUF's encoding.
pub(super) const TYPED_METADATA: &str = ":metadata";

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Manifest {
    pub version: u32,
    pub tensors: BTreeMap<String, PackedRecord>,
    /// The tensor whose data each of these names shares.
    #[serde(skip_serializing_if = "is_default")]
    pub ties: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub layers: BTreeMap<String, Extras>,
    #[serde(skip_serializing_if = "is_default")]
    pub recipe: Option<Recipe>,
    /// Whether a model that loads the file takes its float types.
    #[serde(skip_serializing_if = "is_default")]
    pub keeps_types: bool,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PackedRecord {
    pub scheme: Scheme,
    pub shape: Vec<usize>,
    /// The shape that the scheme is applied to, if that is another.
    #[serde(default, skip_serializing_if = "is_default")]
    pub packed_shape: Option<Vec<usize>>,
    /// The side of the blocks in which its inputs are rotated.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rotation: Option<usize>,
}

/// What a model's parameter has beside its values.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Extras {
    /// The type that a packed weight decodes to.
    #[serde(skip_serializing_if = "is_default")]
    pub dtype: Option<Dtype>,
    /// Whether the file has its first two axes swapped. Unless this says otherwise, it has those
    /// of a `Linear` and of no other.
    #[serde(skip_serializing_if = "is_default")]
    pub swapped: Option<bool>,
    /// Whether it came from Burn's store, so that only the model can tell which way round it is.
    #[serde(skip_serializing_if = "is_default")]
    pub from_burn: bool,
    /// Whether Burn's store has its first two axes the other way round.
    #[serde(skip_serializing_if = "is_default")]
    pub turned: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub input: Option<ActivationQuant>,
    #[serde(skip_serializing_if = "is_default")]
    pub output: Option<ActivationQuant>,
    #[serde(skip_serializing_if = "is_default")]
    pub adapter: Option<Adapter>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Adapter {
    pub rank: usize,
    /// As text, because JSON readers may be a unit off in a float's last place.
    #[serde(with = "exactly")]
    pub scale: f64,
}

mod exactly {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(value: &f64, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(value)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
        String::deserialize(input)?.parse().map_err(D::Error::custom)
    }
}

impl Manifest {
    fn parse(text: &str) -> Result<Self> {
        let syntax = |error| Error::syntax("manifest", error);
        let value: Value = serde_json::from_str(text).map_err(syntax)?;
        // A later version may have any fields.
        match value["version"].as_u64().filter(|&version| version > 0) {
            None => {
                Err(Error::malformed("the manifest", "a version", value["version"].to_string()))
            }
            Some(found) if found > u64::from(VERSION) => {
                Err(Error::NewerVersion { found, newest: VERSION })
            }
            Some(_) => serde_json::from_value(value).map_err(syntax),
        }
    }
}

/// Adds the pool's tensors to `checkpoint`.
pub(super) fn read(text: &str, mut pool: Pool, checkpoint: &mut Checkpoint) -> Result<()> {
    let Manifest { version, tensors, ties, layers, recipe, keeps_types } = Manifest::parse(text)?;
    let recipe = if version == 1 { recipe.map(Recipe::of_version_1) } else { recipe };
    for (name, record) in tensors {
        join_parts(&name, record, &mut pool).map_err(|error| error.of_tensor(&name))?;
    }
    check_no_parts(&pool)?;
    if let Some(typed) = pool.take_optional(TYPED_METADATA) {
        checkpoint.metadata.extend(gguf::read_keys(&typed.bytes)?);
    }
    (checkpoint.recipe, checkpoint.keeps_types) = (recipe, keeps_types);
    pool.into_entries().into_iter().try_for_each(|entry| checkpoint.push(entry))?;
    for (name, owner) in ties {
        checkpoint.push(checkpoint.entry(&owner)?.tied(name))?;
    }
    for (name, extras) in layers {
        let place = checkpoint.place(&name)?;
        checkpoint.entries[place].extras = extras;
    }
    Ok(())
}

/// Refuses a part of a packed tensor that no manifest accounts for.
pub(super) fn check_no_parts(pool: &Pool) -> Result<()> {
    let is_part =
        |name: &str| [CODES, COLUMNS].iter().chain(&PARAMS).any(|own| name.ends_with(own));
    match pool.raws().find(|raw| raw.dtype == Dtype::U32 && is_part(&raw.name)) {
        Some(raw) => {
            let expected = format!("one that the metadata key `{KEY}` describes");
            Err(raw.fault("its role", expected, "a part of another packed tensor"))
        }
        None => Ok(()),
    }
}

/// The shape of the code words.
pub(super) fn code_shape(layout: &Layout) -> [usize; 2] {
    let rows: usize = layout.shape().iter().rev().skip(1).product();
    [rows, layout.code_words() / rows.max(1)]
}

fn join_parts(name: &str, record: PackedRecord, pool: &mut Pool) -> Result<()> {
    let PackedRecord { scheme, shape, packed_shape, rotation } = record;
    let own = packed_shape.as_ref().unwrap_or(&shape);
    if checked_elements(own)? != checked_elements(&shape)? {
        return Err(Error::malformed(
            "packed_shape",
            format!("the size of {shape:?}"),
            format!("{own:?}"),
        ));
    }
    let layout = Layout::new(&scheme, own)?;
    let has_columns = pool.get(&format!("{name}{COLUMNS}")).is_some();
    let mut take = |part: &str, shape: &[usize]| {
        let raw = pool.take(&format!("{name}{part}"))?.of_type(&[Dtype::U32])?;
        raw.check_shape(shape).map(|()| raw)
    };
    let codes = take(CODES, &code_shape(&layout))?;
    let mut params = [None, None, None];
    for ((raw, part), words) in params.iter_mut().zip(PARAMS).zip(layout.param_parts()) {
        *raw = (words > 0).then(|| take(part, &[words])).transpose()?;
    }
    let columns =
        has_columns.then(|| take(COLUMNS, own.get(1..).unwrap_or_default())).transpose()?;
    let scales = pool.take_optional(&format!("{name}{INPUT_SCALES}")).map(|raw| raw.floats());
    let checked = HostTransform { scales: scales.transpose()?, rotation }.checked(own)?;
    if has_columns && checked != HostTransform::default() {
        return Err(Error::malformed("its inputs", "reordered or transformed ones", "both"));
    }
    let entry = pool.put(name.into(), layout, columns.map(|raw| raw.words()), move |_, _| {
        let words = params.each_ref().map(|raw| raw.as_ref().map_or(Vec::new(), |raw| raw.words()));
        Ok((codes.words(), words))
    });
    entry.shape = shape;
    if let Data::Packed { transform, .. } = &mut entry.data {
        *transform = checked;
    }
    Ok(())
}
