//! Tensors beside quantized ones.

use burn::{nn::LinearConfig, tensor::FloatDType};
use burn_cubequant::{Checkpoint, NameMap, Result, prelude::*};
use safetensors::Dtype::{BOOL, F8_E4M3, F32, I8, I16, I32, I64, U8};
use serde_json::json;

use super::{Raw, file};
use crate::{
    common::{device, tensor, values},
    files::{
        Scratch, assert_says, checkpoint, floats,
        handmade::{self, Gguf, Q8_0, bytes, with_header},
        quantized,
    },
};

/// 1, 2, -4 and 448.
pub const E4M3: [u8; 4] = [0x38, 0x40, 0xc8, 0x7e];
const HALF: &[u8] = &0.5f32.to_le_bytes();

fn bare(tensors: &[Raw<'_>]) -> Result<Checkpoint> {
    Checkpoint::open(Scratch::new().write("bare.safetensors", file(tensors)))
}

#[test]
fn codes_whose_scales_no_settings_explain_are_refused() {
    for (codes, dtype, beside) in [
        ("up.weight", F8_E4M3, "up.scale_weight"),
        ("up.weight", F8_E4M3, "up.weight_scale_inv"),
        ("up.weight", I8, "up.alpha"),
        ("weight", I8, "gain"),
        ("up.weight._data", I8, "up.weight._scale"),
        ("up._weight_qdata", F8_E4M3, "up._weight_scale"),
        ("up.W_q", U8, "up.zero"),
        ("up.trellis", I16, "up.suh"),
        ("w", F8_E4M3, "w_scale"),
        ("w", U8, "w.scale"),
    ] {
        let shape = [1, 32 / dtype.bitsize()];
        let error = bare(&[(codes, dtype, &shape, &E4M3), (beside, F32, &[1], HALF)]).unwrap_err();
        assert_says(error, &[&format!("tensor `{beside}`"), &format!("`{codes}`"), "config.json"]);
    }
    for [blocks, scales] in [["w.blocks", "w.scales"], ["up_blocks", "up_scales"]] {
        let error = bare(&[(blocks, U8, &[1, 1, 16], &[0x77; 16]), (scales, U8, &[1, 1], &[127])]);
        assert_says(error.unwrap_err(), &[blocks, scales]);
    }
    let error = bare(&[("up.qweight", I32, &[1, 1], &E4M3)]).unwrap_err();
    assert_says(error, &["`up.qweight`", "config.json"]);
}

#[test]
fn narrow_floats_masks_and_indices_are_no_codes() {
    let file = bare(&[
        ("up.weight", F8_E4M3, &[1, 4], &E4M3),
        ("up.bias", F32, &[1], HALF),
        ("norm.scale", F8_E4M3, &[4], &E4M3),
        ("text_projection", F8_E4M3, &[2, 2], &E4M3),
        ("logit_scale", F32, &[], HALF),
        ("attn.bias", U8, &[2, 2], &[1, 0, 1, 1]),
        ("attn.masked_bias", F32, &[], HALF),
        ("window.relative_position_index", I64, &[1, 1], &[0; 8]),
        ("window.mask", BOOL, &[1, 1], &[1]),
        ("window.scale", F32, &[], HALF),
    ]);
    assert_eq!(floats(&file.unwrap(), "up.weight"), [1., 2., -4., 448.]);
}

#[test]
fn a_tensor_that_a_reader_leaves_in_a_packed_layer_is_refused() {
    for (owner, name) in [
        ("awq-gemm", "mlp.down_proj.pre_scale"),
        ("awq-gemm", "mlp.other.scales"),
        ("bnb-nf4", "mlp.down_proj.weight.nested_absmax"),
        ("ct-int4", "mlp.down_proj.weight_codebook"),
        ("ct-int4", "mlp.down_proj.rotation_input.weight"),
        ("ct-int4", "mlp.up_proj.weight_packed"),
        ("gptq-v1-int4", "self_attn.o_proj.lora_A.weight"),
        ("gptq-v1-int4", "self_attn.o_proj.input_scale"),
        ("auto-round-int4", "self_attn.o_proj.spinquant_r1_matrix"),
        ("fp8-block", "self_attn.o_proj.weight_scale_2"),
        ("modelopt-nvfp4-mixed", "self_attn.o_proj.svdquant_lora_a"),
        ("mlx-mxfp4", "self_attn.o_proj.global_scale"),
        ("mlx-mxfp4", "self_attn.o_proj.biases"),
    ] {
        let name = &format!("model.layers.0.{name}");
        let folder = Scratch::of_owner(owner).with_tensor((name, F32, &[1], HALF));
        assert_says(folder.open().unwrap_err(), &[&format!("tensor `{name}`")]);
        assert_says(Checkpoint::open(folder.path("model.safetensors")).unwrap_err(), &[name]);
    }
}

#[test]
fn a_symmetric_weight_has_no_zero_point_but_zero() {
    let name = "model.layers.0.self_attn.o_proj.weight_zero_point";
    let open = |zero| Scratch::of_owner("ct-w8a8").with_tensor((name, I8, &[1], &[zero])).open();
    assert!(open(0).unwrap().info(name).is_err());
    assert_says(open(3).unwrap_err(), &[name, "symmetric"]);
}

#[test]
fn the_scales_of_an_awq_activation_divide_the_next_layers_inputs() {
    let config =
        json!({ "quantization_config": { "quant_method": "awq", "bits": 4, "group_size": 8 } });
    let folder = Scratch::of_model(
        &config,
        &[
            ("mlp.c_proj.qweight", I32, &[8, 1], &[0x22; 32]),
            ("mlp.c_proj.qzeros", I32, &[1, 1], &[0; 4]),
            ("mlp.c_proj.scales", F32, &[1, 8], &bytes(&[1.; 8])),
            ("mlp.act.scales", F32, &[8], &bytes(&[1., 2., 4., 8., 0.5, 1., 1., 1.])),
        ],
    );
    let (file, device) = (folder.open().unwrap(), &device("flex"));
    let decoded =
        Scratch::new().reopened(&file.clone().dequantize(FloatDType::F32).unwrap(), "out");
    assert_eq!(decoded.tensors().len(), 1);
    assert_eq!(
        floats(&decoded, "mlp.c_proj.weight"),
        [2., 1., 0.5, 0.25, 4., 2., 2., 2.].repeat(8)
    );

    let layer = LinearConfig::new(8, 8).with_bias(false).init(device);
    let layer = file.load(layer, &NameMap::new().rename("", "mlp.c_proj")).unwrap();
    assert_eq!(values(layer.qforward(tensor(&[1.; 8], [1, 8], device))), [13.75; 8]);
}

#[test]
fn our_own_parts_are_refused_without_their_manifest() {
    let scratch = Scratch::new();
    let path = scratch.path("m.safetensors");
    quantized(checkpoint(&[("w", &[1, 2], &[7., 1.])]), "int4-g2").save(&path).unwrap();
    let saved = std::fs::read(path).unwrap();
    for metadata in [json!({}), json!({ "cubequant": r#"{ "version": 1 }"# })] {
        let file = with_header(&saved, |header| header["__metadata__"] = metadata);
        let error = Checkpoint::open(scratch.write("m.safetensors", file)).unwrap_err();
        assert_says(error, &["tensor `w:", "`cubequant`"]);
    }
}

#[test]
fn gguf_blocks_that_need_more_than_themselves_are_refused() {
    let open = |file: Gguf| Checkpoint::open(Scratch::new().write("m.gguf", file.build()));
    let weight = |dims: &[u64]| Gguf::new().tensor("up.weight", dims, Q8_0, &[0; 34]);
    let scaled = |dims: &[u64]| weight(dims).tensor("up.scale", &[1], handmade::F32, HALF);
    assert_says(open(scaled(&[32, 1])).unwrap_err(), &["tensor `up.scale`", "`up.weight`"]);
    assert_eq!(floats(&open(scaled(&[32, 1, 1])).unwrap(), "up.scale"), [0.5]);

    let later = weight(&[32, 1]).key("general.quantization_version", 4, &3u32.to_le_bytes());
    assert_says(open(later).unwrap_err(), &["quantization_version", "got 3"]);
}
