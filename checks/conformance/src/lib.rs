//! Runs the vectors of `tests/conformance` on a device. It never blocks, so a browser can run it too.

mod formats;
mod gguf;
mod integers;
pub mod layers;
pub mod tensors;
mod training;
mod vectors;

use burn::tensor::Device;

use self::vectors::{Case, Outputs, ReadFile, load};

#[derive(Default, serde::Serialize)]
pub struct Summary {
    pub passed: usize,
    pub failures: Vec<String>,
}

async fn outputs(case: &Case, read: ReadFile<'_>, device: &Device) -> Outputs {
    match &case.op()[..] {
        "affine/quantize_linear" => integers::quantize_linear(case, device).await,
        "affine/dynamic" => integers::dynamic(case, device).await,
        "fake_quant/fixed" => integers::fake_quant(case, device).await,
        "fake_quant/learnable" => training::learnable(case, device).await,
        "qparams/histogram" => training::histogram(case, device).await,
        "qparams/moving_average" => training::moving_average(case, device).await,
        "ggml/blocks" => formats::ggml_blocks(case, device).await,
        "ggml/gguf" => gguf::read(case, read, device).await,
        "minifloat/decode" => formats::decode(case, device).await,
        "minifloat/encode" => formats::encode(case, device).await,
        "minifloat/mx" => formats::mx(case, device).await,
        "minifloat/nvfp4" => formats::nvfp4(case, device).await,
        "nf4/blockwise" => formats::nf4(case, device).await,
        "qparams/min_max" => integers::min_max(case, device).await,
        "qparams/group" => integers::group(case, device).await,
        op => panic!("the vectors have an op `{op}` that is not run"),
    }
}

pub async fn run(read: ReadFile<'_>, device: &Device) -> Summary {
    let mut summary = Summary::default();
    for case in load(read) {
        match case.mismatch(&outputs(&case, read, device).await) {
            None => summary.passed += 1,
            Some(mismatch) => summary.failures.push(mismatch),
        }
    }
    summary
}
