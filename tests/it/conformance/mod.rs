//! Runs the vectors of `tests/conformance`, or of the folder that `CUBEQUANT_VECTORS` names.

mod formats;
mod gguf;
mod integers;
mod training;
mod vectors;

use std::io::Write;

use burn::tensor::Device;
use rstest_reuse::apply;

use self::vectors::{Case, Outputs, load};
use crate::common::{backends, device};

/// Operations that have vectors and no implementation yet.
const TO_DO: &[&str] = &[];

fn runner(op: &str) -> fn(&Case, &Device) -> Outputs {
    match op {
        "affine/quantize_linear" => integers::quantize_linear,
        "affine/dynamic" => integers::dynamic,
        "fake_quant/fixed" => integers::fake_quant,
        "fake_quant/learnable" => training::learnable,
        "qparams/histogram" => training::histogram,
        "qparams/moving_average" => training::moving_average,
        "ggml/blocks" => formats::ggml_blocks,
        "ggml/gguf" => gguf::read,
        "minifloat/decode" => formats::decode,
        "minifloat/encode" => formats::encode,
        "minifloat/mx" => formats::mx,
        "minifloat/nvfp4" => formats::nvfp4,
        "nf4/blockwise" => formats::nf4,
        "qparams/min_max" => integers::min_max,
        "qparams/group" => integers::group,
        _ => panic!("the vectors have an op `{op}` that is neither run nor on the to-do list"),
    }
}

#[apply(backends)]
fn the_vectors_pass(backend: &str) {
    let device = &device(backend);
    let (to_do, cases): (Vec<_>, Vec<_>) =
        load().into_iter().partition(|case| TO_DO.contains(&&*case.op()));
    let failures: Vec<_> =
        cases.iter().filter_map(|case| case.mismatch(&runner(&case.op())(case, device))).collect();
    let line = format!(
        "conformance {backend}: {} passed, {} to do\n",
        cases.len() - failures.len(),
        to_do.len()
    );
    // Not `println!`, whose output the test harness hides.
    std::io::stdout().write_all(line.as_bytes()).unwrap();
    assert!(failures.is_empty(), "{} failed:\n{}", failures.len(), failures.join("\n"));
    assert!(!cases.is_empty(), "no case ran");
}

#[test]
#[should_panic(expected = "neither run nor on the to-do list")]
fn an_unknown_op_fails() {
    runner("affine/unknown");
}
