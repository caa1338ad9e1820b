//! Seeing whether a forward pass reads memory that another thread allocated.
//!
//! On CUDA, CubeCL follows each such read with an event for a stream of its own. That would break
//! a recording, and leak the memory.

use std::{
    collections::HashSet,
    sync::{Arc, OnceLock},
};

use burn_cubecl::{CubeDevice, fusion::FusionCubeRuntime};
use burn_fusion::{
    ExecutionError, FusionHandle,
    client::GlobalFusionClient,
    custom::{Operation, StreamId},
};
use burn_ir::{CustomOpIr, HandleContainer, OperationIr, TensorId};

use super::fusion_queue::{drain, observe};

#[derive(Debug, Default)]
struct Tensors {
    made: HashSet<TensorId>,
    /// Those that the pass read and did not make.
    given: HashSet<TensorId>,
}

/// Only a queued operation can see a tensor's buffer by its id.
#[derive(Debug)]
struct FindOwners {
    tensors: Tensors,
    stream: StreamId,
    are_all_local: Arc<OnceLock<bool>>,
}

impl Operation<FusionCubeRuntime> for FindOwners {
    fn execute(
        &self,
        handles: &mut HandleContainer<FusionHandle<FusionCubeRuntime>>,
    ) -> Result<(), ExecutionError> {
        let Tensors { made, given } = &self.tensors;
        // A buffer that is written in place, as a cache is, lives on under a new id.
        let mut buffers = given.union(made).filter_map(|id| handles.get_handle_ref(id));
        _ = self.are_all_local.set(buffers.all(|buffer| buffer.handle.stream == self.stream));
        Ok(())
    }
}

/// Runs `pass`, and tells whether this thread allocated all that it read.
pub(crate) fn reads_only_local<O>(device: &CubeDevice, pass: impl FnOnce() -> O) -> (O, bool) {
    let client = GlobalFusionClient::<FusionCubeRuntime>::load(device);
    let (stream, first_id) = (StreamId::current(), client.create_empty_handle());
    let (output, tensors) = observe(device, pass, |tensors: &mut Tensors, operation| {
        if !matches!(operation, OperationIr::Drop(_)) {
            let inputs = operation.inputs().map(|input| input.id);
            tensors.given.extend(inputs.filter(|id| !tensors.made.contains(id)));
            tensors.made.extend(operation.outputs().map(|output| output.id));
        }
    });
    // Burn makes a view with a new id for each use of another thread's tensor, by no operation.
    let has_views = tensors.given.iter().any(|&id| id > first_id);
    let are_all_local = Arc::new(OnceLock::new());
    let question = OperationIr::Custom(CustomOpIr::new("find_owners", &[], &[]));
    client.register(
        stream,
        question,
        FindOwners { tensors, stream, are_all_local: are_all_local.clone() },
    );
    drain(device);
    (output, !has_views && are_all_local.get() == Some(&true))
}
