//! Draining Burn's fusion queue, and watching what one thread adds to it.

use std::sync::{Arc, Mutex, PoisonError};

use burn_cubecl::{CubeDevice, fusion::FusionCubeRuntime};
use burn_fusion::{
    client::GlobalFusionClient,
    custom::StreamId,
    observer::{BlockOperations, FusionObservation, FusionObserver},
};
use burn_ir::OperationIr;

/// Hands this thread's queued operations to the device, without waiting for them to run.
pub(crate) fn drain(device: &CubeDevice) {
    GlobalFusionClient::<FusionCubeRuntime>::load(device).sync(|| ());
}

struct Observer<T, F> {
    stream: StreamId,
    notes: Mutex<T>,
    note: F,
}

impl<T: Send, F: Fn(&mut T, &OperationIr) + Send + Sync> FusionObserver for Observer<T, F> {
    fn registered(&self, operation: &OperationIr) {
        if StreamId::current() == self.stream {
            (self.note)(&mut self.notes.lock().unwrap_or_else(PoisonError::into_inner), operation);
        }
    }

    fn block_starts(&self, _: BlockOperations<'_>) {}

    fn block_ran(&self) {}
}

/// Runs `pass`, and returns its output with what `note` made of each operation that it queued.
pub(crate) fn observe<O, T: Default + Send + 'static>(
    device: &CubeDevice,
    pass: impl FnOnce() -> O,
    note: impl Fn(&mut T, &OperationIr) + Send + Sync + 'static,
) -> (O, T) {
    let observer =
        Arc::new(Observer { stream: StreamId::current(), notes: Mutex::default(), note });
    drain(device);
    let observation = FusionObservation::new(observer.clone());
    let output = pass();
    drain(device);
    drop(observation);
    let mut notes = observer.notes.lock().unwrap_or_else(PoisonError::into_inner);
    (output, std::mem::take(&mut *notes))
}
