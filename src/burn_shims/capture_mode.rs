//! Letting threads use a CUDA device while another records a graph.
//!
//! CubeCL records in CUDA's global mode. Any thread that waits for the device meanwhile gets an
//! error and spoils the recording, unless it has left that mode itself.

use burn_cubecl::CubeDevice;

/// Takes the calling thread out of that mode for good.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub(crate) fn relax(device: &CubeDevice) {
    #[cfg(feature = "cuda")]
    if matches!(device, CubeDevice::Cuda(_)) {
        use cudarc::driver::sys::{CUstreamCaptureMode, cuThreadExchangeStreamCaptureMode};

        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it only swaps `mode` with a setting of this thread.
        _ = unsafe { cuThreadExchangeStreamCaptureMode(&raw mut mode) };
    }
}
