//! `qmatmul_experts` gives what a loop over the tokens gives.

use burn::{module::Param, prelude::*};
use burn_cubequant::{Error, Replay, cubequant, prelude::*};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rstest_reuse::apply;

use super::{EXPERTS, WIDTH, param, rounded};
use crate::common::{
    assert_close, backends, device, random, recipe, tensor, tuning_backends, values,
};

const SHAPE: [usize; 3] = [EXPERTS, 6, WIDTH];

fn ids(ids: &[i32], k: usize, device: &Device) -> Tensor<2, Int> {
    Tensor::from_data(TensorData::new(ids.to_vec(), [ids.len() / k, k]), device)
}

/// A matmul for each choice, on Flex.
fn by_loop(weight: Tensor<3>, input: Tensor<3>, chosen: &[i32]) -> Tensor<3> {
    let [tokens, rows, _] = input.dims();
    let k = chosen.len() / tokens;
    let products = chosen.iter().enumerate().map(|(at, &expert)| {
        let row = input.clone().narrow(0, at / k, 1).narrow(1, at % k % rows, 1);
        row.matmul(weight.clone().narrow(0, expert as usize, 1).transpose())
    });
    Tensor::cat(products.collect(), 0).reshape([tokens, k, weight.dims()[1]])
}

fn packed(device: &Device) -> Weight<3> {
    Weight::new(param(0, SHAPE, device), Role::Experts).quantize(&recipe("uint4-g16")).unwrap().0
}

fn decoded() -> Tensor<3> {
    rounded(random(0, SHAPE, &Device::flex()), "uint4-g16")
}

/// Few and many tokens, with even and lopsided routing, and an expert twice for one token.
#[test]
fn floats_match_the_loop_for_any_routing() {
    let (device, mut rng) = (&Device::flex(), StdRng::seed_from_u64(0));
    for seed in 0..200 {
        let [experts, tokens, k] = [7, 12, 4].map(|most| rng.random_range(1..=most));
        let (first, rows) = (rng.random_range(0..experts) as i32, [1, k][seed as usize % 2]);
        let chosen =
            Vec::from_iter((0..tokens * k).map(|_| rng.random_range(first..experts as i32)));
        let (weight, input) =
            (param(seed, [experts, 3, 4], device), random(seed, [tokens, rows, 4], device));
        let output = weight.qmatmul_experts(input.clone(), ids(&chosen, k, device)).unwrap();
        assert_close(output, by_loop(weight.val(), input, &chosen));
    }
}

const CHOSEN: [i32; 8] = [4, 0, 0, 2, 0, 4, 0, 0];

fn gradients(
    weight: &Param<Tensor<3>>,
    run: impl Fn(Tensor<3>) -> Tensor<3>,
) -> (Tensor<3>, Tensor<3>, Option<Tensor<3>>) {
    let input = random(1, [4, 1, WIDTH], &weight.device()).require_grad();
    let output = run(input.clone());
    let all = (output.clone() * random(2, [4, 2, 6], &weight.device())).sum().backward();
    (output, input.grad(&all).unwrap(), weight.base().grad(&all))
}

#[apply(tuning_backends)]
fn gradients_reach_the_input_and_float_weights(backend: &str) {
    let (device, flex) = (&device(backend).autodiff(), &Device::flex().autodiff());
    let weight = Param::from_tensor(tensor(&values(decoded()), SHAPE, flex));
    let expected = gradients(&weight, |input| by_loop(weight.val(), input, &CHOSEN));
    let run = |weight: &Param<Tensor<3>>| {
        gradients(weight, |input| weight.qmatmul_experts(input, ids(&CHOSEN, 2, device)).unwrap())
    };
    let of_floats = run(&Param::from_tensor(tensor(&values(decoded()), SHAPE, device)));
    assert_close(of_floats.2.clone().unwrap(), expected.2.unwrap());
    for (output, of_input, _) in [of_floats, run(&packed(device))] {
        assert_close(output, expected.0.clone());
        assert_close(of_input, expected.1.clone());
    }
}

#[apply(backends)]
fn a_replay_follows_each_call_s_choice_of_experts(backend: &str) {
    let device = &device(backend);
    let run = |weight: &Weight<3>, (input, chosen)| weight.qmatmul_experts(input, chosen);
    let mut replay = Replay::new(packed(device), run);
    for turn in 0..5 {
        let chosen = [turn, (turn * 2 + 1) % EXPERTS as i32];
        let input = |device| random(turn as u64, [1, 2, WIDTH], device);
        let output = replay.run((input(device), ids(&chosen, 2, device))).unwrap();
        assert_close(output, by_loop(decoded(), input(&Device::flex()), &chosen));
    }
    assert_eq!(replay.replays() > 0, ["wgpu", "cuda"].contains(&backend));
    assert!(replay.model().packed_usage().values().all(|usage| usage.decoded == 0));
}

#[apply(tuning_backends)]
fn an_id_out_of_range_is_an_error_on_the_host_and_nan_on_a_device(backend: &str) {
    let device = &device(backend);
    for weight in [param(0, SHAPE, device), packed(device).into_param()] {
        let chosen = ids(&[4, 0, -1, 2, 0, EXPERTS as i32, 0, 0], 2, device);
        match weight.qmatmul_experts(random(1, [4, 1, WIDTH], device), chosen) {
            Ok(output) => {
                let output = values(output);
                let lost = output.iter().enumerate().filter(|(_, value)| value.is_nan());
                assert!(lost.map(|(at, _)| at).eq((12..18).chain(30..36)) && backend != "flex");
            }
            Err(error) => {
                assert!(matches!(error, Error::Kernel(cubequant::Error::OutOfRange { .. })));
                assert_eq!(backend, "flex");
            }
        }
    }
}

#[test]
fn other_shapes_are_errors_and_no_tokens_give_no_rows() {
    let device = &Device::flex();
    for weight in [param(0, SHAPE, device), packed(device).into_param()] {
        for shape in [[3, 1, WIDTH], [4, 3, WIDTH], [4, 2, 6]] {
            let output = weight.qmatmul_experts(random(1, shape, device), ids(&CHOSEN, 2, device));
            assert!(matches!(output, Err(Error::Kernel(cubequant::Error::Shape { .. }))));
        }
        let output =
            weight.qmatmul_experts(Tensor::empty([0, 1, WIDTH], device), ids(&[], 2, device));
        assert_eq!(output.unwrap().dims(), [0, 2, 6]);
    }
}
