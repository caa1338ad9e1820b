//! The cache gives what attending to the whole text gives, and refuses what does not fit.

use burn::{nn::Linear, prelude::*};
use burn_cubequant::{
    Attention, Error, KvCacheConfig, KvStep, Replay, Rotary, RotaryPairs, cubequant,
};
use rstest_reuse::apply;

use super::{Decoder, HEAD, Stock, batch, text};
use crate::common::{assert_close, backends, device, random, scheme, values};

#[apply(backends)]
fn a_batch_of_unequal_texts_in_chunks_gives_each_whole_text_s_logits(backend: &str) {
    let device = &device(backend);
    let model = Decoder::new(16, device);
    let mut cache = Decoder::cache(16).with_sequences(2).init(device).unwrap();
    let texts = [text(16, 0), text(7, 3)];
    let expected = texts.each_ref().map(|text| Stock::textbook(text));
    for counts in [[5, 2], [5, 0], [1, 5], [5, 0]] {
        let starts = cache.lengths().to_vec();
        let mut tokens = [[0; 5]; 2];
        for (sequence, row) in tokens.iter_mut().enumerate() {
            row[..counts[sequence]]
                .copy_from_slice(&texts[sequence][starts[sequence]..][..counts[sequence]]);
        }
        let step = cache.advance_each(&counts).unwrap();
        let logits = model.logits((batch(tokens.as_flattened(), 2, device), step)).unwrap();
        for sequence in (0..2).filter(|&sequence| counts[sequence] > 0) {
            let actual = logits.clone().slice(s![sequence, ..counts[sequence]]).squeeze_dim::<2>(0);
            assert_close(
                actual,
                expected[sequence].clone().narrow(0, starts[sequence], counts[sequence]),
            );
        }
    }
    assert_eq!(cache.lengths(), [16, 7]);
}

#[apply(backends)]
fn a_full_cache_is_an_error_that_loses_nothing(backend: &str) {
    let device = &device(backend);
    let (model, text) = (Decoder::new(6, device), text(6, 1));
    let mut cache = Decoder::cache(6).init(device).unwrap();
    model.logits((batch(&text[..5], 1, device), cache.advance(5).unwrap())).unwrap();
    for count in [2, usize::MAX] {
        let error = cache.advance(count).unwrap_err();
        assert!(
            matches!(error, Error::CacheFull { sequence: 0, capacity: 6, length: 5, tokens, .. } if tokens == count)
        );
    }
    // Another token first takes the last place, and is then taken back.
    model.logits((batch(&[9], 1, device), cache.advance(1).unwrap())).unwrap();
    cache.truncate(0, 5).unwrap();
    let logits = model.logits((batch(&text[5..], 1, device), cache.advance(1).unwrap())).unwrap();
    assert_close(logits.squeeze_dim::<2>(0), Stock::textbook(&text).narrow(0, 5, 1));
}

#[apply(backends)]
fn equal_scores_give_the_mean_of_the_values_in_the_window(backend: &str) {
    let device = &device(backend);
    let mut cache = KvCacheConfig::new(1, 1, 8, 4).init(device).unwrap();
    let step = cache.advance(4).unwrap();
    assert_eq!(step.positions().try_into_vec_as::<i32>().unwrap(), [0, 1, 2, 3]);
    let given = Tensor::<1>::from_floats([1.0, 3.0, 7.0, 15.0], device).reshape([1, 4, 1]);
    let attention = Attention::new().with_scale(0.0).with_window(2);
    let mixed = step.attend(0, given.repeat_dim(2, 24), &attention).unwrap();
    assert_close(
        mixed.slice(s![.., .., 0]).flatten::<1>(0, 2),
        Tensor::from_floats([1.0, 2.0, 5.0, 11.0], device),
    );
}

#[test]
fn a_cache_takes_the_bits_of_its_schemes() {
    let config = KvCacheConfig::new(3, 2, 64, 32);
    let bits = |config: KvCacheConfig| {
        8.0 * config.init(&device("flex")).unwrap().bytes() as f64 / f64::from(2 * 3 * 2 * 64 * 32)
    };
    assert_eq!(bits(config.clone()), 16.0);
    assert_eq!(bits(config.clone().with_scheme(scheme("q8_0"))), 8.5);
    assert_eq!(bits(config.with_schemes(scheme("q5_0"), scheme("int3-g32"))), 4.5);
}

#[apply(backends)]
fn bad_input_is_named_and_stores_nothing(backend: &str) {
    use cubequant::Error::{Length, OutOfRange, Shape, TooLarge};
    let device = &device(backend);
    let mut cache = Decoder::cache(8).init(device).unwrap();
    assert!(matches!(cache.advance(0), Err(Error::Setting { .. })));
    assert!(matches!(cache.advance_each(&[1, 1]), Err(Error::Kernel(Length { .. }))));
    assert!(matches!(cache.truncate(1, 0), Err(Error::Kernel(OutOfRange { .. }))));
    assert!(matches!(Decoder::cache(1 << 40).init(device), Err(Error::Kernel(TooLarge { .. }))));

    let (step, plain) = (cache.advance(2).unwrap(), Attention::new());
    let attend = |layer, shape, attention: &Attention<'_>| {
        step.attend(layer, random(0, shape, device), attention)
    };
    let (good, rotary) = ([1, 2, 4 * HEAD], |dims, capacity| {
        Rotary::new(dims, 1e4, RotaryPairs::Halves, capacity, device)
    });
    let first = values(attend(0, good, &plain).unwrap());
    for shape in [[1, 3, 4 * HEAD], [2, 2, 4 * HEAD], [1, 2, 2 * HEAD], [1, 2, 4 * HEAD + 1]] {
        assert!(matches!(attend(0, shape, &plain), Err(Error::Kernel(Shape { .. }))), "{shape:?}");
    }
    assert!(matches!(attend(2, good, &plain), Err(Error::Kernel(OutOfRange { .. }))));
    for unsuited in [rotary(2 * HEAD, 8), rotary(HEAD, 7)] {
        let result = attend(0, good, &plain.with_rotary(&unsuited.unwrap()));
        assert!(matches!(result, Err(Error::Kernel(Shape { tensor: "rotary table", .. }))));
    }
    assert!(matches!(rotary(12, 8), Err(Error::Setting { .. })));
    for options in [plain.with_window(0), plain.with_scale(f32::NAN)] {
        assert!(matches!(attend(0, good, &options), Err(Error::Setting { .. })));
    }
    let tracked = random(0, good, &device.clone().autodiff()).require_grad();
    assert!(matches!(step.attend(0, tracked, &plain), Err(Error::Setting { .. })));
    assert_eq!(values(attend(0, good, &plain).unwrap()), first);
}

#[apply(backends)]
fn a_void_or_a_missed_step_is_refused_and_shows_no_earlier_text(backend: &str) {
    let device = &device(backend);
    let mut cache = KvCacheConfig::new(1, 1, 8, 4).init(device).unwrap();
    let attend = |_: &Linear, (x, step): (Tensor<3>, KvStep)| step.attend(0, x, &Attention::new());
    let mut replay = Replay::new(super::linear(1, 1, device), attend);
    let mut run = |step, value: f32| replay.run((Tensor::full([1, 1, 24], value, device), step));
    (0..3).for_each(|_| _ = run(cache.advance(1).unwrap(), 7.0).unwrap());

    let void = cache.advance(1).unwrap();
    cache.clear();
    assert!(run(void, 7.0).unwrap_err().to_string().contains("`clear`"));

    let _missed = cache.advance(3).unwrap();
    let error = run(cache.advance(1).unwrap(), 0.0).unwrap_err().to_string();
    assert!(error.contains("position 3") && error.contains("has 0 tokens"), "{error}");

    cache.truncate(0, 0).unwrap();
    for _ in 0..2 {
        assert_eq!(values(run(cache.advance(1).unwrap(), 0.0).unwrap()), [0.0; 8]);
    }
}
