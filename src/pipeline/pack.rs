//! Carries out a plan, one parameter at a time.

use std::collections::HashMap;

use burn::{module::Module, tensor::Device};

use super::plan::Plan;
use crate::{
    Rejected, Report, Result,
    burn_shims::state_access::edit_all,
    layer::{Edited, Editor, PackedWeight, as_matrix, edit_layers, with_placeholder},
    quantizer::Quantizer,
};

/// Packs each fake-quantized weight, and fixes its activation quantizers for good.
pub(crate) fn pack<M: Module>(model: M, plan: Plan) -> Result<(M, Report), Rejected<M>> {
    let mut packer = Packer { plan, packed: HashMap::new() };
    let model = edit_layers(model, &mut packer)?;
    model.devices().iter().for_each(Device::memory_cleanup);
    Ok((model, packer.plan.report))
}

pub(super) fn settled<M: Module>(module: M) -> M {
    edit_all(module, |_, quantizer: &mut Quantizer| quantizer.settle())
}

struct Packer {
    plan: Plan,
    /// By the row of the report, once its first holder has been met.
    packed: HashMap<usize, PackedWeight>,
}

impl Editor for Packer {
    fn edit<const D: usize>(&mut self, Edited { name, param, state }: Edited<'_, D>) -> Result<()> {
        let Some(holder) = self.plan.holders.get(name) else { return Ok(()) };
        for quantizer in [&mut state.parts.input, &mut state.parts.output] {
            *quantizer = settled(quantizer.take());
        }
        if let Some(fake_quant) = state.parts.faked.take() {
            if !self.packed.contains_key(&holder.row) {
                let shape = state.role.matrix_shape(&param.dims());
                let matrix = as_matrix(param.val().without_autodiff(), shape, holder.swapped);
                let weight = PackedWeight::new(fake_quant.quantize(matrix.clone())?);
                self.plan.report.weights[holder.row].finish(weight.relative_error(matrix)?, 0);
                self.packed.insert(holder.row, weight);
            }
            state.parts.packed = Some(self.packed[&holder.row].clone());
        }
        // A recipe's steps may have packed it already.
        if let Some(weight) = &state.parts.packed {
            *param = with_placeholder(name, param.clone(), weight, holder.swapped);
        }
        Ok(())
    }
}
