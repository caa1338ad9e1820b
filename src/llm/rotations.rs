//! The rotary embedding of a whole text, in Burn's own operations, which have gradients.

use burn::{prelude::*, tensor::DType};
use cubequant::RotaryPairs;

use super::config::{Config, Rope};

#[derive(Module, Debug)]
pub(super) struct Rotations {
    /// `[position, 2, head size]`: the cosines, then the sines with the sign of their partner.
    table: Tensor<3>,
    is_adjacent: bool,
}

impl Rotations {
    pub fn new(
        rope: &Rope,
        config: &Config,
        context: usize,
        device: &Device,
        dtype: DType,
    ) -> Self {
        let (size, is_adjacent) = (config.head_size, config.pairs == RotaryPairs::Adjacent);
        let (frequencies, half) = (rope.frequencies(size, context), size / 2);
        let mut table = vec![0f32; context * 2 * size];
        for (position, row) in table.chunks_mut(2 * size).enumerate() {
            for (pair, frequency) in frequencies.iter().enumerate() {
                let (sin, cos) = (position as f64 * frequency).sin_cos();
                let [first, second] =
                    if is_adjacent { [2 * pair, 2 * pair + 1] } else { [pair, pair + half] };
                (row[first], row[second]) = (cos as f32, cos as f32);
                (row[size + first], row[size + second]) = (-sin as f32, sin as f32);
            }
        }
        let table = Tensor::from_data(TensorData::new(table, [context, 2, size]), (device, dtype));
        Self { table, is_adjacent }
    }

    /// Rotates `[batch, tokens, heads, head size]`, whose first token is at position 0.
    pub fn apply(&self, heads: Tensor<4>) -> Tensor<4> {
        let ([_, tokens, _, size], context) = (heads.dims(), self.table.dims()[0]);
        assert!(tokens <= context, "the model was made for {context} tokens, and {tokens} came");
        let [cos, sin] = [0, 1]
            .map(|part| self.table.clone().slice(s![..tokens, part]).reshape([1, tokens, 1, size]));
        heads.clone() * cos + self.partners(heads) * sin
    }

    /// Swaps the two values of each pair that rotates together.
    fn partners(&self, heads: Tensor<4>) -> Tensor<4> {
        let shape @ [batch, tokens, count, size] = heads.dims();
        let pairs = if self.is_adjacent {
            heads.reshape([batch, tokens, count * size / 2, 2])
        } else {
            heads
        };
        let swapped = Tensor::cat(pairs.chunk(2, 3).into_iter().rev().collect(), 3);
        if self.is_adjacent { swapped.reshape(shape) } else { swapped }
    }
}
