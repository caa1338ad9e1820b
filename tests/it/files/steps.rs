//! The steps that need no data, on a file with no model.

use burn::nn::LinearConfig;
use burn_cubequant::{Checkpoint, Fold, NameMap, prelude::*};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rstest::rstest;

use super::{Scratch, assert_says, checkpoint, floats};
use crate::common::{device, recipe};

/// With long tails, which every one of these steps helps.
fn values(count: usize) -> Vec<f32> {
    let mut random = StdRng::seed_from_u64(1);
    (0..count).map(|_| random.random_range(-1f32..1.0).powi(7)).collect()
}

/// The sum of the errors' sizes to this power, once the tensor has been through a file.
fn error(shape: &[usize], recipe: &Recipe, file: &str, power: f32) -> f32 {
    let values = values(shape.iter().product());
    let packed = checkpoint(&[("w", shape, &values)]).quantize(recipe, &device("flex")).unwrap();
    let decoded = floats(&Scratch::new().reopened(&packed, file), "w");
    decoded.iter().zip(values).map(|(a, b)| (a - b).abs().powf(power)).sum()
}

#[rstest]
#[case::groups("uint2-g32", &[16, 64], "q.safetensors")]
#[case::several_chunks("int3-g32", &[2112, 64], "q.safetensors")]
#[case::one_scale("int3-tensor", &[16, 64], "q.safetensors")]
#[case::a_stack("int3-channel", &[2, 8, 64], "q.safetensors")]
#[case::a_fallback_type("q2_k", &[16, 96], "q.gguf")]
fn clipping_lowers_the_squared_error(
    #[case] scheme: &str,
    #[case] shape: &[usize],
    #[case] file: &str,
) {
    let plain = Recipe::uniform(scheme.parse().unwrap());
    let clipped = error(shape, &plain.clone().step(Step::Mse), file, 2.0);
    assert!(clipped < 0.99 * error(shape, &plain, file, 2.0));
}

#[test]
fn hqq_lowers_the_absolute_error() {
    let plain = recipe("uint3-g32-offset");
    let [plain, moved] = [plain.clone(), plain.step(Step::Hqq)]
        .map(|it| error(&[16, 64], &it, "q.safetensors", 1.0));
    assert!(moved < 0.9 * plain, "{moved} {plain}");
}

#[test]
fn a_rotated_file_has_what_a_model_gets_by_the_same_recipe() {
    let (device, recipe) = (device("flex"), recipe("int4-channel").step(Step::Hadamard));
    let file = checkpoint(&[("weight", &[8, 96], &values(768))]);
    let empty = || LinearConfig::new(96, 8).with_bias(false).init(&device);
    let (expected, _) = file.load(empty(), &NameMap::new()).unwrap().quantize(&recipe).unwrap();
    let scratch = Scratch::new();
    let packed = scratch.reopened(&file.quantize(&recipe, &device).unwrap(), "q.safetensors");
    assert_says(format!("{:?}", packed.read("weight").unwrap()), &["rotation: Some(32)"]);
    let [actual, expected] =
        [packed.load(empty(), &NameMap::new()).unwrap(), expected].map(|it| it.weight.val());
    assert!((actual - expected).abs().max().into_scalar::<f32>() < 1e-5);
    assert_says(packed.save(scratch.path("q.gguf")).unwrap_err(), &["transform"]);
}

#[test]
fn steps_that_cannot_apply_are_refused() {
    let file = || -> Checkpoint { checkpoint(&[("w", &[2, 32], &values(64))]) };
    for (recipe, expected) in [
        (recipe("int4-g32").step(Step::Gptq), "`gptq`, which needs a model and data"),
        (recipe("int4-g32").step(Step::Hqq), "offsets or zero points"),
        (recipe("int4-g32").step(Step::Mse).fold(Fold::new("norm", &["w"])), "`folds`"),
    ] {
        assert_says(file().quantize(&recipe, &device("flex")).unwrap_err(), &[expected]);
    }
}
