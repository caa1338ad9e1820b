//! Seeing whether a forward pass does something that a graph cannot repeat.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use burn_cubecl::{CubeDevice, fusion::FusionCubeRuntime};
use burn_fusion::{
    client::GlobalFusionClient,
    custom::StreamId,
    observer::{BlockOperations, FusionObservation, FusionObserver},
};
use burn_ir::{FloatOperationIr, NumericOperationIr, OperationIr};

/// Hands this thread's queued operations to the device.
pub(super) fn drain(device: &CubeDevice) {
    GlobalFusionClient::<FusionCubeRuntime>::load(device).sync(|| ());
}

struct Watcher {
    stream: StreamId,
    records_uploads: bool,
    is_repeatable: AtomicBool,
}

impl FusionObserver for Watcher {
    fn registered(&self, operation: &OperationIr) {
        let is_repeatable = match operation {
            // A graph would hold the seed.
            OperationIr::Float(_, FloatOperationIr::Random(_))
            | OperationIr::NumericInt(_, NumericOperationIr::IntRandom(_)) => false,
            OperationIr::Init(_) => self.records_uploads,
            _ => true,
        };
        if !is_repeatable && StreamId::current() == self.stream {
            self.is_repeatable.store(false, Relaxed);
        }
    }

    fn block_starts(&self, _: BlockOperations<'_>) {}

    fn block_ran(&self) {}
}

/// Runs `pass`, and tells whether a graph could stand for it.
pub(super) fn watched<O>(device: &CubeDevice, pass: impl FnOnce() -> O) -> (O, bool) {
    let records_uploads = matches!(device, CubeDevice::Cuda(_));
    let (stream, is_repeatable) = (StreamId::current(), AtomicBool::new(true));
    let watcher = Arc::new(Watcher { stream, records_uploads, is_repeatable });
    drain(device);
    let observation = FusionObservation::new(watcher.clone());
    let output = pass();
    drain(device);
    drop(observation);
    (output, watcher.is_repeatable.load(Relaxed))
}
