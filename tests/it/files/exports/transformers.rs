//! compressed-tensors folders of models, with the names that transformers saves them under.

use std::fs;

use burn::{prelude::*, tensor::FloatDType};
use burn_cubequant::{Checkpoint, Stored, cubequant::testing, prelude::*};
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::{
    common::{device, recipe, scheme},
    files::{Scratch, assert_says, floats, quantized},
};

const SQUARE: &[usize] = &[32, 32];
const QUERY: &str = "model.layers.0.self_attn.q_proj";
const EXPERTS: [&str; 2] = [
    "model.layers.0.block_sparse_moe.experts.0.w1",
    "model.layers.0.block_sparse_moe.experts.1.w1",
];
/// Every module that is in no numbered block.
const OUTSIDE: &str = r"re:(?!(.*\.)?(\d+\.))";

/// A model's folder, and what is exported from it.
struct Folder(Scratch);

impl Folder {
    fn of_shapes(config: Value, layers: &[(&str, &[usize])]) -> Self {
        let (scratch, mut model) = (Scratch::new(), Checkpoint::new());
        for &(layer, shape) in layers {
            let values = TensorData::new(testing::random(0, shape.iter().product()), shape);
            model.insert(&format!("{layer}.weight"), Stored::Plain(values)).unwrap();
        }
        model.save(scratch.path("model.safetensors")).unwrap();
        scratch.write("config.json", config.to_string());
        Self(scratch)
    }

    fn new(config: Value, layers: &[&str]) -> Self {
        Self::of_shapes(config, &Vec::from_iter(layers.iter().map(|&layer| (layer, SQUARE))))
    }

    fn of(checkpoint: &Checkpoint) -> Result<Self, burn_cubequant::Error> {
        let scratch = Scratch::new();
        checkpoint.save(scratch.path("")).map(|_| Self(scratch))
    }

    fn export(&self, recipe: &Recipe) -> Result<Self, burn_cubequant::Error> {
        Self::of(&self.open().quantize(recipe, &device("flex")).unwrap())
    }

    fn open(&self) -> Checkpoint {
        Checkpoint::open(self.0.path("")).unwrap()
    }

    fn encoding(&self, layer: &str) -> String {
        self.open().info(&format!("{layer}.weight")).unwrap().encoding
    }

    fn is_packed(&self, layer: &str) -> bool {
        self.open().info(&format!("{layer}.weight")).unwrap().scheme.is_some()
    }

    fn config(&self) -> Value {
        serde_json::from_slice(&fs::read(self.0.path("config.json")).unwrap()).unwrap()
    }

    fn settings(&self) -> Value {
        self.config()["quantization_config"].take()
    }

    /// Each tensor as it is stored, in the order of their names.
    fn stored(&self) -> Vec<(String, Dtype, Vec<u8>)> {
        let bytes = fs::read(self.0.path("model.safetensors")).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let tensors =
            file.iter().map(|(name, view)| (name.into(), view.dtype(), view.data().into()));
        let mut tensors: Vec<(String, Dtype, Vec<u8>)> = tensors.collect();
        tensors.sort_by(|a, b| a.0.cmp(&b.0));
        tensors
    }
}

fn typed(model_type: &str) -> Value {
    json!({ "model_type": model_type })
}

#[test]
fn a_router_stays_in_floats_and_a_dense_gate_does_not() {
    let router = "model.layers.0.block_sparse_moe.gate";
    let source = Folder::new(typed("mixtral"), &[QUERY, router, EXPERTS[0], EXPERTS[1]]);
    let export = source.export(&recipe("int4-g32")).unwrap();
    assert_eq!(
        [QUERY, router, EXPERTS[1]].map(|layer| export.is_packed(layer)),
        [true, false, true]
    );
    let name = format!("{router}.weight");
    assert_eq!(floats(&export.open(), &name), floats(&source.open(), &name));

    let gate = "layers.0.mlp.gate";
    assert!(
        Folder::new(typed("dense"), &[gate]).export(&recipe("int4-g32")).unwrap().is_packed(gate)
    );
}

#[test]
fn conv1d_stays_in_floats_and_linear_layers_of_the_same_names_do_not() {
    let layers = ["h.0.attn.c_attn", "h.0.attn.c_proj"];
    for (model_type, shape, is_packed) in
        [("gpt2", [32, 96], false), ("starcoder2", [96, 32], true)]
    {
        let source =
            Folder::of_shapes(typed(model_type), &[(layers[0], &shape), (layers[1], SQUARE)]);
        let export = source.export(&recipe("int4-g32")).unwrap();
        assert_eq!(layers.map(|layer| export.is_packed(layer)), [is_packed; 2]);
        assert_eq!(export.settings().is_object(), is_packed);
    }
}

#[test]
fn experts_get_no_zero_points_and_their_group_comes_first() {
    let source = Folder::new(typed("mixtral"), &[QUERY, EXPERTS[0], EXPERTS[1]]);
    let groups = source.export(&recipe("uint4-g32")).unwrap().settings()["config_groups"].take();
    assert_eq!(groups["group_0"]["targets"], json!([r"re:(.*\.)?experts\.\d+\."]));
    assert_eq!(groups["group_1"]["targets"], json!(["Linear", QUERY]));
    assert_eq!(
        ["group_0", "group_1"].map(|key| groups[key]["weights"]["symmetric"] == true),
        [true, false]
    );
}

#[test]
fn experts_that_transformers_would_lose_are_refused() {
    let source = Folder::new(typed("mixtral"), &[QUERY, EXPERTS[0], EXPERTS[1]]);
    for (recipe, expert) in [
        (recipe("int4-g32").skip("experts"), EXPERTS[0]),
        (recipe("int4-g32").with("experts.1", scheme("int8-g32")), EXPERTS[1]),
        (recipe("e4m3-16x16"), EXPERTS[0]),
    ] {
        assert_says(source.export(&recipe).err().unwrap(), &[expert, "all experts"]);
    }
}

#[test]
fn targets_hold_whatever_transformers_calls_the_layers() {
    for (model_type, inner, outer) in [
        ("llava", "language_model.model.layers.0.mlp.up_proj", "multi_modal_projector.linear_1"),
        ("distilbert", "distilbert.transformer.layer.0.ffn.lin1", "vocab_projector"),
        ("vit", "vit.encoder.layer.0.attention.attention.query", "classifier"),
    ] {
        let export =
            Folder::new(typed(model_type), &[inner, outer]).export(&recipe("int4-g32")).unwrap();
        assert_eq!([inner, outer].map(|layer| export.is_packed(layer)), [true, false]);
        assert_eq!(export.settings()["config_groups"]["group_0"]["targets"], json!(["Linear"]));
        assert_eq!(export.settings()["ignore"], json!([OUTSIDE]));
    }
}

#[test]
fn an_exception_is_named_by_the_end_of_its_name_and_by_its_stack_where_need_be() {
    let layers = ["encoder", "decoder"].map(|stack| {
        ["0.fc1", "1.fc1", "0.fc2", "1.fc2", "0.fc3", "1.fc3", "0.fc4"]
            .map(|end| format!("model.{stack}.layers.{end}"))
    });
    let source =
        Folder::new(typed("whisper"), &Vec::from_iter(layers.iter().flatten().map(String::as_str)));
    let recipe = recipe("int4-g32").skip("fc1").with("decoder.layers.1.fc2", scheme("uint4-g32"));
    let export = source.export(&recipe).unwrap();
    let (settings, words) = (export.settings(), r"([A-Za-z_]\w*\.)*");
    assert_eq!(settings["ignore"], json!([OUTSIDE, format!(r"re:{words}\d+\.fc1$")]));
    let groups = settings["config_groups"].as_object().unwrap().values();
    let group = groups.into_iter().find(|group| group["weights"]["symmetric"] == false).unwrap();
    let pattern = format!(r"re:{words}decoder\.{words}1\.fc2$");
    assert_eq!(group["targets"], json!(["model.decoder.layers.1.fc2", pattern]));
    assert_says(export.encoding("model.decoder.layers.1.fc2"), &["uint4"]);
}

#[test]
fn what_no_target_can_reach_is_refused_and_still_decodes() {
    let layers = ["encoder.layer.0.intermediate.dense", "encoder.layer.0.output.dense"];
    let error = Folder::new(typed("vit"), &layers).export(&recipe("int4-g32").skip("output"));
    assert_says(error.err().unwrap(), &[layers[1], "renames", "`vit`"]);

    let config = json!({ "model_type": "composite", "text_config": typed("nomic_bert") });
    let source = Folder::new(config, &layers);
    assert_says(source.export(&recipe("int4-g32")).err().unwrap(), &["model_type", "`nomic_bert`"]);
    assert!(Folder::of(&source.open().dequantize(FloatDType::F16).unwrap()).is_ok());
}

#[test]
fn the_head_is_packed_only_if_it_is_untied_and_like_the_other_layers() {
    let wider = recipe("int4-g32").with("lm_head", scheme("int8-channel"));
    for (is_tied, recipe, is_packed) in [
        (json!(false), recipe("int4-g32"), true),
        (json!(false), wider, false),
        (json!(true), recipe("int4-g32"), false),
        (Value::Null, recipe("int4-g32"), false),
    ] {
        let config = json!({ "model_type": "llama", "tie_word_embeddings": is_tied });
        let export = Folder::new(config, &["lm_head", QUERY]).export(&recipe).unwrap();
        assert_eq!(export.is_packed("lm_head"), is_packed);
        assert_eq!(export.settings()["ignore"][0].as_str().unwrap().contains("lm_head"), is_packed);
    }
}

#[test]
fn a_model_whose_initialization_reads_weights_gets_a_byte_for_each_code() {
    let layer = "backbone.layers.0.mixer.out_proj";
    let source = Folder::of_shapes(typed("mamba"), &[(layer, &[40, 64])]);
    for name in ["int4-g32", "uint3-g32", "uint8-channel", "uint4-tensor"] {
        let (ours, weight) = (quantized(source.open(), name), format!("{layer}.weight"));
        let export = Folder::of(&ours).unwrap();
        assert_eq!(export.settings()["format"], "int-quantized");
        let (stored, dtype, bytes) = &export.stored()[0];
        assert_eq!((stored, *dtype, bytes.len()), (&weight, Dtype::I8, 40 * 64));
        assert_eq!(floats(&export.open(), &weight), floats(&ours, &weight), "{name}");
    }
}

#[test]
fn a_vision_tower_whose_initialization_reads_weights_stays_in_floats() {
    let layers = [
        "language_model.model.layers.0.self_attn.q_proj",
        "vision_tower.vision_model.encoder.layers.0.self_attn.q_proj",
    ];
    let config = json!({ "model_type": "gemma3", "vision_config": typed("siglip_vision_model") });
    let export = Folder::new(config, &layers).export(&recipe("int4-g32")).unwrap();
    assert_eq!(layers.map(|layer| export.is_packed(layer)), [true, false]);
    assert_eq!(export.settings()["format"], "pack-quantized");
    assert_eq!(export.settings()["ignore"], json!([OUTSIDE, r"re:([A-Za-z_]\w*\.)*vis\w*\."]));
}

#[test]
fn a_decoded_folder_has_no_trace_of_its_quantization() {
    let source = Folder(Scratch::of_owner("ct-fp8-tensor"));
    let text = json!({ "dtype": "float16", "quantization_config": source.settings() });
    source.0.write("config.json", json!({ "dtype": "float16", "text_config": text }).to_string());
    let decoded = Folder::of(&source.open().dequantize(FloatDType::F32).unwrap()).unwrap();
    assert_eq!(
        decoded.config(),
        json!({ "dtype": "float32", "text_config": { "dtype": "float32" } })
    );
    let names = Vec::from_iter(decoded.stored().into_iter().map(|tensor| tensor.0));
    assert_eq!(names, ["model.layers.0.self_attn.o_proj.weight", "model.norm.weight"]);
}

#[test]
fn quantized_activations_and_caches_are_exported_again_as_their_owner_wrote_them() {
    for name in ["ct-w8a8", "ct-fp8-tensor"] {
        let source = Folder(Scratch::of_owner(name));
        let (mut config, cache) = (source.config(), json!({ "num_bits": 8, "type": "float" }));
        config["quantization_config"]["kv_cache_scheme"] = cache.clone();
        source.0.write("config.json", config.to_string());
        let again = Folder::of(&source.open()).unwrap();
        let [old, new] =
            [&source, &again].map(|folder| folder.settings()["config_groups"]["group_0"].take());
        for key in ["input_activations", "format"] {
            assert!(!old[key].is_null() && new[key] == old[key], "{name} {key}");
        }
        assert_eq!(again.settings()["kv_cache_scheme"], cache);
        assert!(again.stored() == source.stored(), "{name}");
    }
}

#[test]
fn a_layer_that_we_quantize_does_not_take_the_activations_of_the_others() {
    let folder = Folder(Scratch::of_owner("ct-w8a8"));
    let mut source = folder.open();
    source
        .insert(&format!("{QUERY}.weight"), Stored::Plain(TensorData::ones::<f32, _>([32, 32])))
        .unwrap();
    let settings = Folder::of(&quantized(source, "int8-channel")).unwrap().settings();
    for group in settings["config_groups"].as_object().unwrap().values() {
        let is_ours = group["targets"].as_array().unwrap().contains(&json!(QUERY));
        assert_eq!(group["input_activations"].is_null(), is_ours);
    }
}

#[test]
fn a_model_of_timm_is_refused_packed() {
    let source = Folder::new(json!({ "pretrained_cfg": { "num_classes": 32 } }), &["fc"]);
    assert_says(source.export(&recipe("int8")).err().unwrap(), &["timm", "`.safetensors`"]);
}
