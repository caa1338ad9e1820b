//! A replayed call gives what a plain one gives.

use burn::{
    nn::{BatchNorm, BatchNormConfig, Linear},
    prelude::*,
    tensor::Distribution,
};
use burn_cubequant::{Replay, prelude::*};
use rstest_reuse::apply;

use super::{Decoder, Seeded, Stock, batch, linear, text};
use crate::common::{assert_close, backends, device, random, recipe, scheme, values};

/// The replays to expect where a device with graphs has `count`.
fn with_graphs(backend: &str, count: u64) -> u64 {
    if ["wgpu", "cuda"].contains(&backend) { count } else { 0 }
}

fn packed_layer(seed: u64, device: &Device) -> Linear {
    linear(32, 8, device).map(&mut Seeded(seed)).quantize(&recipe("q8_0")).unwrap().0
}

/// It passes 512 tokens, after which a GPU attends by other kernels, and so by another graph.
#[apply(backends)]
fn replayed_generation_gives_the_plain_loop_s_logits(backend: &str) {
    const PROMPT: usize = 300;
    const LENGTH: usize = 540;
    let device = &device(backend);
    let model = Decoder::new(LENGTH, device);
    let mut replay = Replay::new(model.clone(), Decoder::logits);
    let mut caches = [(); 2].map(|()| Decoder::cache(LENGTH).init(device).unwrap());
    let text = text(LENGTH, 0);
    let (mut plain, mut replayed) = (Vec::new(), Vec::new());
    for tokens in [&text[..PROMPT]].into_iter().chain(text[PROMPT..].chunks(1)) {
        let [first, second] = caches
            .each_mut()
            .map(|cache| (batch(tokens, 1, device), cache.advance(tokens.len()).unwrap()));
        plain.push(model.logits(first).unwrap());
        replayed.push(replay.run(second).unwrap());
    }
    // They are read only now, so none was overwritten by a later call.
    let [plain, replayed] =
        [plain, replayed].map(|steps| steps.into_iter().flat_map(values).collect::<Vec<_>>());
    assert!(plain == replayed);
    assert_eq!(replay.replays(), with_graphs(backend, (LENGTH - PROMPT - 2) as u64));
    let expected = Stock::textbook(&text);
    assert_close(crate::common::tensor(&replayed, expected.dims(), &expected.device()), expected);
}

#[apply(backends)]
fn each_cache_keeps_its_own_text_on_any_thread(backend: &str) {
    let device = &device(backend);
    let model = Decoder::new(12, device);
    let mut replay = Replay::new(model.clone(), Decoder::logits);
    let new_cache = || Decoder::cache(12).with_scheme(scheme("q8_0")).init(device).unwrap();
    let mut texts = [1, 2].map(|seed| (text(12, seed), new_cache(), Vec::new()));
    for turn in 0..3 {
        let four_steps = || {
            for at in 4 * turn..4 * turn + 4 {
                for (text, cache, logits) in &mut texts {
                    let input = (batch(&text[at..=at], 1, device), cache.advance(1).unwrap());
                    logits.extend(values(replay.run(input).unwrap()));
                }
            }
        };
        std::thread::scope(|scope| _ = scope.spawn(four_steps));
    }
    for (text, _, logits) in texts {
        let mut cache = new_cache();
        let step = |token| {
            values(model.logits((batch(token, 1, device), cache.advance(1).unwrap())).unwrap())
        };
        assert!(text.chunks(1).flat_map(step).collect::<Vec<_>>() == logits);
    }
    // CUDA cannot record over another thread's memory.
    assert_eq!(replay.replays(), if backend == "wgpu" { 3 * 2 * 3 } else { 0 });
}

#[apply(backends)]
fn threads_record_and_read_at_once(backend: &str) {
    let device = &device(backend);
    let serve = |seed| {
        let layer = packed_layer(seed, device);
        let mut replay = Replay::new(layer.clone(), |layer, x: Tensor<2>| layer.qforward(x));
        let mut replays = 0;
        // A new graph in each round, while the other threads wait for the device.
        for round in 0..10 {
            for call in 0..4 {
                let x = random(4 * round + call, [1, 32], device);
                assert!(values(replay.run(x.clone())) == values(layer.qforward(x)));
            }
            replays += replay.replays();
            replay.set_model(layer.clone());
        }
        // On CUDA another test may spoil a few recordings.
        assert!(replays >= with_graphs(backend, 25), "{replays}");
    };
    std::thread::scope(|scope| (0..3).for_each(|seed| _ = scope.spawn(move || serve(seed))));
}

#[apply(backends)]
fn inputs_and_outputs_of_every_kind_pass_through(backend: &str) {
    type Input = (Tensor<2>, Option<Tensor<2, Bool>>);
    let device = &device(backend);
    let forward = |layer: &Linear, (x, mask): Input| {
        // The first may reuse its input's buffer, and the last is the input itself.
        let doubled = mask.into_iter().fold(x.clone() * 2.0, |x, mask| x.mask_fill(mask, 0.0));
        (layer.qforward(doubled).transpose(), vec![x.clone().greater_elem(0.0).int()], x)
    };
    let layer = packed_layer(0, device);
    let mut replay = Replay::new(layer.clone(), forward);
    for seed in 0..8 {
        let x = random(seed, [32, 2], device).transpose();
        let input =
            (x, (seed % 2 == 0).then(|| random(seed + 9, [2, 32], device).greater_elem(0.0)));
        let (actual, expected) = (replay.run(input.clone()), forward(&layer, input));
        assert_eq!(values(actual.0), values(expected.0));
        assert_eq!(actual.1[0].to_data(), expected.1[0].to_data());
        assert_eq!(values(actual.2), values(expected.2));
    }
    assert_eq!(replay.replays(), with_graphs(backend, 6));
}

#[apply(backends)]
fn a_changed_model_is_never_stale(backend: &str) {
    let device = &device(backend);
    let new = |seed| (packed_layer(seed, device), BatchNormConfig::new(8).init(device));
    let forward =
        |(layer, norm): &(Linear, BatchNorm), x: Tensor<2>| norm.forward(layer.qforward(x));
    let (model, x) = (new(0), random(1, [1, 32], device));
    let mut replay = Replay::new(model.clone(), forward);
    for _ in 0..3 {
        assert_close(replay.run(x.clone()), forward(&new(0), x.clone()));
        // Clones of a batch norm share its statistics.
        _ = [model.1.clone(), replay.model().1].map(|norm| norm.map(&mut Seeded(5)));
    }
    assert_close(forward(&replay.model(), x.clone()), forward(&new(0), x.clone()));
    replay.set_model(new(7));
    for _ in 0..3 {
        assert_close(replay.run(x.clone()), forward(&new(7), x.clone()));
    }
    assert_eq!(replay.replays(), with_graphs(backend, 2));
}

#[apply(backends)]
fn only_the_last_eight_graphs_are_kept(backend: &str) {
    let device = &device(backend);
    let mut replay = Replay::new(packed_layer(0, device), |_, x: Tensor<1>| x + 1.0);
    let mut replays_of = |length: usize, calls: usize| {
        let before = replay.replays();
        for _ in 0..calls {
            assert_eq!(values(replay.run(Tensor::ones([length], device))), vec![2.0; length]);
        }
        replay.replays() - before
    };
    for length in 1..=9 {
        assert_eq!(replays_of(length, 2), with_graphs(backend, 1));
    }
    assert_eq!([replays_of(2, 1), replays_of(1, 1)], [with_graphs(backend, 1), 0]);
}

#[apply(backends)]
fn what_a_graph_cannot_repeat_stays_a_plain_call(backend: &str) {
    let device = &device(backend);
    let layer = || packed_layer(0, device);
    let mut noise = Replay::new(layer(), |_, x: Tensor<1>| x.random_like(Distribution::Default));
    let draws: Vec<_> = (0..4).map(|_| values(noise.run(Tensor::ones([8], device)))).collect();
    assert!(draws.windows(2).all(|pair| pair[0] != pair[1]));

    let mut reading = Replay::new(layer(), |_, x: Tensor<1>| x.clone() * x.into_scalar::<f32>());
    let mut uploading =
        Replay::new(layer(), |_, x: Tensor<1>| Tensor::from_floats([10.0], &x.device()) + x);
    for value in [1.0, 2.0, 3.0, 4.0] {
        let x = Tensor::<1>::from_floats([value], device);
        assert_eq!(values(reading.run(x.clone())), [value * value]);
        assert_eq!(values(uploading.run(x)), [10.0 + value]);
    }
    assert_eq!([noise.replays(), reading.replays()], [0, 0]);
}
