//! Makes stock layers run from packed weights, on the backends that queue their operations.
//!
//! Reading a packed weight queues its decoding. If all that then happens to the result is a matmul
//! or a lookup of rows, the fuser runs the packed kernel in their place and nothing is decoded.

mod matcher;
mod plan;

use std::sync::OnceLock;

use burn::backend::{BackendTensor, DispatchTensor, DispatchTensorKind};
use burn_cubecl::{
    CubeDevice,
    fusion::{CubeFuser, OptimizationProvider, RegistryError, register},
};

pub(crate) use self::plan::PackedKernels;
use crate::{Error, Result};

struct Provider;

impl OptimizationProvider for Provider {
    type Operation = plan::Plan;

    fn fuser(&self, _: &CubeDevice) -> CubeFuser {
        CubeFuser::new(matcher::Matcher::default())
    }
}

// Burn takes new fusers only before its first operation, which is long before a model is quantized.
// In a browser `register_fuser` does this, which `BackendKind::device_async` calls.
#[cfg(not(target_family = "wasm"))]
ctor::declarative::ctor! {
    #[ctor]
    fn register_before_main() {
        _ = ensure_registered();
    }
}

/// Fails only where nothing runs before `main`, and a tensor operation came first.
pub(crate) fn ensure_registered() -> Result<()> {
    static REGISTERED: OnceLock<Result<(), RegistryError>> = OnceLock::new();
    REGISTERED.get_or_init(|| register(Provider)).clone().map_err(|error| Error::Unavailable {
        backend: "fusion".into(),
        reason: format!(
            "stock layers could not be given the packed kernels; \
             call `register_fuser` before the first tensor operation: {error}"
        ),
    })
}

/// Hands the operations that are queued on a tensor's device to that device, without waiting for it.
///
/// A fuser sees the queue only from its start, so a weight's decoding has to come first in it.
pub(crate) fn drain(words: &DispatchTensor) {
    if let DispatchTensorKind::Cube(BackendTensor::Int(words)) = &words.kind {
        super::capture_mode::relax(words.client.device());
        words.client.sync(|| ());
    }
}
