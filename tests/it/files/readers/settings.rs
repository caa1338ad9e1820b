//! The settings of quantized checkpoints.

use burn_cubequant::Checkpoint;
use safetensors::Dtype::{F32, I8};
use serde_json::{Value, json};

use crate::files::{Scratch, assert_says, floats, handmade::bytes};

const ROW: [f32; 8] = [2., 2., 2., 2., 1., -1., 1., -1.];

fn compressed(group: Value) -> Value {
    json!({ "quant_method": "compressed-tensors", "config_groups": { "group_0": group } })
}

fn int8() -> Value {
    compressed(
        json!({ "targets": ["Linear"], "weights": { "num_bits": 8, "strategy": "channel" } }),
    )
}

/// One layer whose stored values are `ROW`.
fn folder(config: Value) -> Scratch {
    let (codes, scale) = (ROW.map(|value| (2. * value) as i8 as u8), bytes(&[0.5]));
    Scratch::of_model(
        &config,
        &[("up.weight", I8, &[1, 8], &codes), ("up.weight_scale", F32, &[1, 1], &scale)],
    )
}

/// An owner's checkpoint with one more setting, under the keys of `path`.
fn with_setting(owner: &str, file: &str, path: &str, value: Value) -> Scratch {
    Scratch::of_owner(owner).edited(file, |config| {
        *path.split('/').fold(config, |inner, key| &mut inner[key]) = value;
    })
}

#[test]
fn a_transform_is_refused_unless_it_is_in_the_weights() {
    let open = |location: &str| {
        let apply = json!([{ "targets": ["Linear"], "location": location }]);
        let scheme = json!({ "type": "hadamard", "head_dim": 4, "apply": apply });
        let mut settings = int8();
        settings["transform_config"] = json!({ "config_groups": { "v": scheme } });
        folder(json!({ "quantization_config": settings })).open()
    };
    for location in ["input", "output", "k_cache", "q_attn"] {
        assert_says(open(location).unwrap_err(), &["transform_config", &format!("`{location}`")]);
    }
    for location in ["weight_input", "weight_output"] {
        assert_eq!(floats(&open(location).unwrap(), "up.weight"), ROW);
    }
}

#[test]
fn an_unknown_setting_is_refused_unless_it_is_empty() {
    for (owner, file, path) in [
        ("auto-round-int4", "config.json", "quantization_config/rotation_config"),
        ("auto-round-int4", "config.json", "quantization_config/extra_config/o_proj/super_bits"),
        ("awq-gemm", "config.json", "quantization_config/novel"),
        ("fp8-block", "config.json", "quantization_config/novel"),
        ("modelopt-fp8", "config.json", "quantization_config/lora_rank"),
        ("modelopt-fp8", "config.json", "quantization_config/quantized_layers/o_proj/packing"),
        ("mxfp4-gpt-oss", "config.json", "quantization_config/novel"),
        ("bnb-nf4", "config.json", "quantization_config/novel"),
        ("ct-int4", "config.json", "quantization_config/moe_sparsity_config"),
        ("ct-int4", "config.json", "quantization_config/config_groups/group_0/novel"),
        ("ct-int4", "config.json", "quantization_config/config_groups/group_0/weights/novel"),
        ("gptq-v1-int4", "config.json", "quantization_config/rotation"),
        ("gptq-v1-int4", "quantize_config.json", "rotation"),
        ("gptq-v1-int4", "quantize_config.json", "dynamic/o_proj/rotation"),
        ("mlx-mxfp4", "config.json", "quantization/novel"),
        ("mlx-affine-f16", "config.json", "quantization/model.layers.0.self_attn.o_proj/novel"),
    ] {
        let key = format!("`{}`", path.rsplit('/').next().unwrap());
        for value in [json!("hadamard"), json!(true), json!({ "side": 4 })] {
            assert_says(with_setting(owner, file, path, value).open().unwrap_err(), &[&key]);
        }
        with_setting(owner, file, path, Value::Null).open().unwrap();
    }
}

#[test]
fn a_known_setting_with_another_meaning_is_refused() {
    let weights = "config_groups/group_0/weights";
    for (owner, path, value, expected) in [
        ("ct-int4", format!("{weights}/type"), json!("codebook"), "`codebook`"),
        ("ct-int4", format!("{weights}/type"), json!("float"), "`float`"),
        ("ct-mxfp4", format!("{weights}/type"), json!("int"), "`int`"),
        ("ct-int4", format!("{weights}/dynamic"), json!(true), "dynamic"),
        ("auto-round-int4", "packing_format".into(), json!("auto_round:fake"), "`auto_round:fake`"),
        ("auto-round-int4", "bits".into(), json!("4"), "bits: expected an integer"),
        ("auto-round-mxfp4", "data_type".into(), json!("mx_int"), "`mx_int`"),
        ("fp8-block", "fmt".into(), json!("e4m3fnuz"), "`e4m3fnuz`"),
        ("modelopt-fp8", "quant_algo".into(), json!("NVFP4_SVD"), "`NVFP4_SVD`"),
        ("modelopt-int4-awq", "has_zero_point".into(), json!(true), "has_zero_point"),
        ("awq-gemm", "backend".into(), json!("llm-awq"), "`llm-awq`"),
        ("gptq-v1-int4", "checkpoint_format".into(), json!("gptq_v2"), "`gptq_v2` and `gptq`"),
    ] {
        let folder =
            with_setting(owner, "config.json", &format!("quantization_config/{path}"), value);
        assert_says(folder.open().unwrap_err(), &[expected]);
    }
}

#[test]
fn settings_in_a_file_of_their_own_count() {
    let owner = || Scratch::of_owner("gptq-v2-uint4");
    let expected = Checkpoint::open(owner().path("expected.safetensors")).unwrap();
    let name = expected.tensors().next().unwrap().name;
    let brief = json!({ "quantization_config": { "quant_method": "gptq", "bits": 4 } });
    let file = owner().edited("config.json", |config| *config = brief).open().unwrap();
    let file = file.dequantize(burn::tensor::FloatDType::F16).unwrap();
    assert!(floats(&file, &name) == floats(&expected, &name));

    let other = json!({ "quant_method": "qqq", "bits": 4, "group_size": 32 });
    let other = owner().edited("quantize_config.json", |settings| *settings = other);
    other.write("config.json", "{}");
    assert_says(other.open().unwrap_err(), &["`qqq`"]);

    let nvidias = folder(json!({}));
    nvidias.write("hf_quant_config.json", r#"{ "quantization": { "quant_algo": "W8A16" } }"#);
    assert_eq!(floats(&nvidias.open().unwrap(), "up.weight"), ROW);
}

#[test]
fn floats_that_the_owner_would_still_round_are_refused() {
    let open = |status: &str| {
        let mut settings = int8();
        settings["quantization_status"] = status.into();
        let (row, scale) = (bytes(&ROW), bytes(&[2.]));
        let tensors: [super::Raw<'_>; 2] =
            [("up.weight", F32, &[1, 8], &row), ("up.weight_scale", F32, &[1, 1], &scale)];
        Scratch::of_model(&json!({ "quantization_config": settings }), &tensors).open()
    };
    assert_says(open("frozen").unwrap_err(), &["`up.weight_scale`", "`frozen`"]);
    let file = open("decompressed").unwrap();
    assert_eq!((file.tensors().len(), floats(&file, "up.weight")), (1, ROW.into()));
}

#[test]
fn the_settings_of_a_text_model_inside_another_are_found() {
    let inner = json!({ "quantization_config": int8() });
    let config =
        json!({ "quantization_config": {}, "quantization": { "levels": 8 }, "text_config": inner });
    let file = folder(config).open().unwrap();
    assert!(file.info("up.weight").unwrap().scheme.is_some());
    assert_eq!(floats(&file, "up.weight"), ROW);
}

/// A search of the targets for each layer would make five billion comparisons.
#[test]
fn each_of_a_great_many_layers_finds_its_group() {
    const LAYERS: usize = 100_000;
    let layers = Vec::from_iter((0..LAYERS).map(|at| format!("layers.{at}")));
    let group = |bits: u8, targets: &[String]| json!({ "targets": targets, "weights": { "num_bits": bits } });
    let mut settings = compressed(group(8, &layers[..LAYERS - 1]));
    settings["config_groups"]["group_1"] = group(4, &layers[LAYERS - 1..]);
    let names =
        layers.iter().map(|layer| [format!("{layer}.weight"), format!("{layer}.weight_scale")]);
    let (names, scale) = (Vec::from_iter(names), bytes(&[0.5]));
    let tensors = names.iter().flat_map(|[weight, scales]| -> [super::Raw<'_>; 2] {
        [(weight, I8, &[1, 1], &[6]), (scales, F32, &[1], &scale)]
    });
    let config = json!({ "quantization_config": settings });
    let file = Scratch::of_model(&config, &Vec::from_iter(tensors)).open().unwrap();
    for (at, bits) in [(0, 8), (LAYERS - 2, 8), (LAYERS - 1, 4)] {
        assert_eq!(file.info(&names[at][0]).unwrap().scheme.unwrap().bits(), bits);
        assert_eq!(floats(&file, &names[at][0]), [3.]);
    }
}

#[test]
fn pythons_floats_are_read_and_written_as_transformers_spells_them() {
    let folder = folder(json!({}));
    let rest = r#""limit":[0.0,Infinity,-Infinity,NaN], "note": "to Infinity: NaN""#;
    let text = format!("\u{feff}{{\r\n{rest},\r\n\"quantization_config\": {}\r\n}}", int8());
    folder.write("config.json", text);
    let out = Scratch::new();
    folder.open().unwrap().save(out.path("out")).unwrap();
    let config = std::fs::read(out.path("out/config.json")).unwrap();
    let config: Value = serde_json::from_slice(&config).unwrap();
    let [up, down, nan] = ["Infinity", "-Infinity", "NaN"].map(|name| json!({ "__float__": name }));
    assert_eq!(config["limit"], json!([0.0, up, down, nan]));
    assert_eq!(config["note"], "to Infinity: NaN");

    folder.write("config.json", "[".repeat(1 << 20));
    assert_says(folder.open().unwrap_err(), &["config.json", "128 levels"]);
}
