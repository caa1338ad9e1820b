//! MLX, whose codes, scales and offsets are laid out as ours are.

use std::collections::BTreeSet;

use cubequant::{FloatType, Layout, Mapping, ScaleType, Scheme};
use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;

use super::settings::{check_keys, check_setting, other_keys, parse_settings, unknown};
use crate::{
    Result,
    files::formats::safetensors::{PackedHeader, RawTensor, TensorSet, Words},
};

const KEYS: &str = "bits group_size mode quant_method";
/// The modes, each with the width and the group size that it has by default.
const MODES: [(&str, u8, usize); 4] =
    [("affine", 4, 64), ("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)];

#[derive(Deserialize)]
struct Given {
    bits: Option<u8>,
    group_size: Option<usize>,
    mode: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Settings {
    mode: &'static str,
    bits: u8,
    group_size: usize,
}

impl Settings {
    fn parse(values: &Value) -> Result<Self> {
        let Given { bits, group_size, mode } = parse_settings(values)?;
        check_setting("mode", mode.as_deref(), &MODES.map(|known| known.0))?;
        let is_named = |known: &(&str, _, _)| {
            mode.as_ref().is_some_and(|mode| mode.eq_ignore_ascii_case(known.0))
        };
        let (mode, usual_bits, usual_size) = MODES.into_iter().find(is_named).unwrap_or(MODES[0]);
        Ok(Self {
            mode,
            bits: bits.unwrap_or(usual_bits),
            group_size: group_size.unwrap_or(usual_size),
        })
    }

    /// All that MLX implements.
    fn all() -> impl Iterator<Item = Self> {
        let affine = [2, 3, 4, 5, 6, 8]
            .into_iter()
            .flat_map(|bits| [32, 64, 128].map(|size| ("affine", bits, size)));
        let all = affine.chain(MODES.into_iter().skip(1));
        all.map(|(mode, bits, group_size)| Self { mode, bits, group_size })
    }

    /// Shapes show only the product of the width and the group size.
    fn suits(&self, weight: &RawTensor, scales: &RawTensor) -> bool {
        let [words, groups] =
            [weight, scales].map(|raw| raw.shape.last().map_or(0, |&size| size as u128));
        (self.mode == "affine") != (scales.dtype == Dtype::U8)
            && 32 * words
                == (groups * u128::from(self.bits)).saturating_mul(self.group_size as u128)
    }
}

pub fn read(tensor_set: &mut TensorSet, settings: &Value) -> Result<()> {
    let usual = Settings::parse(settings)?;
    // A layer that the settings do not name has the model's, or is named otherwise there: MLX renames
    // the layers of some models as it loads them.
    let mut unnamed = BTreeSet::from([usual]);
    // Every other key names a layer, and holds its settings or whether it is quantized.
    for (layer, value) in other_keys(settings, &[KEYS])? {
        let is_here = tensor_set.get(&format!("{layer}.weight")).is_some();
        let is_layer = is_here || layer.contains('.') || layer == "lm_head";
        match value {
            Value::Bool(is_quantized) if is_layer || !is_quantized => {}
            Value::Object(_) if is_layer || value.get("bits").is_some() => {
                check_keys(value, &[KEYS])?;
                unnamed.extend(Some(Settings::parse(value)?).filter(|_| !is_here));
            }
            _ => return Err(unknown(layer)),
        }
    }
    tensor_set.for_each_layer(".scales", |tensor_set, layer| {
        let [weight, scales] =
            ["weight", "scales"].map(|part| tensor_set.get(&format!("{layer}.{part}")));
        let Some((weight, scales)) = weight.filter(|raw| raw.dtype == Dtype::U32).zip(scales)
        else {
            return Ok(());
        };
        let chosen = match &settings[layer] {
            named @ Value::Object(_) => Settings::parse(named)?,
            Value::Bool(true) => usual,
            _ => inferred(&unnamed, weight, scales)?.unwrap_or(usual),
        };
        join(tensor_set, layer, chosen)
    })
}

/// The one of `stated` that suits a layer, or else the one of all that MLX has.
fn inferred(
    stated: &BTreeSet<Settings>,
    weight: &RawTensor,
    scales: &RawTensor,
) -> Result<Option<Settings>> {
    let suits = |settings: &Settings| settings.suits(weight, scales);
    let mut fits = Vec::from_iter(stated.iter().copied().filter(suits));
    if fits.is_empty() {
        fits.extend(Settings::all().filter(suits));
    }
    if fits.len() > 1 {
        let describe =
            |fit: &Settings| format!("{} bits in groups of {}", fit.bits, fit.group_size);
        let actual =
            format!("shapes that suit {}", Vec::from_iter(fits.iter().map(describe)).join(" and "));
        return Err(weight.malformed(
            "its width",
            "an entry for the layer in the settings",
            actual,
        ));
    }
    Ok(fits.pop())
}

fn join(tensor_set: &mut TensorSet, layer: &str, settings: Settings) -> Result<()> {
    let mut take = |part: &str| tensor_set.take(&format!("{layer}.{part}"));
    let (weight, scales) = (take("weight")?, take("scales")?);
    let small = match settings.mode {
        "mxfp4" => Some((FloatType::E2M1, ScaleType::E8M0)),
        "mxfp8" => Some((FloatType::E4M3, ScaleType::E8M0)),
        "nvfp4" => Some((FloatType::E2M1, ScaleType::PlainE4M3)),
        _ => None,
    };
    let (scheme, scales, offsets) = match small {
        Some((float, scale_type)) => {
            (Scheme::float(float).scale_type(scale_type), scales.of_type(&[Dtype::U8])?, None)
        }
        None => {
            let scheme = Scheme::unsigned(settings.bits).mapping(Mapping::Offset);
            let offsets = take("biases")?.of_type(&[scales.dtype])?;
            (scheme.scale_type(scales.scale_type()?), scales, Some(offsets))
        }
    };
    let scheme = scheme.group(settings.group_size).build()?;
    let (mut shape, bits) = (weight.shape.clone(), scheme.bits());
    match shape.last_mut().filter(|words| (32 * **words).is_multiple_of(bits)) {
        Some(last) => *last = 32 * *last / bits,
        None => return Err(weight.wrong_shape(format!("rows of whole {bits}-bit codes"))),
    }
    let layout = Layout::new(&scheme, &shape)?;
    [&scales].into_iter().chain(&offsets).try_for_each(|raw| raw.check_shape(layout.grid()))?;
    tensor_set.insert_packed(PackedHeader::new(weight.name.clone(), layout), move |_, _| {
        let offsets =
            offsets.as_ref().map(|offsets| offsets.words()).transpose()?.unwrap_or_default();
        Ok(Words {
            codes: weight.words()?,
            scales: scales.words()?,
            zero_points: offsets,
            ..Words::default()
        })
    });
    Ok(())
}
