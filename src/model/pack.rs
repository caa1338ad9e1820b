//! Carries out a plan, one parameter at a time.

use burn::{
    module::{Param, Reparameterizer},
    tensor::{DType, Tensor},
};

use super::{
    Report, placeholder,
    plan::{Holder, Plan},
    survey::as_matrix,
    weight::PackedWeight,
};
use crate::{Error, PackedTensor, QuantizeTensor, Result};

pub(super) struct Packer {
    holders: std::vec::IntoIter<Option<Holder>>,
    report: Report,
    /// For each row of the report, once its first holder has been met.
    packed: Vec<Option<PackedWeight>>,
    failure: Option<Error>,
}

impl Packer {
    pub fn new(Plan { holders, report }: Plan) -> Self {
        let packed = vec![None; report.weights.len()];
        Self { holders: holders.into_iter(), report, packed, failure: None }
    }

    pub fn finish(self) -> Result<Report> {
        self.failure.map_or(Ok(self.report), Err)
    }

    fn pack<const D: usize>(
        &mut self,
        param: &Param<Tensor<D>>,
        holder: Holder,
    ) -> Result<Option<PackedWeight>> {
        let (row, packed) = (&mut self.report.weights[holder.row], &mut self.packed[holder.row]);
        if let (Some(scheme), None) = (&row.scheme, &packed) {
            let matrix = as_matrix(param.val(), holder.swapped);
            let tensor = matrix.clone().quantize_to(scheme)?;
            row.error = relative_error(matrix, &tensor)?;
            *packed = Some(PackedWeight::new(tensor));
        }
        Ok(packed.as_ref().map(|weight| weight.oriented(holder.swapped)))
    }
}

impl Reparameterizer for &mut Packer {
    type Reparam = PackedWeight;

    fn reparameterize<const D: usize>(
        &mut self,
        name: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<PackedWeight>) {
        let holder = self.holders.next().flatten().filter(|_| self.failure.is_none());
        match holder.map_or(Ok(None), |holder| self.pack(&param, holder)) {
            Ok(Some(weight)) => (placeholder::replace(param, &weight), Some(weight)),
            Ok(None) => (param, None),
            Err(error) => {
                self.failure = Some(error.of_weight(name));
                (param, None)
            }
        }
    }
}

/// The values decoded at a time, so that measuring needs no second copy of a large weight.
const PIECE: usize = 1 << 22;

/// Reading it back also keeps a lazy device from queueing more than one layer's work.
fn relative_error(matrix: Tensor<2>, packed: &PackedTensor<2>) -> Result<f64> {
    let ([rows, cols], device) = (matrix.dims(), matrix.device());
    if rows * cols == 0 {
        return Ok(0.0);
    }
    let energy = |values: Tensor<2>| -> Result<f64> {
        values.square().sum_dim(1).sum().try_into_scalar().map_err(Error::device)
    };
    let (mut noise, mut signal, height) = (0.0, 0.0, PIECE.div_ceil(cols));
    for start in (0..rows).step_by(height) {
        let end = rows.min(start + height);
        let indices = Tensor::arange(start as i64..end as i64, (&device, DType::I32));
        let original = matrix.clone().slice_dim(0, start..end).cast(DType::F32);
        noise += energy(packed.gather_as(indices, DType::F32)? - original.clone())?;
        signal += energy(original)?;
    }
    Ok(if noise == 0.0 { 0.0 } else { (noise / signal).sqrt() })
}
