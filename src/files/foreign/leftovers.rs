//! Tensors that no reader took, and without which a weight would have other values.

use std::collections::HashMap;

use ::safetensors::Dtype;

use crate::files::{
    plain,
    pool::{Pool, Raw},
};

/// The last parts of names that only a quantized layer has.
const PARTS: &str = "absmax g_idx pre_quant_scale qweight qzeros scale_weight SCB weight_codebook \
    weight_global_scale weight_packed weight_scale weight_scale_inv weight_zero_point";
/// What a layer has of its own, quantized or not. The second is a router's.
const BIASES: &str = "bias e_score_correction_bias";
/// The words that end the names of codes, of their scales, and of neither alone.
const CODES: &str = "blocks codes packed qdata trellis weight";
const SCALES: &str = "amax codebook codebooks scale scales zero zeros";
const QUALIFIERS: &str = "data global inv point q";
/// How far under its layer a tensor may be, as in `weight.quant_state.NAME`.
const DEPTH: usize = 4;

pub(super) struct Leftover<'a> {
    pub name: &'a str,
    /// The tensor that it seems to belong to.
    pub codes: Option<&'a str>,
}

/// `harmless` lists what else a packed layer may have.
pub(super) fn find<'a>(pool: &'a Pool, harmless: &str) -> Option<Leftover<'a>> {
    let packed = pool.packed().filter(|name| split(name).1 == "weight");
    let weights = packed.chain(pool.raws().filter(|raw| is_codes(raw)).map(|raw| &raw.name[..]));
    let layers: HashMap<_, _> = weights.map(|name| (split(name).0, name)).collect();
    // Other bytes may be a mask or plain floats, so only a scale gives them away.
    let bytes = pool.raws().filter(|raw| raw.dtype.bitsize() <= 8 && raw.dtype != Dtype::BOOL);
    let bytes = bytes.map(|raw| (&raw.name[..], stem(&raw.name))).filter(|(_, stem)| !stem.1);
    let stems: HashMap<_, _> =
        bytes.flat_map(|(name, (stem, _))| [(stem, name), (split(name).0, name)]).collect();

    pool.raws().find_map(|raw| {
        let (name, (parent, field)) = (&raw.name[..], split(&raw.name));
        let is_harmless = has(BIASES, field) || has(harmless, field);
        let parent = Some(parent).filter(|_| !is_harmless);
        let above = name.rmatch_indices('.').take(DEPTH).skip(1).map(|(dot, _)| &name[..dot]);
        let layer = parent.into_iter().chain(above).find_map(|layer| layers.get(layer));
        let (stem, is_scale) = stem(name);
        let scaled = stems.get(stem).filter(|_| is_scale);
        let codes = layer.filter(|&&codes| codes != name).or(scaled).copied();
        (codes.is_some() || has(PARTS, field)).then_some(Leftover { name, codes })
    })
}

/// A matrix that is named as a weight, in a type that no layer multiplies by.
fn is_codes(raw: &Raw) -> bool {
    let field = split(&raw.name).1;
    let is_named = match plain::integers(raw.dtype, &[]) {
        Some(_) => field.rsplit('_').next().is_some_and(|word| has(CODES, word)),
        None => field == "weight",
    };
    is_named && raw.shape.len() > 1 && !plain::is_float(raw.dtype)
}

/// Its layer, and its last part.
fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

/// A name without the words at its end that give its role, and whether that is a scale's.
fn stem(mut name: &str) -> (&str, bool) {
    let mut is_scale = false;
    while !name.is_empty() {
        let (start, word) = name.rsplit_once(['.', '_']).unwrap_or(("", name));
        if !(word.is_empty() || [CODES, SCALES, QUALIFIERS].iter().any(|own| has(own, word))) {
            break;
        }
        (name, is_scale) = (start, is_scale || has(SCALES, word));
    }
    (name, is_scale)
}

fn has(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|own| own == word)
}
