//! A queued tensor that holds an error in the place of a buffer.
//!
//! Burn passes such an error on to every tensor that is computed from it, and counts how many
//! operations it has passed through: its depth.

use std::sync::{Arc, OnceLock};

use burn::tensor::{DType, Shape};
use burn_cubecl::{CubeDevice, fusion::FusionCubeRuntime};
use burn_fusion::{
    ExecutionError, FusionHandle, FusionTensor,
    client::GlobalFusionClient,
    custom::{Operation, StreamId},
};
use burn_ir::{
    CustomOpIr, HandleContainer, OperationIr, OperationOutput, TensorError, TensorId, TensorIr,
};

use super::Base;

type Queued = FusionTensor<FusionCubeRuntime>;
type Handles = HandleContainer<FusionHandle<FusionCubeRuntime>>;

#[derive(Debug, Default)]
pub(super) struct Made {
    tensors: Vec<(TensorId, TensorError)>,
    /// Each device that one was moved to, with its depth there, as a move counts as an operation.
    moves: Vec<(CubeDevice, u32)>,
}

impl Made {
    pub fn add(&mut self, name: &str, shape: Shape, dtype: DType, device: &CubeDevice) -> Queued {
        let error = TensorError::new(ExecutionError::with_context(format!(
            "weight `{name}` is packed, so on this backend only its layer can read it; to visit, map \
             or tie its values, `materialize` the model first, to move it, call `move_to`, and to \
             freeze it, call the layer's `no_grad` and not the parameter's `set_require_grad`"
        )));
        let client = GlobalFusionClient::<FusionCubeRuntime>::load(device);
        let id = client.create_empty_handle();
        self.tensors.push((id, error.clone()));
        let custom = CustomOpIr::new("placeholder", &[], &[TensorIr::uninit(id, shape, dtype)]);
        client.register(StreamId::current(), OperationIr::Custom(custom), Fail(id, error)).output()
    }

    pub fn note_move(&mut self, device: &CubeDevice, moves: u32) {
        let arrival = (device.clone(), moves);
        if !self.moves.contains(&arrival) {
            self.moves.push(arrival);
        }
    }

    pub fn inspect(&self, tensor: &Queued) -> Base {
        // Another thread or device knows it by another id, and has to ask.
        if self.tensors.iter().any(|(id, _)| *id == tensor.id) {
            return Base::Placeholder;
        }
        let Some(error) = error_of(tensor) else { return Base::Values };
        let arrival = (tensor.client.device().clone(), error.depth());
        let is_only_moved = error.depth() == 0 || self.moves.contains(&arrival);
        if is_only_moved && self.tensors.iter().any(|(_, root)| root.same_root(&error)) {
            return Base::Placeholder;
        }
        Base::Unreadable(error.root().into())
    }
}

fn error_of(tensor: &Queued) -> Option<TensorError> {
    let (client, found) = (&tensor.client, Arc::new(OnceLock::new()));
    // An operation with this tensor as its input would be skipped for the error. With no input it
    // is not ordered after the others, so the queue is drained first.
    client.sync(|| ());
    let custom = OperationIr::Custom(CustomOpIr::new("find_error", &[], &[]));
    client.register(StreamId::current(), custom, FindError(tensor.id, found.clone()));
    client.sync(|| ());
    found.get().cloned()
}

#[derive(Debug)]
struct Fail(TensorId, TensorError);

impl Operation<FusionCubeRuntime> for Fail {
    fn execute(&self, handles: &mut Handles) -> Result<(), ExecutionError> {
        handles.set_error(self.0, self.1.clone());
        Ok(())
    }
}

#[derive(Debug)]
struct FindError(TensorId, Arc<OnceLock<TensorError>>);

impl Operation<FusionCubeRuntime> for FindError {
    fn execute(&self, handles: &mut Handles) -> Result<(), ExecutionError> {
        if let Some(error) = handles.error(&self.0) {
            self.1.get_or_init(|| error.clone());
        }
        Ok(())
    }
}
