//! The sampler draws with the probabilities that its options leave.

use burn_cubequant::llm::{Sampler, Sampling};
use serde_json::json;

use super::*;

const OFF: Sampling =
    Sampling { repetition_penalty: 1.0, temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0 };

#[test]
fn each_option_leaves_its_distribution() {
    const DRAWS: usize = 4000;
    let logits = [0.2f32, 0.4, 0.1, 0.3].map(f32::ln);
    for (sampling, weights) in [
        (OFF, [2., 4., 1., 3.]),
        (Sampling { temperature: 0.0, ..OFF }, [0., 1., 0., 0.]),
        (Sampling { temperature: 0.5, ..OFF }, [4., 16., 1., 9.]),
        (Sampling { top_k: 3, ..OFF }, [2., 4., 0., 3.]),
        (Sampling { top_p: 0.6, ..OFF }, [0., 4., 0., 3.]),
        (Sampling { top_p: 0.0, ..OFF }, [0., 1., 0., 0.]),
        (Sampling { min_p: 0.4, ..OFF }, [2., 4., 0., 3.]),
        // The second token's logit is doubled, once, which squares its probability.
        (Sampling { repetition_penalty: 2.0, ..OFF }, [2., 1.6, 1., 3.]),
    ] {
        let (mut sampler, mut shares) = (Sampler::new(sampling, 1).unwrap(), [0f32; 4]);
        for _ in 0..DRAWS {
            shares[sampler.choose(&logits, &[1, 1, 99]).unwrap() as usize] += 1.0 / DRAWS as f32;
        }
        let expected = weights.map(|weight| weight / weights.iter().sum::<f32>());
        assert_within(0.03, &shares, &expected, &format!("{sampling:?}"));
        assert_eq!(shares.map(|share| share == 0.0), weights.map(|weight| weight == 0.0));
    }
}

#[test]
fn bad_options_and_logits_are_refused() {
    assert_says(Sampler::new(Sampling { temperature: f32::NAN, ..OFF }, 0), "temperature");
    assert_says(Sampler::new(Sampling { top_p: 1.5, ..OFF }, 0), "top-p");
    for logits in [&[][..], &[1.0, -f32::NAN], &[f32::INFINITY, 0.0], &[f32::NEG_INFINITY]] {
        assert_says(Sampler::new(OFF, 0).unwrap().choose(logits, &[]), "finite");
    }
}

#[test]
fn a_model_has_its_own_defaults() {
    let settings = json!({ "do_sample": true, "temperature": 0.6, "top_k": 20 });
    let folder = edited("llama", "generation_config.json", settings);
    let own = Sampling { temperature: 0.6, top_k: 20, ..Sampling::default() };
    assert_eq!(Pretrained::open(folder.path()).unwrap().sampling().unwrap(), own);
}
