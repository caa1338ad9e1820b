//! The threads that run a model on its batches.

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError},
    thread::{Builder, Scope, ScopedJoinHandle},
    time::Duration,
};

use rayon::Yield;

use crate::{Error, Result};

/// The stack size of a program's main thread.
pub(super) const STACK_BYTES: usize = 8 << 20;

pub(crate) fn cores() -> usize {
    rayon::current_num_threads()
}

pub(crate) fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    if cfg!(target_family = "wasm") {
        let reason = "calibration needs threads, which a browser lacks; load a calibrated file";
        return Err(Error::Unavailable { backend: "WebAssembly".into(), reason: reason.into() });
    }
    Ok(Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work)?)
}

/// Waits for a message, or for `None` if no sender is left. One of Rayon's workers goes on working
/// meanwhile, since the sender's own operations may be waiting for it.
pub(crate) fn receive<T>(messages: &Receiver<T>) -> Option<T> {
    loop {
        let patience = match rayon::yield_now() {
            None => return messages.recv().ok(),
            Some(Yield::Executed) => Duration::ZERO,
            Some(Yield::Idle) => Duration::from_micros(100),
        };
        match messages.recv_timeout(patience) {
            Err(RecvTimeoutError::Timeout) => {}
            received => return received.ok(),
        }
    }
}
