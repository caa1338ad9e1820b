//! What FP8, MXFP4, ModelOpt, auto-round and MLX allow beyond their owners' sample checkpoints.

use std::fs;

use burn::tensor::FloatDType;
use burn_cubequant::Checkpoint;
use safetensors::Dtype::{F8_E4M3, F32, U8, U32};
use serde_json::{Value, json};

use super::{Raw, tensors::E4M3};
use crate::files::{Scratch, assert_says, floats, handmade::bytes};

const OUT: &str = "model.layers.0.self_attn.o_proj";

fn model(settings: Value, tensors: &[Raw<'_>]) -> Scratch {
    Scratch::of_model(&json!({ "quantization_config": settings }), tensors)
}

/// DeepSeek-V3 has a layer of 576 rows in blocks of 128.
#[test]
fn the_last_fp8_block_may_be_short() {
    let (codes, scales) = (E4M3[..3].repeat(3), bytes(&[1., 2., 4., 8.]));
    let tensors: [Raw<'_>; 2] =
        [("up.weight", F8_E4M3, &[3, 3], &codes), ("up.weight_scale_inv", F32, &[2, 2], &scales)];
    let open = |block: Value| {
        model(json!({ "quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block }), &tensors)
            .open()
    };
    let values = floats(&open(json!([2, 2])).unwrap(), "up.weight");
    assert_eq!(values, [1., 2., -8., 1., 2., -8., 4., 8., -32.]);
    for block in [json!([3, 2]), Value::Null] {
        assert_says(open(block).unwrap_err(), &["`up.weight_scale_inv`", "[2, 2]"]);
    }
}

#[test]
fn fp8_scales_are_found_by_each_of_their_names_and_only_beside_codes() {
    let (row_scales, norm) = (bytes(&[2., 0.5]), bytes(&[3.]));
    let open = |codes, scales, shape: &[usize]| {
        let tensors: [Raw<'_>; 4] = [
            (codes, F8_E4M3, &[2, 2], &E4M3),
            (scales, F32, shape, &row_scales),
            ("norm.weight", F32, &[1], &norm),
            ("norm.scale", F32, &[1], &norm),
        ];
        model(json!({ "quant_method": "fp8", "activation_scheme": "dynamic" }), &tensors).open()
    };
    for (codes, scales) in [
        ("up.weight", "up.weight_scale"),
        ("up.weight", "up.scale"),
        ("up.weight", "up.qscale_weight"),
        ("experts.up", "experts.up_scale_inv"),
    ] {
        let file = open(codes, scales, &[2, 1]).unwrap();
        assert_eq!(floats(&file, codes), [2., 4., -2., 224.]);
        assert_eq!(floats(&file, "norm.scale"), [3.]);
        assert_says(open(codes, scales, &[1, 2]).unwrap_err(), &[scales, "[1, 2]"]);
    }
}

#[test]
fn gpt_oss_is_exported_with_the_experts_that_transformers_has() {
    let owner = Scratch::of_owner("mxfp4-gpt-oss");
    let expected = Checkpoint::open(owner.path("expected.safetensors")).unwrap();
    let packed = owner.open().unwrap();
    for source in [packed.clone().dequantize(FloatDType::F32).unwrap(), packed] {
        let scratch = Scratch::new();
        let file = scratch.reopened(&source, "out");
        for stack in expected.tensors() {
            let [experts, rows, cols] = stack.shape[..] else { panic!("{stack:?}") };
            let (name, values) =
                (stack.name.trim_end_matches(".weight"), floats(&expected, &stack.name));
            assert_eq!(file.info(name).unwrap().shape, [experts, cols, rows]);
            let at = |to: usize| to - to % (rows * cols) + to % rows * cols + to / rows % cols;
            assert!(floats(&file, name).into_iter().eq((0..values.len()).map(|to| values[at(to)])));
        }
    }
}

#[test]
fn modelopts_settings_may_be_in_either_file() {
    let owner = || Scratch::of_owner("modelopt-nvfp4-mixed");
    let name = &format!("{OUT}.weight");
    let expected = floats(&owner().open().unwrap(), name);
    let (own_file, config) = (owner(), owner());
    own_file.write("config.json", "{}");
    fs::remove_file(config.path("hf_quant_config.json")).unwrap();
    let unnamed = owner().edited("config.json", |config| {
        config["quantization_config"].as_object_mut().unwrap().remove("quant_method");
    });
    for folder in [own_file, config, unnamed] {
        assert!(floats(&folder.open().unwrap(), name) == expected);
    }
}

#[test]
fn experts_in_nvfp4_are_stacked_with_their_own_outer_scales() {
    let outer = [bytes(&[0.5]), bytes(&[3.])];
    let names = [0, 1]
        .map(|at| ["", "_scale", "_scale_2"].map(|end| format!("experts.{at}.up.weight{end}")));
    // The codes of 1 and 6, and a scale of 2.
    let tensors =
        names.iter().zip(&outer).flat_map(|([codes, scale, scale_2], outer)| -> [Raw<'_>; 3] {
            [
                (codes, U8, &[1, 8], &[0x72; 8]),
                (scale, F8_E4M3, &[1, 1], &[0x40]),
                (scale_2, F32, &[], outer),
            ]
        });
    let settings = json!({ "quant_method": "modelopt", "quant_algo": "NVFP4" });
    let file =
        model(settings, &Vec::from_iter(tensors)).open().unwrap().stacked("experts").unwrap();
    assert_eq!(file.info("experts.up.weight").unwrap().scheme.unwrap().bits(), 4);
    assert_eq!(
        floats(&file, "experts.up.weight"),
        [[1., 6.].repeat(8), [6., 36.].repeat(8)].concat()
    );
}

#[test]
fn an_mlx_layer_has_the_width_that_its_entry_or_its_shapes_give() {
    // 64 codes of 8 bits, or 128 of 4, share one scale.
    let open = |mut settings: Value, words: usize| {
        (settings["bits"], settings["group_size"]) = (4.into(), 64.into());
        let (codes, scale, bias) = (vec![0x21; 4 * words], bytes(&[1.]), bytes(&[0.]));
        let tensors: [Raw<'_>; 3] = [
            ("mlp.gate.weight", U32, &[1, words], &codes),
            ("mlp.gate.scales", F32, &[1, 1], &scale),
            ("mlp.gate.biases", F32, &[1, 1], &bias),
        ];
        model(settings, &tensors).open().map(|file| floats(&file, "mlp.gate.weight"))
    };
    for settings in [
        json!({ "mlp.gate": { "bits": 8 }, "lm_head": true, "tower.0": true }),
        json!({ "mlp.router": { "bits": 8, "group_size": 64 } }),
    ] {
        assert_eq!(open(settings, 16).unwrap(), [33.; 64]);
    }
    assert_says(open(json!({}), 16).unwrap_err(), &["`mlp.gate.weight`", "8 bits in groups of 64"]);
    assert_eq!(open(json!({}), 32).unwrap(), [33.; 128]);
    assert_eq!(open(json!({}), 8).unwrap(), [1., 2.].repeat(32));
}
