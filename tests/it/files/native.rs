//! Our own file, and converting checkpoints.

use burn::{prelude::*, tensor::FloatDType};
use burn_cubequant::{
    Checkpoint, Layout, Stored,
    cubequant::{Granularity, reference, testing},
    prelude::*,
};
use rstest_reuse::apply;

use super::{Scratch, assert_says, checkpoint, floats, packed, quantized};
use crate::common::{backends, device, recipe, scheme};

/// The larger shapes are written in several strips, the last of them short.
#[test]
fn every_scheme_is_saved_as_the_reference_packs_it() {
    let scratch = Scratch::new();
    let others =
        ["uint3-axis1", "uint5-3x7", "int4-g32-e4m3", "uint2", "int16-channel"].map(scheme);
    for scheme in testing::schemes().into_iter().chain(others) {
        let searches = scheme.to_string().contains("q");
        let large: &[usize] = if searches { &[70, 2050] } else { &[333, 2, 521] };
        for shape in [&[3, 5], large] {
            let input = testing::random(1, shape.iter().product());
            let source = checkpoint(&[("w", shape, &input)]);
            let source =
                source.quantize(&Recipe::uniform(scheme.literally()), &device("flex")).unwrap();
            let file = scratch.reopened(&source, "w.safetensors");
            // Each row of a stack is a channel.
            let by_rows = (shape.len() == 3 && *scheme.granularity() == Granularity::Axis(0))
                .then(|| scheme.with_granularity(Granularity::Block(vec![shape[2]])).unwrap());
            let layout = Layout::new(by_rows.as_ref().unwrap_or(&scheme), shape).unwrap();
            let expected = reference::quantize(&input, &layout, None).unwrap();
            assert!(packed(&file, "w") == expected, "{layout:?}");
            let decoded = file.dequantize(FloatDType::F32).unwrap();
            let decoded = scratch.reopened(&decoded, "floats.safetensors");
            assert!(floats(&decoded, "w") == reference::dequantize(&expected), "{layout:?}");
        }
    }
}

/// The extremes are in strips of their own, and every other strip would choose a smaller scale.
#[apply(backends)]
fn strips_share_the_scales_of_the_whole_tensor(backend: &str) {
    let rows = if backend == "flex" { 200 } else { 2200 };
    let (scratch, shape) = (Scratch::new(), [rows, 2050]);
    let mut input = testing::random(5, rows * 2050);
    (input[7], input[rows * 2050 - 3]) = (-40., 90.);
    let names = ["int8", "nvfp4", "uint8", "int8-axis1", "e4m3", "e2m1-16x16-e4m3", "int8-seed=1"];
    for name in &names[..if backend == "flex" { names.len() } else { 2 }] {
        let source = checkpoint(&[("w", &shape, &input)]);
        let source = source.quantize(&recipe(name), &device(backend)).unwrap();
        let layout = Layout::new(&scheme(name), &shape).unwrap();
        let expected = reference::quantize(&input, &layout, None).unwrap();
        assert!(packed(&scratch.reopened(&source, "w.safetensors"), "w") == expected, "{name}");
    }
}

#[apply(backends)]
fn every_backend_writes_the_same_bytes(backend: &str) {
    let (scratch, input) = (Scratch::new(), testing::random(2, 6 * 256));
    for (name, file) in [("uint4-g32", "w.safetensors"), ("q8_0", "w.gguf")] {
        let [ours, theirs] = [backend, "flex"].map(|backend| {
            let source = checkpoint(&[("a", &[6, 256], &input), ("b", &[2, 3, 256], &input)]);
            let source = source.quantize(&recipe(name), &device(backend)).unwrap();
            source.save(scratch.path(file)).unwrap();
            std::fs::read(scratch.path(file)).unwrap()
        });
        assert!(ours == theirs, "{name}");
    }
}

#[test]
fn only_float_matrices_are_quantized_and_the_rest_is_copied() {
    let scratch = Scratch::new();
    let mut source = checkpoint(&[
        ("w", &[1, 2], &[7., -1.]),
        ("bias", &[2], &[0.1, f32::NEG_INFINITY]),
        ("scalar", &[], &[0.3]),
        ("empty", &[0, 4], &[]),
    ]);
    let ids = TensorData::from([[1i64 << 40, -1]]);
    source.insert("ids", Stored::Plain(ids.clone())).unwrap();
    source.insert("mask", Stored::Plain(TensorData::from([[true, false]]))).unwrap();
    source.set_metadata("author", "someone");
    source.set_metadata("layers", vec![3u16, 4]);
    let file = scratch.reopened(&quantized(source, "int4"), "w.safetensors");
    let encoding = |file: &Checkpoint| {
        ["w", "bias", "scalar", "empty", "ids", "mask"]
            .map(|name| file.info(name).unwrap().encoding)
    };
    assert_eq!(encoding(&file), ["int4", "f32", "f32", "f32", "i64", "bool"]);
    assert_eq!(floats(&file, "bias"), [0.1, f32::NEG_INFINITY]);
    assert_eq!(file.recipe(), Some(&recipe("int4")));
    assert_eq!(file.metadata("author"), Some(&"someone".into()));
    assert_eq!(file.metadata("layers"), Some(&vec![3u16, 4].into()));

    let file = scratch.reopened(&file.dequantize(FloatDType::F16).unwrap(), "w.safetensors");
    assert_eq!(encoding(&file), ["f16", "f16", "f16", "f16", "i64", "bool"]);
    assert_eq!((floats(&file, "w"), floats(&file, "mask")), (vec![7., -1.], vec![1., 0.]));
    assert!(matches!(file.read("ids").unwrap(), Stored::Plain(data) if data == ids));
    assert_eq!(scratch.names(), ["w.safetensors"]);
}

#[test]
fn any_range_of_a_packed_tensor_can_be_read() {
    let input = testing::random(3, 7 * 10);
    let file = quantized(checkpoint(&[("w", &[7, 10], &input)]), "uint4-3x4");
    let layout = Layout::new(&scheme("uint4-3x4"), &[7, 10]).unwrap();
    let expected = reference::fake_quantize(&input, &layout, None).unwrap();
    let decoder = file.decoder("w").unwrap();
    for range in (0..=70).flat_map(|start| (start..=70).map(move |end| start..end)) {
        assert_eq!(*decoder.read(range.clone()).unwrap(), expected[range]);
    }
    assert_says(decoder.read(0..71).unwrap_err(), &["70 values", "0..71"]);
}

#[test]
fn progress_rises_to_the_size_of_the_tensors() {
    let (scratch, input) = (Scratch::new(), testing::random(4, 1 << 19));
    for (name, total) in [("q8_0", 34 << 14), ("int8", (1 << 19) + 4)] {
        let source = quantized(checkpoint(&[("w", &[512, 1024], &input)]), name);
        let mut seen = Vec::new();
        let observer = |now: burn_cubequant::SaveProgress<'_>| seen.push((now.written, now.total));
        source.save_with_progress(scratch.path("w.safetensors"), observer).unwrap();
        assert!(seen.len() > 2 && seen.is_sorted());
        assert_eq!(seen.last(), Some(&(total, total)));
    }
}
