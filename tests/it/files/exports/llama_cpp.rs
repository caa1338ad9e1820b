//! GGUF files of models. The expected types are those of `llama-quantize --pure`.

use burn::{prelude::*, tensor::FloatDType};
use burn_cubequant::{Checkpoint, Stored, cubequant::testing, prelude::*};

use crate::{
    common::{device, recipe, scheme},
    files::{Scratch, assert_says, checkpoint, floats, handmade, quantized},
};

const FILE_TYPE: &str = "general.file_type";
const UP: &str = "blk.0.ffn_up.weight";
const ROUTER: &str = "blk.0.ffn_gate_inp.weight";
const NORM: &str = "blk.0.attn_norm.weight";
const MATRIX: &[usize] = &[4, 32];

/// Random floats, with the label of a file of `f32`.
fn model(architecture: &str, tensors: &[(&str, &[usize])]) -> Checkpoint {
    let mut model = Checkpoint::new();
    for &(name, shape) in tensors {
        let values = testing::random(0, shape.iter().product());
        model.insert(name, Stored::Plain(TensorData::new(values, shape))).unwrap();
    }
    model.set_metadata("general.architecture", architecture);
    model.set_metadata(FILE_TYPE, 0u32);
    model
}

fn encodings(file: &Checkpoint) -> Vec<String> {
    file.tensors().map(|tensor| tensor.encoding).collect()
}

fn label(file: &Checkpoint) -> Option<i128> {
    file.metadata(FILE_TYPE)?.as_integer()
}

#[test]
fn the_tensors_that_llama_cpp_needs_in_floats_keep_their_values() {
    for (architecture, name, shape) in [
        ("bert", "token_types.weight", MATRIX),
        ("bert", "position_embd.weight", MATRIX),
        ("gpt-oss", ROUTER, MATRIX),
        ("gpt-oss", "blk.0.ffn_up_exps.bias", MATRIX),
        ("mamba", "blk.0.ssm_a", MATRIX),
        ("mamba", "blk.0.ssm_conv1d.weight", MATRIX),
        ("mamba2", "blk.0.ssm_norm.weight", MATRIX),
        ("rwkv6", "blk.0.time_mix_w1.weight", MATRIX),
        ("rwkv6", "blk.0.time_mix_lerp_x.weight", &[1, 1, 32]),
        ("t5", "enc.blk.0.attn_rel_b.weight", MATRIX),
        ("limite", "blk.0.attn_gate.weight", MATRIX),
        ("clip", "v.position_embd.weight", MATRIX),
        ("clip", "mm.input_projection.weight", MATRIX),
        ("clip", "mm.0.weight", &[2, 32, 2, 2]),
    ] {
        let scratch = Scratch::new();
        let source = model(architecture, &[(name, shape), (UP, MATRIX)]);
        for scheme in ["q8_0", "bf16"] {
            let saved = quantized(source.clone(), scheme).save(scratch.path("m.gguf")).unwrap();
            assert_says(saved.notes.concat(), &[name]);
            let file = Checkpoint::open(scratch.path("m.gguf")).unwrap();
            assert_eq!(encodings(&file), ["f32", scheme], "{name}");
            assert_eq!(floats(&file, name), floats(&source, name));
        }
    }
}

#[test]
fn a_rule_of_one_architecture_spares_nothing_in_another() {
    let source = model("afmoe", &[("blk.0.attn_gate.weight", MATRIX)]);
    assert_eq!(encodings(&Scratch::new().reopened(&quantized(source, "q8_0"), "m.gguf")), ["q8_0"]);
}

#[test]
fn a_router_that_is_packed_already_is_decoded() {
    let scratch = Scratch::new();
    let source = quantized(model("llama", &[(ROUTER, MATRIX), (UP, MATRIX)]), "q4_0");
    let ours = scratch.reopened(&source, "m.safetensors");
    let file = scratch.reopened(&ours, "m.gguf");
    assert_eq!(encodings(&file), ["f32", "q4_0"]);
    assert_eq!(floats(&file, ROUTER), floats(&ours, ROUTER));
    assert_eq!(label(&file), Some(2));
}

#[test]
fn decoding_to_sixteen_bits_leaves_norms_routers_and_tables_of_integers() {
    let scratch = Scratch::new();
    let mut source = model("llama", &[(NORM, &[32]), (ROUTER, MATRIX), (UP, MATRIX)]);
    source.insert("d2t", Stored::Plain(TensorData::new(vec![1i32, 2], [2]))).unwrap();
    let packed = scratch.reopened(&quantized(source.clone(), "q8_0"), "q.gguf");
    for (dtype, name, file_type) in [(FloatDType::F16, "f16", 1), (FloatDType::BF16, "bf16", 32)] {
        let file = scratch.reopened(&packed.clone().dequantize(dtype).unwrap(), "m.gguf");
        assert_eq!(encodings(&file), ["f32", "f32", name, "i32"]);
        assert_eq!(floats(&file, NORM), floats(&source, NORM));
        assert_eq!(label(&file), Some(file_type));
    }
}

#[test]
fn a_norm_of_sixteen_bits_is_widened() {
    let (scratch, mut source) = (Scratch::new(), model("llama", &[]));
    let halves = TensorData::new(vec![1.5f32, -2.], [2]).convert::<half::f16>();
    source.insert(NORM, Stored::Plain(halves)).unwrap();
    let file = scratch.reopened(&source, "m.gguf");
    assert_eq!((encodings(&file), floats(&file, NORM)), (vec!["f32".into()], vec![1.5, -2.]));
}

#[test]
fn types_that_llama_cpp_runs_no_weight_in_are_refused() {
    let (scratch, source) = (Scratch::new(), model("llama", &[(UP, &[2, 256])]));
    let doubles = source.clone().dequantize(FloatDType::F64).unwrap();
    for (source, name) in [(quantized(source, "q8_k"), "`q8_k`"), (doubles, "`f64`")] {
        assert_says(source.save(scratch.path("m.gguf")).unwrap_err(), &[UP, name, "llama.cpp"]);
    }
    assert!(scratch.names().is_empty());
}

#[test]
fn a_hugging_face_model_is_refused_however_it_is_opened() {
    let (folder, out) = (Scratch::new(), Scratch::new());
    let mut source = checkpoint(&[("model.layers.0.mlp.up_proj.weight", &[1, 32], &[1.; 32])]);
    source.save(folder.path("model.safetensors")).unwrap();
    folder.write("config.json", r#"{ "model_type": "llama" }"#);
    source.set_metadata("format", "pt");
    for source in
        [Checkpoint::open(folder.path("")).unwrap(), out.reopened(&source, "m.safetensors")]
    {
        let error = quantized(source, "q8_0").save(out.path("m.gguf")).unwrap_err();
        assert_says(error, &["general.architecture", "Hugging Face", "convert_hf_to_gguf.py"]);
    }
    assert_eq!(out.names(), ["m.safetensors"]);
}

#[test]
fn a_model_in_which_only_spared_tensors_are_left_to_quantize_is_refused() {
    let scratch = Scratch::new();
    let source =
        model("llama", &[(ROUTER, MATRIX), (UP, MATRIX), ("blk.0.attn_q.weight", &[4, 9])]);
    let packed = scratch.reopened(&quantized(source, "q8_0"), "q.gguf");
    let error = quantized(packed, "q4_0").save(scratch.path("m.gguf")).unwrap_err();
    assert_says(error, &["`dequantize` first"]);
    assert_eq!(scratch.names(), ["q.gguf"]);
}

/// The labels are those of `llama_ftype`: 2 for Q4_0, 7 for Q8_0, 8 for Q5_0 and 15 for Q4_K_M.
#[test]
fn the_label_is_that_of_the_type_that_most_weights_have() {
    let scratch = Scratch::new();
    let tensors =
        [("token_embd.weight", &[64, 32][..]), (UP, &[8, 32]), ("blk.0.attn_q.weight", MATRIX)];
    let source = model("llama", &tensors);
    let saved = |source: &Checkpoint, recipe: Recipe, name: &str| {
        scratch.reopened(&source.clone().quantize(&recipe, &device("flex")).unwrap(), name)
    };

    let most = saved(&source, recipe("q8_0").skip("attn_q"), "most.gguf");
    let rest = saved(&most, recipe("q4_0"), "rest.gguf");
    assert_eq!((encodings(&rest)[2].as_str(), label(&rest)), ("q4_0", Some(7)));

    let mixed = recipe("q4_0").with("token_embd", scheme("q8_0"));
    assert_eq!(label(&saved(&source, mixed, "mixed.gguf")), Some(2));
    assert_eq!(label(&saved(&source, recipe("q4_k"), "narrow.gguf")), Some(8));

    for (old, new) in [(15u32, 15), (2, 7)] {
        let file = handmade::Gguf::new().key(FILE_TYPE, 4, &old.to_le_bytes());
        let file = file.tensor(UP, &[32, 2], handmade::Q8_0, &[0; 68]).build();
        let file = Checkpoint::open(scratch.write("old.gguf", file)).unwrap();
        assert_eq!(label(&scratch.reopened(&file, "copy.gguf")), Some(new));
    }
}
