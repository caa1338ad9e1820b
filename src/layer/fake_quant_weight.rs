//! A float weight that is fake-quantized each time it is read.

use burn::{
    module::Module,
    tensor::{Device, Tensor},
};
use cubequant::{Layout, Scheme};

use super::matrix::{as_matrix, from_matrix, reshaped};
use crate::{
    ActivationQuant, PackedTensor, QuantizeTensor, Result, Scales,
    burn_shims::tied::Tied,
    quantizer::{Quantizer, Values},
};

#[derive(Module, Debug)]
pub(crate) struct FakeQuantWeight {
    quantizer: Tied<Quantizer>,
    /// The layout of the weight as a matrix with a row for each output.
    #[module(skip)]
    layout: Layout,
    /// Whether the quantizer takes that matrix's transpose, which is how `Linear` stores it, so
    /// that the kernels read memory in order.
    #[module(skip)]
    is_transposed: bool,
}

impl FakeQuantWeight {
    pub fn new(
        settings: ActivationQuant,
        shape: [usize; 2],
        prefers_transposed: bool,
        device: &Device,
    ) -> Result<Self> {
        let layout = Layout::new(&settings.scheme, &shape)?;
        let transposed = layout.transposed().filter(|_| prefers_transposed);
        let seen = transposed.as_ref().unwrap_or(&layout);
        let mut settings = settings;
        settings.scheme = seen.scheme().clone();
        let quantizer = Quantizer::new(settings, seen.shape(), device)?;
        Ok(Self { quantizer, is_transposed: transposed.is_some(), layout })
    }

    pub fn tied(&self) -> Self {
        Self { quantizer: self.quantizer.tied(), ..self.clone() }
    }

    pub fn scheme(&self) -> &Scheme {
        self.layout.scheme()
    }

    pub fn apply<const D: usize>(&self, base: Tensor<D>, swapped: bool) -> Result<Tensor<D>> {
        let (shape, forward) =
            (base.dims(), |matrix: Tensor<2>| self.quantizer.forward(matrix, Values::Weight));
        if D == 2 && swapped == self.is_transposed {
            return Ok(reshaped(forward(reshaped(base, [shape[0], shape[1]]))?, shape));
        }
        let matrix = as_matrix(base, [0, 1].map(|axis| self.layout.shape()[axis]), swapped);
        let rounded = if self.is_transposed {
            forward(matrix.transpose())?.transpose()
        } else {
            forward(matrix)?
        };
        Ok(from_matrix(rounded, shape, swapped))
    }

    /// Packs the matrix with the scales that fake-quant gives it.
    pub fn quantize(&self, matrix: Tensor<2>) -> Result<PackedTensor<2>> {
        let Some(mut scales) = self.quantizer.scales(&matrix.device())? else {
            return matrix.quantize_to(self.scheme());
        };
        if self.is_transposed {
            let [down, across] = [0, 1].map(|axis| self.layout.grid()[axis] as i32);
            let floats = scales.floats()?.without_autodiff().reshape([-1, across, down]);
            scales = Scales::from_floats(floats.transpose().reshape([-1]), self.layout.clone())?;
        }
        matrix.quantize_with(&scales)
    }
}
