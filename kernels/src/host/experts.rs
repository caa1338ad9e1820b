//! The gathered matmul: each expert multiplies all of its pairs at once.

use std::ops::Range;

use super::{
    Host, borrowed,
    matmul::{self, Operands},
    runtime::pool::Disjoint,
};
use crate::{ExpertsLayer, Packed, Result, error::check_length};

/// Calls `multiply` with each chosen expert's rows of the weight, and its pairs' rows of `input`.
/// Each row of the input has `inputs` values and serves `sharing` pairs.
fn by_experts(
    layer: &ExpertsLayer,
    input: &[f32],
    ids: &[i64],
    sharing: usize,
    [inputs, outputs]: [usize; 2],
    mut multiply: impl FnMut(Range<usize>, Vec<f32>) -> Result<Vec<f32>>,
) -> Result<Vec<f32>> {
    let mut output = vec![0.0; layer.pairs() * outputs];
    for (expert, pairs) in layer.pairs_by_expert(ids)?.iter().enumerate() {
        if pairs.is_empty() || inputs == 0 || outputs == 0 {
            continue;
        }
        let rows =
            Vec::from_iter(pairs.iter().map(|pair| &input[pair / sharing * inputs..][..inputs]));
        let first = expert * layer.outputs();
        let products = multiply(first..first + layer.outputs(), rows.concat())?;
        for (pair, products) in pairs.iter().zip(products.chunks(outputs)) {
            output[pair * outputs..][..outputs].copy_from_slice(products);
        }
    }
    Ok(output)
}

impl Host {
    /// What an [`ExpertsLayer`] gives. Each expert's product is as [`matmul`](Self::matmul)'s.
    ///
    /// # Errors
    ///
    /// [`Error::Length`](crate::Error::Length) or [`Error::Shape`](crate::Error::Shape) for an operand
    /// that does not match the layer, and [`Error::OutOfRange`](crate::Error::OutOfRange) for an id.
    pub fn matmul_experts<B: AsRef<[u32]>>(
        self,
        layer: &ExpertsLayer,
        input: &[f32],
        ids: &[i64],
        weight: &Packed<B>,
    ) -> Result<Vec<f32>> {
        layer.check_weight(&weight.layout)?;
        let (weight, [inputs, outputs]) =
            (&borrowed(weight), [weight.layout.cols(), layer.outputs()]);
        if layer.chosen > 0 {
            check_length("input", layer.pairs() / layer.sharing * inputs, input.len())?;
        }
        by_experts(layer, input, ids, layer.sharing, [inputs, outputs], |rows, input| {
            let mut products = vec![0.0; input.len() / inputs * outputs];
            let output = &Disjoint::new(&mut products);
            matmul::multiply(
                self.arch,
                self.dot,
                &Operands { input: &input, weight, rows, output },
            );
            Ok(products)
        })
    }

    /// Each pair's gradient with respect to its input. `multiply` is a float matmul: it gets a matrix of
    /// `[pairs, outputs]`, and one expert's decoded `[outputs, inputs]`.
    #[doc(hidden)]
    pub fn experts_gradient<B: AsRef<[u32]>>(
        self,
        layer: &ExpertsLayer,
        upstream: &[f32],
        ids: &[i64],
        weight: &Packed<B>,
        multiply: impl Fn(Vec<f32>, Vec<f32>) -> Vec<f32>,
    ) -> Result<Vec<f32>> {
        layer.check_weight(&weight.layout)?;
        check_length("upstream", layer.pairs() * layer.outputs(), upstream.len())?;
        by_experts(
            layer,
            upstream,
            ids,
            1,
            [layer.outputs(), weight.layout.cols()],
            |rows, upstream| {
                Ok(multiply(
                    upstream,
                    self.gather(weight, &Vec::from_iter(rows.map(|row| row as i64)))?,
                ))
            },
        )
    }
}
