//! Carries out a plan, one parameter at a time.

use std::collections::HashMap;

use burn::{
    module::{Module, Param},
    tensor::{DType, Device, Tensor},
};

use super::{
    Report,
    edit::{Editor, edit_layers},
    matrix::as_matrix,
    placeholder,
    plan::Plan,
    state::LayerState,
    weight::PackedWeight,
};
use crate::{Rejected, Result, algorithms::total, hook::edit_all, quantizer::Quantizer};

/// Packs each faked weight, and settles its activations' quantizers.
pub(super) fn pack<M: Module>(model: M, plan: Plan) -> Result<(M, Report), Rejected<M>> {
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
    fn edit<const D: usize>(
        &mut self,
        name: &str,
        param: &Param<Tensor<D>>,
        state: &mut LayerState,
    ) -> Result<Param<Tensor<D>>> {
        let Some(holder) = self.plan.holders.get(name) else { return Ok(param.clone()) };
        for quantizer in [&mut state.parts.input, &mut state.parts.output] {
            *quantizer = settled(quantizer.take());
        }
        if let Some(faked) = state.parts.faked.take() {
            if !self.packed.contains_key(&holder.row) {
                let matrix = as_matrix(param.val().without_autodiff(), holder.swapped);
                let weight = PackedWeight::new(faked.quantize(matrix.clone())?);
                self.plan.report.weights[holder.row].finish(relative_error(matrix, &weight)?, 0);
                self.packed.insert(holder.row, weight);
            }
            state.parts.packed = Some(self.packed[&holder.row].clone());
        }
        // A recipe's steps may have packed it already.
        let Some(weight) = &state.parts.packed else { return Ok(param.clone()) };
        Ok(placeholder::replace(name, param.clone(), weight, holder.swapped))
    }
}

/// The values decoded at a time, so that measuring needs no second copy of a large weight.
const PIECE: usize = 1 << 22;

/// Reading it back also keeps a lazy device from queueing more than one layer's work.
pub(super) fn relative_error(matrix: Tensor<2>, weight: &PackedWeight) -> Result<f64> {
    let ([rows, cols], device) = (matrix.dims(), matrix.device());
    if rows * cols == 0 {
        return Ok(0.0);
    }
    let energy = |values: Tensor<2>| total(values.square());
    let (mut noise, mut signal, height) = (0.0, 0.0, PIECE.div_ceil(cols));
    for start in (0..rows).step_by(height) {
        let end = rows.min(start + height);
        let indices = Tensor::arange(start as i64..end as i64, (&device, DType::I32));
        let original = matrix.clone().slice_dim(0, start..end).cast(DType::F32);
        noise += energy(
            weight.restored(weight.matrix.gather_as(indices, DType::F32)?, 1) - original.clone(),
        )?;
        signal += energy(original)?;
    }
    Ok(if noise == 0.0 { 0.0 } else { (noise / signal).sqrt() })
}
