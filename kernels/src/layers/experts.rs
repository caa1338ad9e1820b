//! The shapes of a mixture of experts' gathered matmul.

use crate::{
    Error, Layout, Result,
    error::{check_length, check_range},
    tensor::layout::checked_elements,
};

/// Each token is multiplied by the experts that were chosen for it. A token and one of its experts
/// are a *pair*.
///
/// The weight is the experts' matrices one below the other, `[experts * outputs, inputs]`. The ids
/// are `[tokens, chosen]`. The input is `[tokens, chosen, inputs]`, or `[tokens, 1, inputs]` if a
/// token's experts share it. The output is `[tokens, chosen, outputs]`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ExpertsLayer {
    layout: Layout,
    pub(crate) experts: usize,
    pub(crate) tokens: usize,
    pub(crate) chosen: usize,
    /// How many neighbouring pairs have the same input row.
    pub(crate) sharing: usize,
}

impl ExpertsLayer {
    /// For a weight in `layout`, and an input and ids of these shapes.
    ///
    /// # Errors
    ///
    /// [`Error::Shape`] for shapes that do not fit each other, and [`Error::TooLarge`].
    pub fn new(layout: &Layout, experts: usize, input: &[usize], ids: &[usize]) -> Result<Self> {
        let [rows, cols] = layout.matrix()?;
        if experts == 0 || !rows.is_multiple_of(experts) {
            let expected =
                format!("[{experts} experts * outputs, inputs], with at least one expert");
            return Err(Error::shape("weight", expected, layout.shape()));
        }
        let &[tokens, chosen] = ids else {
            return Err(Error::shape("ids", "[tokens, chosen experts]".into(), ids));
        };
        if input != [tokens, 1, cols] && input != [tokens, chosen, cols] {
            let expected = format!("[{tokens}, 1, {cols}] or [{tokens}, {chosen}, {cols}]");
            return Err(Error::shape("input", expected, input));
        }
        checked_elements(&[tokens, chosen, cols.max(rows / experts)])?;
        let sharing = if input[1] == chosen { 1 } else { chosen.max(1) };
        Ok(Self { layout: layout.clone(), experts, tokens, chosen, sharing })
    }

    /// The weight's layout.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// `[tokens, chosen, outputs]`.
    pub fn output_shape(&self) -> [usize; 3] {
        [self.tokens, self.chosen, self.outputs()]
    }

    /// `[tokens, chosen, inputs]`: the input's gradient, before the pairs that share a row are summed.
    pub fn gradient_shape(&self) -> [usize; 3] {
        [self.tokens, self.chosen, self.layout.cols()]
    }

    pub(crate) fn outputs(&self) -> usize {
        self.layout.rows() / self.experts
    }

    pub(crate) fn pairs(&self) -> usize {
        self.tokens * self.chosen
    }

    pub(crate) fn check_weight(&self, layout: &Layout) -> Result<()> {
        if *layout == self.layout {
            return Ok(());
        }
        let expected = format!("{:?} at `{}`", self.layout.shape(), self.layout.scheme());
        Err(Error::shape("weight", expected, layout.shape()))
    }

    /// Each expert's pairs.
    pub(crate) fn pairs_by_expert(&self, ids: &[i64]) -> Result<Vec<Vec<usize>>> {
        check_length("ids", self.pairs(), ids.len())?;
        let mut pairs = vec![Vec::new(); self.experts];
        for (pair, &id) in ids.iter().enumerate() {
            check_range("ids", pair, id, (0, self.experts as i64 - 1))?;
            pairs[id as usize].push(pair);
        }
        Ok(pairs)
    }
}
