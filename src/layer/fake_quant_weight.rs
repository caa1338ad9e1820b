//! A float weight that is fake-quantized each time it is read.

use burn::{
    module::Module,
    tensor::{Device, Tensor},
};
use cubequant::{Layout, Scheme};

use super::matrix::{as_matrix, from_matrix, reshaped};
use crate::{
    ActivationQuant, PackedTensor, Result,
    burn_shims::tied::Tied,
    quantizer::{Quantizer, Source},
};

#[derive(Module, Debug)]
pub(crate) struct FakeQuantWeight {
    quantizer: Tied<Quantizer>,
    /// That of the matrix with a row for each output.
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
        let own = transposed.as_ref().unwrap_or(&layout);
        let mut settings = settings;
        settings.scheme = own.scheme().clone();
        let quantizer = Quantizer::new(settings, own.shape(), device)?;
        Ok(Self { quantizer, is_transposed: transposed.is_some(), layout })
    }

    pub fn tied(&self) -> Self {
        Self { quantizer: self.quantizer.tied(), ..self.clone() }
    }

    pub fn scheme(&self) -> &Scheme {
        self.layout.scheme()
    }

    pub fn apply<const D: usize>(&self, base: Tensor<D>, swapped: bool) -> Result<Tensor<D>> {
        let (shape, quantizer) = (base.dims(), &self.quantizer);
        if D == 2 && swapped == self.is_transposed {
            return Ok(reshaped(quantizer.forward(reshaped(base, [shape[0], shape[1]]))?, shape));
        }
        let matrix = as_matrix(base, swapped);
        let faked = if self.is_transposed {
            quantizer.forward(matrix.transpose())?.transpose()
        } else {
            quantizer.forward(matrix)?
        };
        Ok(from_matrix(faked, shape, swapped))
    }

    /// Packs the matrix with the scales that fake-quant gives it.
    pub fn quantize(&self, matrix: Tensor<2>) -> Result<PackedTensor<2>> {
        let source = match self.quantizer.source(&matrix.device())? {
            Source::Learned(floats) if self.is_transposed => {
                let [down, across] = [0, 1].map(|axis| self.layout.grid()[axis] as i32);
                Source::Learned(
                    floats.without_autodiff().reshape([-1, across, down]).transpose().reshape([-1]),
                )
            }
            source => source,
        };
        source.quantize(matrix, self.scheme())
    }
}
