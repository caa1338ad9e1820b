//! Running a model on one batch, and leaving out the rows that are padding.

use std::sync::Arc;

use burn::tensor::{DType, Tensor};

use crate::{
    Error, Result,
    algorithms::select_rows,
    layer::{as_rows, reshaped},
    quantizer::Padding,
};

/// A model's or a block's output, of any rank.
#[derive(Clone)]
pub(crate) struct Hidden {
    rows: Tensor<2>,
    shape: Vec<usize>,
}

impl Hidden {
    pub fn of<const D: usize>(values: Tensor<D>) -> Self {
        Self { shape: values.dims().into(), rows: as_rows(values.dequantize(), D - 1) }
    }

    pub fn tensor<const D: usize>(self) -> Tensor<D> {
        reshaped(self.rows, std::array::from_fn(|axis| self.shape[axis]))
    }

    pub fn untracked(self) -> Self {
        Self { rows: self.rows.without_autodiff(), ..self }
    }

    /// The rows that are not padding.
    pub fn unpadded(self, padding: Option<&Padding>) -> Result<Tensor<2>> {
        let Some(padding) = padding else { return Ok(self.rows) };
        let Some(kept) = kept_rows(padding, &self.shape) else {
            let expected = "an output with a row for each position of the mask, or for each sample";
            let actual = format!("{:?} for a mask of {:?}", self.shape, padding.shape);
            return Err(Error::setting("mask_pad", expected, actual));
        };
        Ok(select_rows(self.rows, &kept))
    }
}

/// The indices of the rows that are not padding, in a tensor with its channels on the last axis.
pub(super) fn kept_rows(padding: &Padding, shape: &[usize]) -> Option<Vec<usize>> {
    let flags = padding.flags(&shape[..shape.len() - 1])?;
    Some((0..flags.len()).filter(|&row| !flags[row]).collect())
}

/// Is given a batch's index.
type Forward<'a, M> = Box<dyn Fn(&M, usize) -> Hidden + Sync + 'a>;

pub(crate) struct Run<'a, M> {
    pub forward: Forward<'a, M>,
    /// One for each batch, or none.
    pub padding: Arc<[Padding]>,
}

impl<'a, M> Run<'a, M> {
    pub fn new(forward: impl Fn(&M, usize) -> Hidden + Sync + 'a) -> Self {
        Self { forward: Box::new(forward), padding: Arc::default() }
    }

    /// The output's rows that are not padding, in `f32`.
    pub fn output(&self, model: &M, batch: usize) -> Result<Tensor<2>> {
        Ok((self.forward)(model, batch).unpadded(self.padding.get(batch))?.cast(DType::F32))
    }
}
