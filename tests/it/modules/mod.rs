//! `qforward` on every module of `burn::nn` that has weights. Burn's own `forward` is the oracle.

mod activations;
mod stock;

use burn::{
    module::{ModuleVisitor, Param},
    nn::{
        DropoutConfig, LstmConfig,
        attention::{CrossAttentionConfig, MhaInput, MultiHeadAttentionConfig},
    },
    prelude::*,
};
use burn_cubequant::prelude::*;
use rstest_reuse::apply;

use self::stock::{Call, HIDDEN, Stock, WIDTH, modules};
use crate::common::{assert_close, device, random, recipe, tuning_backends, values};

const FORWARD: Call = Call { is_qforward: false, is_full: true, steps: 3 };
const QFORWARD: Call = Call { is_qforward: true, ..FORWARD };

/// Prints each name, so that a failure shows which module it was.
fn all_modules(device: &Device) -> impl Iterator<Item = Stock> {
    let all = [false, true].into_iter().flat_map(|changed| modules(changed, device));
    all.inspect(|module| println!("{}", module.name()))
}

#[track_caller]
fn assert_all_close(actual: Vec<Tensor<5>>, expected: Vec<Tensor<5>>) {
    for (actual, expected) in actual.into_iter().zip(expected) {
        assert_close(actual, expected);
    }
}

fn flat(outputs: Vec<Tensor<5>>) -> Tensor<1> {
    Tensor::cat(outputs.into_iter().map(|output| output.reshape([-1])).collect(), 0)
}

/// The gradient of each parameter that trains, which must have one.
fn gradients(module: &Stock, call: Call, device: &Device) -> Vec<Tensor<1>> {
    struct Reader(burn::tensor::Gradients, Vec<Tensor<1>>);

    impl ModuleVisitor for Reader {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if param.is_require_grad() {
                self.1.push(param.grad(&self.0).expect("a gradient").reshape([-1]));
            }
        }
    }

    let mut reader = Reader(flat(module.run(call, device)).square().sum().backward(), Vec::new());
    module.visit(&mut reader);
    reader.1
}

#[test]
fn on_a_float_module_it_is_forward() {
    let device = &device("flex");
    for module in all_modules(device) {
        // A recurrent layer takes 32 time steps at a time.
        for (is_full, steps) in [(false, 1), (true, 1), (false, 3), (true, 35)] {
            let run = |is_qforward| module.run(Call { is_qforward, is_full, steps }, device);
            assert_all_close(run(true), run(false));
        }
    }
}

fn check_packed(module: Stock, device: &Device) {
    let (packed, report) = module.quantize(&recipe("uint4-g8")).unwrap();
    let (output, usage) = (packed.run(QFORWARD, device), packed.packed_usage());
    assert_eq!(usage.len(), report.weights.len());
    if !packed.is_convolution() {
        assert!(usage.values().all(|usage| usage.packed > 0 && usage.decoded == 0), "{usage:?}");
    }
    assert_all_close(output, packed.materialize().run(FORWARD, device));
}

#[test]
fn a_packed_module_gives_what_its_decoded_weights_give() {
    let device = &device("flex");
    all_modules(device).for_each(|module| check_packed(module, device));
}

#[apply(tuning_backends)]
fn attention_and_an_lstm_run_packed_on_each_backend(backend: &str) {
    let device = &device(backend);
    for module in modules(false, device) {
        if matches!(module, Stock::Attention(_) | Stock::Lstm(_)) {
            check_packed(module, device);
        }
    }
}

#[test]
fn a_prepared_module_gets_the_gradients_of_forward() {
    let device = &device("flex").autodiff();
    for module in all_modules(device) {
        let prepared = module.prepare_qat(&recipe("uint4-g8")).unwrap();
        let [actual, expected] =
            [QFORWARD, FORWARD].map(|call| Tensor::cat(gradients(&prepared, call, device), 0));
        assert_close(actual, expected);
    }
}

#[test]
fn each_dropout_works_in_training_alone() {
    let device = &device("flex").autodiff();
    let half = || DropoutConfig::new(0.5).init();
    let all = modules(false, device);
    let [
        Stock::Attention(attention),
        _,
        Stock::Encoder(encoder),
        Stock::Decoder(decoder),
        Stock::FeedForward(feed_forward),
        ..,
    ] = &all[..]
    else {
        panic!("the modules' order")
    };
    let (mut attention, mut encoder, mut decoder, mut feed_forward) =
        (attention.clone(), encoder.clone(), decoder.clone(), feed_forward.clone());
    (attention.dropout, feed_forward.dropout) = (half(), half());
    (encoder.layers[0].dropout, decoder.layers[0].dropout) = (half(), half());
    let cross = CrossAttentionConfig::new(WIDTH, HIDDEN, 2, 1, 4).with_dropout(0.5).init(device);
    for module in [
        Stock::Attention(attention),
        Stock::Cross(cross),
        Stock::Encoder(encoder),
        Stock::Decoder(decoder),
        Stock::FeedForward(feed_forward),
    ] {
        let run = |module: &Stock, device: &Device| values(flat(module.run(QFORWARD, device)));
        assert_ne!(run(&module, device), run(&module, device), "{}", module.name());
        let (module, device) = (module.valid(), &device.clone().without_autodiff());
        assert_all_close(module.run(QFORWARD, device), module.run(FORWARD, device));
    }
}

#[test]
fn an_empty_sequence_keeps_the_state() {
    let device = &device("flex");
    let lstm = LstmConfig::new(WIDTH, HIDDEN, true).init(device);
    let (_, before) = lstm.qforward(random(0, [2, 3, WIDTH], device), None);
    let (output, after) = lstm.qforward(Tensor::zeros([2, 0, WIDTH], device), Some(before.clone()));
    assert_eq!(output.dims(), [2, 0, HIDDEN]);
    assert_eq!(values(after.cell), values(before.cell));
}

#[test]
#[should_panic(expected = "key")]
fn keys_of_another_batch_are_refused_as_by_forward() {
    let device = &device("flex");
    let [query, key] = [2, 1].map(|batch| random(0, [batch, 3, WIDTH], device));
    MultiHeadAttentionConfig::new(WIDTH, 2).init(device).qforward(MhaInput::new(
        query,
        key.clone(),
        key,
    ));
}
