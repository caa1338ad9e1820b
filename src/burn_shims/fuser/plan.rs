//! Runs a matched sequence of operations from the packed weight.
//!
//! Burn reuses a plan for every sequence of the same form, so its tensor ids are relative ones.

use burn::tensor::DType;
use burn_cubecl::{
    CubeBackend, CubeDevice,
    fusion::{CubeFusionHandle, FallbackOperation, FusedOperation},
    tensor::CubeTensor,
};
use burn_fusion::stream::{Context, ScalarId};
use burn_ir::{ScalarIr, TensorId, TensorIr, TensorStatus};
use cubequant::Layout;
use serde::{Deserialize, Serialize};

use crate::burn_shims::weight_registry::RegisteredWeight;

/// The operations that replace a decoding. `weight` is the codes and the qparams.
pub(crate) trait PackedKernels {
    fn matmul(input: CubeTensor, weight: [CubeTensor; 2], layout: Layout) -> CubeTensor;
    fn gather(
        weight: [CubeTensor; 2],
        indices: CubeTensor,
        layout: Layout,
        dtype: DType,
    ) -> CubeTensor;
}

/// What becomes of one queued operation.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Action {
    /// It makes, views or drops the decoded weight.
    Skip,
    /// It does not touch the weight, and runs as it is.
    Unrelated,
    Matmul {
        input: TensorId,
        output: TensorId,
    },
    Gather {
        indices: TensorId,
        output: TensorId,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Plan {
    pub codes: TensorId,
    pub params: TensorId,
    /// The scalar that holds the weight's token.
    pub token: u64,
    pub actions: Vec<Action>,
}

/// Leaves the tensor in place: Burn frees a plan's inputs after it.
fn read(context: &mut Context<CubeFusionHandle>, id: TensorId) -> CubeTensor {
    let tensor = TensorIr { status: TensorStatus::ReadOnly, ..context.tensors[&id].clone() };
    context.handles.get_float_tensor::<CubeBackend>(&tensor)
}

impl FusedOperation for Plan {
    const NAME: &'static str = "cubequant";
    type State = Self;

    fn num_ops_fused(&self) -> usize {
        self.actions.len()
    }

    fn run(
        &mut self,
        context: &mut Context<CubeFusionHandle>,
        fallback: &dyn Fn(usize) -> Box<dyn FallbackOperation>,
    ) {
        let registered = match context.scalars[&ScalarId { value: self.token }] {
            ScalarIr::UInt(token) => RegisteredWeight::find(token),
            _ => None,
        };
        let Some(registered) = registered else {
            return (0..self.actions.len()).for_each(|index| fallback(index).run(context));
        };
        let weight = [self.codes, self.params].map(|id| read(context, id));
        for (index, &action) in self.actions.iter().enumerate() {
            let (output, result) = match action {
                Action::Skip => continue,
                Action::Unrelated => {
                    fallback(index).run(context);
                    continue;
                }
                Action::Matmul { input, output } => {
                    let (input, layout) = (read(context, input), registered.layout.clone());
                    (output, CubeBackend::matmul(input, weight.clone(), layout))
                }
                Action::Gather { indices, output } => {
                    let (indices, layout) = (read(context, indices), registered.layout.clone());
                    let dtype = context.tensors[&output].dtype;
                    (output, CubeBackend::gather(weight.clone(), indices, layout, dtype))
                }
            };
            context.handles.register_handle(context.tensors[&output].id, result.into());
            registered.count_packed();
        }
    }

    fn to_state(&self) -> Self {
        self.clone()
    }

    fn from_state(_: &CubeDevice, state: Self) -> Self {
        state
    }
}
