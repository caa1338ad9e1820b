//! Calls on stock layers that use a packed weight directly, with no need for a fuser.

use burn::{
    module::Param,
    nn::{Embedding, Linear},
    tensor::{Int, Tensor},
};

use super::weight::PackedWeight;

/// The explicit call on Burn's `Linear`.
pub trait PackedLinear: sealed::Sealed {
    /// `forward`, from the packed weight on every backend, Flex included, and with no float copy
    /// kept for the backward pass. On a float layer it is `forward`.
    ///
    /// # Panics
    ///
    /// Where `forward` would.
    fn qforward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D>;
}

/// The explicit calls on Burn's `Embedding`. They work on a float layer too.
pub trait PackedEmbedding: sealed::Sealed {
    /// `forward`, decoding only the rows that are asked for.
    ///
    /// # Panics
    ///
    /// Where `forward` would.
    fn qforward(&self, ids: Tensor<2, Int>) -> Tensor<3>;

    /// A tied output head: `hidden · weightᵀ`.
    ///
    /// # Panics
    ///
    /// Where Burn's `matmul` would.
    fn qlogits<const D: usize>(&self, hidden: Tensor<D>) -> Tensor<D>;
}

mod sealed {
    pub trait Sealed {}

    impl Sealed for burn::nn::Linear {}
    impl Sealed for burn::nn::Embedding {}
}

/// The parameter's packed weight, if it is stored this way round.
fn packed(param: &Param<Tensor<2>>, swapped: bool) -> Option<&PackedWeight> {
    param.reparameterization::<PackedWeight>().filter(|weight| weight.swapped == swapped)
}

fn multiply<const D: usize>(weight: &PackedWeight, input: Tensor<D>) -> Tensor<D> {
    weight.site.count_packed();
    weight.matrix.matmul(input)
}

impl PackedLinear for Linear {
    fn qforward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let weight = packed(&self.weight, true);
        match (weight.filter(|weight| weight.matrix.check_matmul(&input).is_ok()), &self.bias) {
            (Some(weight), Some(bias)) => multiply(weight, input) + bias.val().unsqueeze(),
            (Some(weight), None) => multiply(weight, input),
            (None, _) => self.forward(input),
        }
    }
}

impl PackedEmbedding for Embedding {
    fn qforward(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        let [batch, length] = ids.dims();
        let gathered = packed(&self.weight, false).and_then(|weight| {
            let rows = weight.matrix.gather_as(ids.clone().flatten(0, 1), self.weight.dtype());
            let rows = rows.ok().inspect(|_| weight.site.count_packed())?;
            Some(rows.reshape([batch, length, weight.matrix.dims()[1]]))
        });
        gathered.unwrap_or_else(|| self.forward(ids))
    }

    fn qlogits<const D: usize>(&self, hidden: Tensor<D>) -> Tensor<D> {
        match packed(&self.weight, false)
            .filter(|weight| weight.matrix.check_matmul(&hidden).is_ok())
        {
            Some(weight) => multiply(weight, hidden),
            None => {
                // As a matrix, because Flex would copy the transposed weight to give it more axes.
                let (mut shape, weight) = (hidden.dims(), self.weight.val());
                let rows = [shape[..D - 1].iter().product(), shape[D - 1]];
                shape[D - 1] = weight.dims()[0];
                hidden.reshape(rows).matmul(weight.transpose()).reshape(shape)
            }
        }
    }
}
