//! The types that llama.cpp can run each tensor of a model in.
//!
//! The names are those that `llama-quantize` spares, in `llama-quant.cpp`, and those that its
//! converter always writes as floats.

use safetensors::Dtype;

use crate::{
    Error, Result,
    files::{
        plain,
        tensors::{Data, Entry},
    },
};

/// Tensors that ggml adds, multiplies or convolves by only in `f32`, and the routers of experts.
const IN_F32: &str = "\
    _norm.weight engram_gate.weight ffn_gate_inp.weight shortconv.conv.weight ssm_conv1d \
    time_mix_first.weight time_mix_lerp_fused.weight";
const NAMES_IN_F32: [&str; 2] = ["position_embd.weight", "token_types.weight"];
const ENDS_IN_F32: [&str; 3] = [".bias", ".ssm_a", ".ssm_d"];

/// Parts of names that are never quantized. One that starts with `^` is the start of a name.
const SPARED: &str = "\
    altup attn_rel_b.weight ffn_gate_tid2eid.weight indexer.k_proj.weight indexer.q_proj.weight \
    laurel per_layer_model_proj \
    time_mix_a0.weight time_mix_a1.weight time_mix_a2.weight time_mix_decay_w1.weight \
    time_mix_decay_w2.weight time_mix_g1.weight time_mix_g2.weight time_mix_v0.weight \
    time_mix_v1.weight time_mix_v2.weight time_mix_w0.weight time_mix_w1.weight time_mix_w2.weight \
    .patch_embd .patch_merger .position_embd .rel_pos conv2d_spatial.weight \
    mm.input_projection sam.neck. sam.net_ sam.pos_embd \
    ^a.conv1d. ^a.gen.wav.quant. a.rvq.codebook conv_dw mm.a.code_embd";

const INKLING: &str = ".loop_ _clip.weight _conv.weight _res_query.weight attn_rel_bias.weight";
/// Further names that are never quantized, by architecture.
const SPARED_IN: [(&str, &str); 9] = [
    (
        "glm5-next",
        "attn_k_b.weight attn_kv_a_mqa.weight attn_v_b.weight hc_ indexer.attn_k indexer.attn_q_b \
         indexer.proj indexer_compressor_ape indexer_compressor_gate ssm_beta.weight \
         ssm_f_a.weight ssm_f_b.weight ssm_g_a.weight ssm_g_b.weight",
    ),
    ("inkling2", INKLING),
    ("inkling2_loop", INKLING),
    ("kimi-k31", "indexer.attn_k indexer.attn_q_b indexer.proj"),
    ("limite", "attn_gate.weight attn_ve_gate.weight mudd_"),
    ("metis16", "^cont_ ^depth_mem_ attn_pass_lora ffn_exp_embd hc_ stream_embd"),
    ("vllm-decision2", "^decision."),
    ("xing4_0", "hc_"),
    ("zaya1", "cca_conv_grp ffn_router_"),
];

const IN_8_BITS: [(&str, &str); 2] = [
    ("glm5-next", "attn_q_a attn_q_b nextn.eh_proj"),
    ("muse-spark", "attn_gate.weight ffn_latent"),
];

/// No ggml block is smaller, so a shorter last axis is the width of a convolution's kernel.
const LEAST_BLOCK: usize = 32;

fn is_vector(entry: &Entry) -> bool {
    entry.shape.iter().filter(|&&size| size > 1).count() < 2
}

fn is_table(entry: &Entry) -> bool {
    source(entry).dtype().is_some_and(|dtype| plain::integers(dtype, &[]).is_some())
}

fn needs_f32(name: &str, entry: &Entry) -> bool {
    has_part(name, IN_F32)
        || NAMES_IN_F32.contains(&name)
        || ENDS_IN_F32.iter().any(|end| name.ends_with(end))
        || is_vector(entry) && name.ends_with(".weight")
}

fn is_listed(name: &str, architecture: &str) -> bool {
    has_part(name, SPARED)
        || SPARED_IN.iter().any(|&(owner, parts)| owner == architecture && has_part(name, parts))
}

/// Whether `llama-quantize` would quantize a tensor that has this name in GGUF.
pub fn may_quantize(name: &str, entry: &Entry, architecture: &str) -> bool {
    let is_kernel = matches!(entry.shape[..], [_, _, .., last] if last < LEAST_BLOCK);
    let is_matrix = !(is_vector(entry) || is_kernel || is_table(entry));
    is_matrix
        && name.ends_with("weight")
        && !needs_f32(name, entry)
        && !is_listed(name, architecture)
}

/// Whether a tensor has 8 bits in every mix.
pub fn needs_8_bits(name: &str, architecture: &str) -> bool {
    IN_8_BITS.iter().any(|&(owner, parts)| owner == architecture && has_part(name, parts))
}

/// The tensor in a type that llama.cpp runs, or `None` if it has one already.
pub fn spared(entry: &Entry, architecture: &str) -> Option<Entry> {
    let (name, source) = (&entry.name[..], source(entry));
    let (needs_f32, is_table) = (needs_f32(name, entry), is_table(entry));
    let is_spared = match entry.data {
        Data::Quantized { .. } | Data::Decoded { .. } => !may_quantize(name, entry, architecture),
        Data::Packed { .. } => is_listed(name, architecture),
        // Tensors that are only copied keep the types that llama.cpp's converter chose.
        Data::Plain { .. } | Data::Blocks { .. } => false,
        Data::Unknown { .. } => return None,
    };
    let runnable = match source.dtype() {
        _ if !(needs_f32 || is_spared) => return None,
        Some(dtype) if dtype == Dtype::F32 || is_table || !needs_f32 => source.clone(),
        _ => source.decoded(Dtype::F32),
    };
    (runnable.encoding() != entry.encoding()).then_some(runnable)
}

/// Refuses the types that ggml has and cannot multiply a weight in.
pub fn check_type(entry: &Entry) -> Result<()> {
    let actual = match &entry.encoding()[..] {
        "q8_k" => "`q8_k`, which is for activations; `q8_0` has 8 bits too",
        "f64" => "`f64`",
        _ => return Ok(()),
    };
    Err(Error::malformed("its type", "one that llama.cpp runs a weight in", actual))
}

/// The tensor before it was quantized or decoded.
fn source(entry: &Entry) -> &Entry {
    match &entry.data {
        Data::Quantized { source: from, .. } | Data::Decoded { source: from, .. } => source(from),
        _ => entry,
    }
}

fn has_part(name: &str, parts: &str) -> bool {
    parts.split_whitespace().any(|part| match part.strip_prefix('^') {
        Some(start) => name.starts_with(start),
        None => name.contains(part),
    })
}
