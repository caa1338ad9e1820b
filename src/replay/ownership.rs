//! Seeing whether a forward pass reads memory that another thread allocated.
//!
//! On CUDA, CubeCL follows each such read with an event for a stream of its own. That would break
//! a recording, and leak the memory.

use std::{
    collections::HashSet,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use burn_cubecl::{CubeDevice, fusion::FusionCubeRuntime};
use burn_fusion::{
    ExecutionError, FusionHandle,
    client::GlobalFusionClient,
    custom::{Operation, StreamId},
    observer::{BlockOperations, FusionObservation, FusionObserver},
};
use burn_ir::{CustomOpIr, HandleContainer, OperationIr, TensorId};

use super::watch::drain;

#[derive(Debug, Default)]
struct Tensors {
    made: HashSet<TensorId>,
    /// Those that the pass read and did not make.
    given: HashSet<TensorId>,
}

#[derive(Debug)]
struct Reads {
    stream: StreamId,
    /// Tensors that are older than the pass have lower ones.
    first_id: TensorId,
    tensors: Mutex<Tensors>,
    are_all_local: AtomicBool,
}

impl FusionObserver for Reads {
    fn registered(&self, operation: &OperationIr) {
        if StreamId::current() == self.stream && !matches!(operation, OperationIr::Drop(_)) {
            let Tensors { made, given } =
                &mut *self.tensors.lock().unwrap_or_else(PoisonError::into_inner);
            given.extend(operation.inputs().map(|input| input.id).filter(|id| !made.contains(id)));
            made.extend(operation.outputs().map(|output| output.id));
        }
    }

    fn block_starts(&self, _: BlockOperations<'_>) {}

    fn block_ran(&self) {}
}

/// Only a queued operation can see a tensor's buffer by its id.
#[derive(Debug)]
struct FindOwners(Arc<Reads>);

impl Operation<FusionCubeRuntime> for FindOwners {
    fn execute(
        &self,
        handles: &mut HandleContainer<FusionHandle<FusionCubeRuntime>>,
    ) -> Result<(), ExecutionError> {
        let Reads { stream, first_id, tensors, are_all_local } = &*self.0;
        let Tensors { made, given } = &*tensors.lock().unwrap_or_else(PoisonError::into_inner);
        // Burn makes a view for each use of another thread's tensor, and no operation shows that.
        let has_views = given.iter().any(|id| id > first_id);
        // A buffer that is written in place, as a cache is, lives on under a new id.
        let mut buffers = given.union(made).filter_map(|id| handles.get_handle_ref(id));
        are_all_local.store(!has_views && buffers.all(|own| own.handle.stream == *stream), Relaxed);
        Ok(())
    }
}

/// Runs `pass`, and tells whether this thread allocated all that it read.
pub(super) fn reads_only_local<O>(device: &CubeDevice, pass: impl FnOnce() -> O) -> (O, bool) {
    let client = GlobalFusionClient::<FusionCubeRuntime>::load(device);
    let (stream, first_id) = (StreamId::current(), client.create_empty_handle());
    let reads = Arc::new(Reads {
        stream,
        first_id,
        tensors: Mutex::default(),
        are_all_local: false.into(),
    });
    let observation = FusionObservation::new(reads.clone());
    let output = pass();
    drain(device);
    drop(observation);
    let question = OperationIr::Custom(CustomOpIr::new("find_owners", &[], &[]));
    client.register(stream, question, FindOwners(reads.clone()));
    drain(device);
    (output, reads.are_all_local.load(Relaxed))
}
