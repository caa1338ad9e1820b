//! Llama-shaped models with random weights, for timing.

use anyhow::Result;
use burn::{
    module::{ModuleMapper, Param},
    prelude::*,
    tensor::{DType, Distribution},
};
use burn_cubequant::llm::{Config, Model};

/// SmolLM2-135M's shape.
pub fn smollm2_135m() -> Result<Config> {
    Ok(Config::from_json(
        r#"{
            "model_type": "llama", "vocab_size": 49152, "hidden_size": 576,
            "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9,
            "num_key_value_heads": 3, "max_position_embeddings": 1048576, "rms_norm_eps": 1e-5,
            "rope_theta": 5e5, "tie_word_embeddings": true
        }"#,
    )?)
}

/// Llama 3 8B's.
pub fn llama3_8b() -> Result<Config> {
    Ok(Config::from_json(
        r#"{
            "model_type": "llama", "vocab_size": 128256, "hidden_size": 4096,
            "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
            "num_key_value_heads": 8, "max_position_embeddings": 1048576, "rms_norm_eps": 1e-5,
            "rope_theta": 5e5
        }"#,
    )?)
}

pub fn random(config: &Config, context: usize, device: &Device, dtype: DType) -> Result<Model> {
    let model = Model::new(config, context, device, dtype)?;
    Ok(model.map(&mut Randomizer { dtype, is_linear: false }))
}

/// Fills a model in the layout that a checkpoint gives: a `Linear` has a row for each output.
struct Randomizer {
    dtype: DType,
    is_linear: bool,
}

impl ModuleMapper for Randomizer {
    fn enter_module(&mut self, _: &str, container: &str) {
        self.is_linear = container == "Struct:Linear";
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (mut shape, device) = (param.lazy_shape().dims(), &param.lazy_device());
        let normal = Distribution::Normal(if D == 1 { 1.0 } else { 0.0 }, 0.02);
        let random = |shape: [usize; D]| Tensor::<D>::random(shape, normal, (device, self.dtype));
        if !self.is_linear {
            return Param::from_tensor(random(shape));
        }
        shape.reverse();
        Param::from_tensor(random(shape).transpose())
    }
}
