//! Follows a decoded weight through the queued operations, to see whether it need exist.

use burn_cubecl::fusion::CubeOptimization;
use burn_fusion::{FuserProperties, FuserStatus, OperationFuser};
use burn_ir::{
    BaseOperationIr, FloatOperationIr, OperationIr, ScalarIr, TensorId, TensorIr, TensorStatus,
};

use super::plan::{Action, Plan};

/// After this many operations, a decoded weight is taken to be one that the program keeps.
const MOST_OPERATIONS: usize = 32;
/// Above what any of Burn's own fusers claims.
const SCORE: u64 = 1 << 32;
/// A fuser sees ids in place of sizes, and this one always stands for 1.
const ONE: usize = 0;

/// The weight, perhaps transposed or with leading axes of size 1.
#[derive(Clone, Copy)]
struct View {
    id: TensorId,
    transposed: bool,
}

#[derive(Clone, Default)]
pub(super) struct Matcher {
    plan: Option<Plan>,
    /// The views that the program can still use. The plan is complete once there are none.
    live: Vec<View>,
    failed: bool,
}

impl Matcher {
    fn start(&mut self, operation: &OperationIr) -> Option<Plan> {
        let OperationIr::Custom(custom) = operation else { return None };
        let ("packed_weight", [codes, params], [weight], &[ScalarIr::UInt(token)]) =
            (&*custom.id, &custom.inputs[..], &custom.outputs[..], &custom.scalars[..])
        else {
            return None;
        };
        self.live.push(View { id: weight.id, transposed: false });
        Some(Plan { codes: codes.id, params: params.id, token, actions: vec![Action::Skip] })
    }

    fn view(&self, tensor: &TensorIr) -> Option<View> {
        self.live.iter().find(|view| view.id == tensor.id).copied()
    }

    /// `None` if the operation needs the weight in floats.
    fn action(&mut self, operation: &OperationIr) -> Option<Action> {
        let mut views = operation.inputs().filter_map(|input| self.view(input).zip(Some(input)));
        let Some((view, input)) = views.next() else { return Some(Action::Unrelated) };
        if views.count() > 0 {
            return None;
        }
        if input.status == TensorStatus::ReadWrite {
            self.live.retain(|live| live.id != view.id);
        }
        let rank = input.shape.len();
        match operation {
            OperationIr::Drop(_) => Some(Action::Skip),
            OperationIr::BaseFloat(BaseOperationIr::Reshape(op)) => {
                let (leading, matrix) = op.out.shape.split_last_chunk::<2>()?;
                self.live.push(View { id: op.out.id, ..view });
                let keeps =
                    leading.iter().all(|&size| size == ONE) && input.shape.ends_with(matrix);
                keeps.then_some(Action::Skip)
            }
            OperationIr::BaseFloat(BaseOperationIr::SwapDims(op)) => {
                self.live.push(View { id: op.out.id, transposed: !view.transposed });
                (op.dim1 != op.dim2 && op.dim1.min(op.dim2) == rank - 2).then_some(Action::Skip)
            }
            OperationIr::Float(_, FloatOperationIr::Matmul(op)) => {
                (op.rhs.id == view.id && view.transposed && op.lhs.dtype == op.out.dtype)
                    .then_some(Action::Matmul { input: op.lhs.id, output: op.out.id })
            }
            OperationIr::BaseFloat(BaseOperationIr::Select(op)) => {
                (rank == 2 && op.dim == 0 && !view.transposed && op.indices.dtype.size() >= 4)
                    .then_some(Action::Gather { indices: op.indices.id, output: op.out.id })
            }
            _ => None,
        }
    }

    fn is_whole(&self) -> bool {
        !self.failed && self.plan.is_some() && self.live.is_empty()
    }
}

impl OperationFuser<CubeOptimization> for Matcher {
    fn fuse(&mut self, operation: &OperationIr) {
        if matches!(self.status(), FuserStatus::Closed) {
            return;
        }
        self.plan = match self.plan.take() {
            None => self.start(operation),
            Some(plan) if plan.actions.len() >= MOST_OPERATIONS => None,
            Some(mut plan) => self.action(operation).map(|action| {
                plan.actions.push(action);
                plan
            }),
        };
        self.failed = self.plan.is_none();
    }

    fn finish(&mut self) -> CubeOptimization {
        CubeOptimization::new(self.plan.clone().expect("only a ready fuser is finished"))
    }

    fn reset(&mut self) {
        *self = Self::default();
    }

    fn status(&self) -> FuserStatus {
        if self.failed || self.is_whole() { FuserStatus::Closed } else { FuserStatus::Open }
    }

    fn properties(&self) -> FuserProperties {
        let ready = self.is_whole();
        FuserProperties { score: if ready { SCORE } else { 0 }, ready }
    }

    fn len(&self) -> usize {
        self.plan.as_ref().map_or(0, |plan| plan.actions.len())
    }

    fn clone_dyn(&self) -> Box<dyn OperationFuser<CubeOptimization>> {
        Box::new(self.clone())
    }
}
