//! What a matmul can do to its input and its sums in the same launch.

use crate::{Error, Layout, Result};

/// A function that is applied to each output of a layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `max(x, 0)`.
    Relu,
    /// `x` times its sigmoid. It is also called swish.
    Silu,
    /// `x` times the normal distribution's mass below it.
    Gelu,
    /// The approximation of that by `tanh`.
    GeluTanh,
}

/// The steps around a matmul, in the order of the fields. Tensors have the type of its input.
#[doc(hidden)]
#[derive(Debug, Clone)]
pub struct Fused<T> {
    /// The gain of an RMS norm of the input, and what is added to the mean square.
    pub norm: Option<(T, f32)>,
    pub bias: Option<T>,
    pub activation: Option<Activation>,
    /// Whether only the first half of the outputs is activated, and then multiplies the second.
    pub is_gated: bool,
    /// What is added to the result.
    pub residual: Option<T>,
}

impl<T> Default for Fused<T> {
    fn default() -> Self {
        Self { norm: None, bias: None, activation: None, is_gated: false, residual: None }
    }
}

impl<T> Fused<T> {
    /// The shape of the result for this weight and input.
    ///
    /// # Errors
    ///
    /// For an input or a gate that does not suit the weight.
    pub fn output_shape(&self, weight: &Layout, input: &[usize]) -> Result<Vec<usize>> {
        let (mut shape, [rows, cols]) = (weight.matmul_shape(input)?, weight.matrix()?);
        if !rows.is_multiple_of(self.sums_per_output()) || (cols == 0 && self.has_epilogue()) {
            let expected = "[outputs, inputs] with some inputs, and if gated two equal halves";
            return Err(Error::shape("weight", expected.into(), weight.shape()));
        }
        shape[input.len() - 1] = rows / self.sums_per_output();
        Ok(shape)
    }

    /// The same steps, with each tensor converted.
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> Fused<U> {
        Fused {
            norm: self.norm.map(|(gain, epsilon)| (convert(gain), epsilon)),
            bias: self.bias.map(&mut convert),
            activation: self.activation,
            is_gated: self.is_gated,
            residual: self.residual.map(convert),
        }
    }

    /// Whether anything is done to the sums.
    pub(crate) fn has_epilogue(&self) -> bool {
        self.bias.is_some() || self.activation.is_some() || self.is_gated || self.residual.is_some()
    }

    /// The sums that make one output.
    pub(crate) fn sums_per_output(&self) -> usize {
        1 + usize::from(self.is_gated)
    }
}
