//! Runs a matched run of operations from the packed weight.
//!
//! Burn reuses a plan for every run of the same form, so it names tensors by their place in the run.

use burn_cubecl::{
    CubeBackend, CubeDevice,
    fusion::{CubeFusionHandle, FallbackOperation, FusedOperation},
    tensor::CubeTensor,
};
use burn_fusion::stream::{Context, ScalarId};
use burn_ir::{ScalarIr, TensorId, TensorIr, TensorStatus};
use serde::{Deserialize, Serialize};

use crate::ops::{Buffers, PackedOps, Site};

/// What becomes of one queued operation.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Step {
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
    /// The scalar that holds the site's token.
    pub token: u64,
    pub steps: Vec<Step>,
}

/// Leaves the tensor in place: Burn frees a run's inputs after it.
fn read(context: &mut Context<CubeFusionHandle>, id: TensorId) -> CubeTensor {
    let tensor = TensorIr { status: TensorStatus::ReadOnly, ..context.tensors[&id].clone() };
    context.handles.get_float_tensor::<CubeBackend>(&tensor)
}

impl FusedOperation for Plan {
    const NAME: &'static str = "cubequant";
    type State = Self;

    fn num_ops_fused(&self) -> usize {
        self.steps.len()
    }

    fn run(
        &mut self,
        context: &mut Context<CubeFusionHandle>,
        fallback: &dyn Fn(usize) -> Box<dyn FallbackOperation>,
    ) {
        let site = match context.scalars[&ScalarId { value: self.token }] {
            ScalarIr::UInt(token) => Site::find(token),
            _ => None,
        };
        let Some(site) = site else {
            return (0..self.steps.len()).for_each(|index| fallback(index).run(context));
        };
        let weight: Buffers<CubeBackend> =
            Buffers { codes: read(context, self.codes), params: read(context, self.params) };
        for (index, &step) in self.steps.iter().enumerate() {
            let (output, result) = match step {
                Step::Skip => continue,
                Step::Unrelated => {
                    fallback(index).run(context);
                    continue;
                }
                Step::Matmul { input, output } => {
                    let (input, layout) = (read(context, input), site.layout.clone());
                    (output, CubeBackend::packed_matmul(input, weight.clone(), layout))
                }
                Step::Gather { indices, output } => {
                    let (indices, layout) = (read(context, indices), site.layout.clone());
                    let dtype = context.tensors[&output].dtype;
                    (output, CubeBackend::packed_gather(weight.clone(), indices, layout, dtype))
                }
            };
            context.handles.register_handle(context.tensors[&output].id, result.into());
            site.count_packed();
        }
    }

    fn to_state(&self) -> Self {
        self.clone()
    }

    fn from_state(_: &CubeDevice, state: Self) -> Self {
        state
    }
}
