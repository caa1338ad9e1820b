//! Finding tensors that no reader took but that look like part of a quantized layer. Ignoring one
//! would give wrong weights.

use std::collections::HashMap;

use safetensors::Dtype;

use crate::files::{
    formats::safetensors::{RawTensor, TensorSet},
    names::{is_listed, last_part, split_last},
    plain,
};

/// The last parts of names that only a quantized layer has.
const PARTS: &str = "absmax g_idx pre_quant_scale qweight qzeros scale_weight SCB weight_codebook \
    weight_global_scale weight_packed weight_scale weight_scale_2 weight_scale_inv weight_zero_point";
/// The scales of a layer's activations and of the KV cache. They change no weight, so the methods
/// that write them leave them as plain tensors.
pub const ACTIVATION_TENSORS: &str = "activation_scale input_global_scale input_scale \
    input_scale_ub input_zero_point k_bias k_scale kv_scale output_global_scale output_scale \
    output_zero_point q_scale qscale_act v_bias v_scale";
/// Tensors that any layer may have, quantized or not. The second is a router's.
const BIASES: &str = "bias e_score_correction_bias";
/// The last words of the names of codes and of scales, and the words that only qualify those.
const CODES: &str = "blocks codes packed qdata trellis weight";
const SCALES: &str = "amax codebook codebooks scale scales zero zeros";
const QUALIFIERS: &str = "data global inv point q";
/// How far under its layer a tensor may be, as in `weight.quant_state.NAME`.
const DEPTH: usize = 4;

pub struct Leftover<'a> {
    pub name: &'a str,
    /// The tensor that it seems to belong to.
    pub codes: Option<&'a str>,
}

/// `harmless` lists what else a packed layer may have.
pub fn find<'a>(tensor_set: &'a TensorSet, harmless: &str) -> Option<Leftover<'a>> {
    let packed = tensor_set.packed().filter(|name| last_part(name) == "weight");
    let weights =
        packed.chain(tensor_set.raw_tensors().filter(|raw| is_codes(raw)).map(|raw| &raw.name[..]));
    let layers: HashMap<_, _> = weights.map(|name| (split_last(name).0, name)).collect();
    // A tensor of bytes may also be a mask or 8-bit floats, so it counts only beside a scale.
    let bytes =
        tensor_set.raw_tensors().filter(|raw| raw.dtype.bitsize() <= 8 && raw.dtype != Dtype::BOOL);
    let bytes = bytes.map(|raw| (&raw.name[..], stem(&raw.name))).filter(|(_, stem)| !stem.1);
    let stems: HashMap<_, _> =
        bytes.flat_map(|(name, (stem, _))| [(stem, name), (split_last(name).0, name)]).collect();

    tensor_set.raw_tensors().find_map(|raw| {
        let (name, (parent, role)) = (&raw.name[..], split_last(&raw.name));
        let is_harmless = is_listed(BIASES, role) || is_listed(harmless, role);
        let parent = Some(parent).filter(|_| !is_harmless);
        let above = name.rmatch_indices('.').take(DEPTH).skip(1).map(|(dot, _)| &name[..dot]);
        let layer = parent.into_iter().chain(above).find_map(|layer| layers.get(layer));
        let (stem, is_scale) = stem(name);
        let scaled = stems.get(stem).filter(|_| is_scale);
        let codes = layer.filter(|&&codes| codes != name).or(scaled).copied();
        (codes.is_some() || is_listed(PARTS, role)).then_some(Leftover { name, codes })
    })
}

/// Whether it is a matrix that is named like a weight, but is not of a float type.
fn is_codes(raw: &RawTensor) -> bool {
    let role = last_part(&raw.name);
    let is_named = match plain::integers(raw.dtype, &[]) {
        Some(_) => role.rsplit('_').next().is_some_and(|word| is_listed(CODES, word)),
        None => role == "weight",
    };
    is_named && raw.shape.len() > 1 && !plain::is_float(raw.dtype)
}

/// Strips the last words of a name that give its role, and says whether they named a scale.
fn stem(mut name: &str) -> (&str, bool) {
    let mut is_scale = false;
    while !name.is_empty() {
        let (start, word) = name.rsplit_once(['.', '_']).unwrap_or(("", name));
        if !(word.is_empty()
            || [CODES, SCALES, QUALIFIERS].iter().any(|list| is_listed(list, word)))
        {
            break;
        }
        (name, is_scale) = (start, is_scale || is_listed(SCALES, word));
    }
    (name, is_scale)
}
