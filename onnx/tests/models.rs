//! Runs the imports of `graphs.py` against onnxruntime's outputs, on every backend.
//!
//! `checks/onnx` compiles it against the main workspace's build, which has those backends.

use burn::{prelude::*, tensor::DType};
use burn_cubequant::{BackendKind, Usage, prelude::*};

const IDS: [[i64; 5]; 2] = [[3, 49, 0, -2, 17], [8, 8, 21, -50, 30]];
/// What a different order of sums can change.
const EXACT: f32 = 1e-4;

/// The weights may have moved with this program to a machine with a GPU.
fn folder() -> String {
    std::env::var("GENERATED").unwrap_or(env!("GENERATED").into())
}

fn ids(device: &Device) -> Tensor<2, Int> {
    Tensor::from_data(IDS, (device, DType::I64))
}

/// The output's distance from onnxruntime's, relative to the length of that.
fn error(output: Tensor<3>, expected: &str) -> f32 {
    let numbers: Vec<f32> = expected.split(' ').map(|number| number.parse().unwrap()).collect();
    let (shape, expected) = numbers.split_at(3);
    assert_eq!(output.dims().map(|size| size as f32), shape);
    let data = output.into_data();
    let noise: f32 = data.iter::<f32>().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (noise / expected.iter().map(|value| value.powi(2)).sum::<f32>()).sqrt()
}

/// Checks how many weights are packed, and how many of those had to be decoded.
fn assert_packed(model: &impl Module, [packed, decoded]: [usize; 2]) {
    let usage = model.packed_usage();
    let is_decoded = |usage: &&Usage| usage.decoded > 0;
    assert_eq!(usage.len(), packed, "{usage:?}");
    assert_eq!(usage.values().filter(is_decoded).count(), decoded, "{usage:?}");
}

/// A module with the import of a graph, and a test of `$check` on each backend.
macro_rules! graph {
    ($name:ident, $folder:literal, $file:literal, $check:expr) => {
        mod $name {
            use super::*;

            #[allow(unused)]
            mod generated {
                include!(concat!(env!("GENERATED"), $folder, "/", $file, ".rs"));
            }
            use generated::Model;

            const EXPECTED: &str = include_str!(concat!(env!("GENERATED"), "/", $file, ".txt"));

            fn run(backend: BackendKind) {
                let device = backend.device().unwrap();
                let check: fn(Model, &Device, &dyn Fn(&Model) -> f32) = $check;
                let path = folder() + concat!($folder, "/", $file, ".safetensors");
                let model = Model::from_file(path, &device).unwrap();
                check(model, &device, &|model| error(model.forward(ids(&device)), EXPECTED));
            }

            #[test]
            fn flex() {
                run(BackendKind::Flex);
            }

            #[test]
            fn wgpu() {
                run(BackendKind::Wgpu);
            }

            #[test]
            fn cpu() {
                run(BackendKind::Cpu);
            }

            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn cuda() {
                run(BackendKind::Cuda);
            }
        }
    };
}

/// A float graph gives onnxruntime's output. Then all its weights pack, and come back from a file.
macro_rules! floats {
    ($($name:ident $file:literal $counts:expr;)*) => {$(
        graph!($name, "", $file, |model, device, error| {
            assert!(error(&model) < EXACT, "{}", error(&model));
            let (model, _) = model.quantize(&Recipe::new("int8-channel".parse().unwrap())).unwrap();
            let lost = error(&model);
            assert!((EXACT..0.03).contains(&lost), "{lost}");
            assert_packed(&model, $counts);

            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("packed.safetensors");
            model.save_quantized(&path).unwrap();
            assert!((error(&Model::from_file(&path, device).unwrap()) - lost).abs() < 1e-6);
        });
    )*};
}

/// A quantized graph is packed from the start.
macro_rules! quantized {
    ($($name:ident $folder:literal $file:literal $counts:expr, $bound:expr;)*) => {$(
        graph!($name, $folder, $file, |model, _, error| {
            assert!(error(&model) < $bound, "{}", error(&model));
            assert_packed(&model, $counts);
        });
    )*};
}

floats! {
    encoder "encoder" [3, 0];
    lookalikes "lookalikes" [4, 0];
    tied "tied" [2, 0];
    convolutions "convolutions" [4, 1];
}

quantized! {
    // The default leaves out the rounding of activations, which the exact import repeats.
    dynamic "" "dynamic" [3, 0], 0.03;
    dynamic_conv "/exact" "dynamic_conv" [4, 1], EXACT;
    dynamic_both "/exact" "dynamic_both" [3, 0], EXACT;
    dynamic_fused "/exact" "dynamic_fused" [1, 0], EXACT;
    qdq "" "qdq" [4, 1], EXACT;
    qdq_qat "" "qdq_qat" [2, 0], EXACT;
    qdq_blocks "" "qdq_blocks" [2, 0], EXACT;
    odd_qdq "" "odd_qdq" [2, 2], EXACT;
    nbits "" "nbits" [3, 0], EXACT;
    nbits_symmetric "" "nbits_symmetric" [3, 0], EXACT;
    half "" "half" [2, 0], 2e-3;
    odd_nbits "" "odd_nbits" [5, 0], EXACT;
}

graph!(in_integers, "/exact", "dynamic", |model, _, error| {
    assert!(error(&model) < EXACT);
    assert_eq!(model.packed_usage().values().filter(|usage| usage.integer == 1).count(), 2);
});

graph!(recurrent, "", "recurrent", |model, _, error| assert!(error(&model) < EXACT));

graph!(calibrated, "", "encoder", |model, device, error| {
    let recipe = Recipe::uniform("uint4-g32".parse().unwrap());
    let rounded = error(&model.clone().quantize(&recipe).unwrap().0);
    let data = Calibration::new([ids(device)], |model: &Model, ids| model.forward(ids));
    let recipe = recipe.step(Step::Gptq);
    let calibrated = error(&model.quantize_calibrated(&recipe, &data).unwrap().0);
    assert!(calibrated < rounded, "{calibrated} against {rounded}");
});
