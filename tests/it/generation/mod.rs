//! Whole models as they generate: fused layers, the cache and replay.

mod cache;
mod fused;
mod replay;

use burn::{
    module::{ModuleMapper, Param},
    nn::{Embedding, EmbeddingConfig, Linear, LinearConfig, RmsNorm, RmsNormConfig},
    prelude::*,
    tensor::activation::{silu, softmax},
};
use burn_cubequant::{
    Activation, Attention, FusedLinear, KvCacheConfig, KvStep, Result, Rotary, RotaryPairs,
    prelude::*,
};

use crate::common::{device, random, recipe};

const WIDTH: usize = 64;
const HEAD: usize = 32;
const VOCABULARY: usize = 48;
const THETA: f64 = 100.0;

/// Gives each parameter seeded values, the same on any device.
struct Seeded(u64);

impl ModuleMapper for Seeded {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.0 += 1;
        let values = random(self.0, param.lazy_shape().dims(), &param.lazy_device());
        Param::from_tensor(if D == 1 { values * 0.5 + 1.0 } else { values * 0.25 })
    }
}

fn linear(inputs: usize, outputs: usize, device: &Device) -> Linear {
    LinearConfig::new(inputs, outputs).init(device)
}

/// Two query heads on one key head, in stock layers.
#[derive(Module, Debug)]
struct Stock {
    embedding: Embedding,
    blocks: Vec<([RmsNorm; 2], [Linear; 7])>,
}

impl Stock {
    fn packed(device: &Device) -> Self {
        let sizes = [
            (WIDTH, WIDTH),
            (WIDTH, HEAD),
            (WIDTH, HEAD),
            (WIDTH, WIDTH),
            (WIDTH, 96),
            (WIDTH, 96),
            (96, WIDTH),
        ];
        let block = |_| {
            let norms = [(); 2].map(|()| RmsNormConfig::new(WIDTH).init(device));
            (norms, sizes.map(|(inputs, outputs)| linear(inputs, outputs, device)))
        };
        let embedding = EmbeddingConfig::new(VOCABULARY, WIDTH).init(device);
        let model = Self { embedding, blocks: (0..2).map(block).collect() };
        model.map(&mut Seeded(0)).quantize(&recipe("q4_0")).unwrap().0
    }

    /// The logits of a whole text by Burn's own float operations on Flex, as `[tokens, vocabulary]`.
    fn textbook(tokens: &[i32]) -> Tensor<2> {
        let (device, count) = (&device("flex"), tokens.len());
        let model = Self::packed(device).materialize();
        let frequencies: Vec<_> =
            (0..HEAD / 2).map(|pair| THETA.powf(-2.0 * pair as f64 / HEAD as f64)).collect();
        let angles = Tensor::arange(0..count as i64, device).float().reshape([count, 1])
            * Tensor::<1>::from_floats(&frequencies[..], device).unsqueeze();
        let turn = |head: Tensor<2>| {
            let [a, b] = [0, HEAD / 2].map(|start| head.clone().narrow(1, start, HEAD / 2));
            let (cos, sin) = (angles.clone().cos(), angles.clone().sin());
            Tensor::cat(
                vec![a.clone() * cos.clone() - b.clone() * sin.clone(), a * sin + b * cos],
                1,
            )
        };
        let future = Tensor::<2>::full([count, count], -1e9, device).triu(1);
        let mut x = model.embedding.weight.val().select(0, Tensor::from_data(tokens, device));
        for ([first, second], [query, key, value, output, gate, up, down]) in &model.blocks {
            let [query, key, value] =
                [query, key, value].map(|layer| layer.forward(first.forward(x.clone())));
            let heads = query.chunk(2, 1).into_iter().map(|head| {
                let scores =
                    turn(head).matmul(turn(key.clone()).transpose()) / (HEAD as f32).sqrt();
                softmax(scores + future.clone(), 1).matmul(value.clone())
            });
            x = x + output.forward(Tensor::cat(heads.collect(), 1));
            let normed = second.forward(x.clone());
            x = x + down.forward(silu(gate.forward(normed.clone())) * up.forward(normed));
        }
        x.matmul(model.embedding.weight.val().transpose())
    }
}

#[derive(Module, Debug)]
struct Decoder {
    embedding: Embedding,
    blocks: Vec<[FusedLinear; 4]>,
    head: FusedLinear,
    rotary: Rotary,
}

impl Decoder {
    fn new(capacity: usize, device: &Device) -> Self {
        let Stock { embedding, blocks } = Stock::packed(device);
        let fuse = |([first, second], [query, key, value, output, gate, up, down]): &(
            [RmsNorm; 2],
            [Linear; 7],
        )| {
            [
                FusedLinear::new(&[query, key, value]).unwrap().with_rms_norm(first),
                FusedLinear::new(&[output]),
                FusedLinear::gated(gate, up, Activation::Silu).unwrap().with_rms_norm(second),
                FusedLinear::new(&[down]),
            ]
            .map(Result::unwrap)
        };
        Self {
            blocks: blocks.iter().map(fuse).collect(),
            head: FusedLinear::tied(&embedding),
            rotary: Rotary::new(HEAD, THETA, RotaryPairs::Halves, capacity, device).unwrap(),
            embedding,
        }
    }

    fn cache(capacity: usize) -> KvCacheConfig {
        KvCacheConfig::new(2, 1, HEAD, capacity)
    }

    fn logits(&self, (tokens, step): (Tensor<2, Int>, KvStep)) -> Result<Tensor<3>> {
        let attention = Attention::new().with_rotary(&self.rotary);
        let mut x = self.embedding.qforward(tokens);
        for (index, [projection, output, expansion, down]) in self.blocks.iter().enumerate() {
            x = output
                .forward_add(step.attend(index, projection.forward(x.clone()), &attention)?, x);
            x = down.forward_add(expansion.forward(x.clone()), x);
        }
        Ok(self.head.forward(x))
    }
}

fn text(count: usize, seed: usize) -> Vec<i32> {
    (0..count).map(|index| ((index * index + 5 * index + seed) % 47) as i32).collect()
}

fn batch(tokens: &[i32], sequences: usize, device: &Device) -> Tensor<2, Int> {
    Tensor::from_data(
        TensorData::new(tokens.to_vec(), [sequences, tokens.len() / sequences]),
        device,
    )
}
