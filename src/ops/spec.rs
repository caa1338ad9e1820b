//! The shapes and types of outputs, which Burn's fusion queue needs before an operation runs.

use burn::tensor::DType;
pub(super) use burn_fusion::custom::TensorSpec;

pub(super) fn words(count: usize) -> TensorSpec {
    TensorSpec::new([count.max(1)].into(), DType::I32)
}

pub(super) fn floats(layout: &cubequant::Layout) -> TensorSpec {
    TensorSpec::new([layout.param_floats().expect(super::CHECKED)].into(), DType::F32)
}
