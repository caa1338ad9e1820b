//! What every strategy is given.

use std::ops::Range;

use crate::{
    Packed,
    host::runtime::pool::{self, Disjoint},
};

#[derive(Clone)]
pub(crate) struct Operands<'a> {
    pub input: &'a [f32],
    pub weight: &'a Packed<&'a [u32]>,
    /// The weight's rows to multiply by: all of them, or one expert's.
    pub rows: Range<usize>,
    pub output: &'a Disjoint<'a, f32>,
}

impl<'a> Operands<'a> {
    pub fn new(
        input: &'a [f32],
        weight: &'a Packed<&'a [u32]>,
        output: &'a Disjoint<'a, f32>,
    ) -> Self {
        Self { input, weight, rows: 0..weight.layout.rows(), output }
    }

    /// The number of input rows.
    #[inline(always)]
    pub(super) fn batch(&self) -> usize {
        self.input.len() / self.weight.layout.cols()
    }

    /// Calls `multiply` with up to `size` input rows at a time.
    pub(super) fn for_batches(&self, size: usize, multiply: impl Fn(&Operands<'_>)) {
        for (index, input) in self.input.chunks(size * self.weight.layout.cols()).enumerate() {
            let output = &self.output.skip(index * size * self.rows.len());
            multiply(&Operands { input, output, ..self.clone() });
        }
    }

    /// Calls `task` on all threads, with up to `size` of the weight's rows at a time.
    pub(super) fn for_rows(&self, size: usize, task: impl Fn(Range<usize>) + Sync) {
        let first = self.rows.start;
        pool::for_ranges(self.rows.len(), size, |part| task(first + part.start..first + part.end));
    }

    /// Where the products of one input row with these rows of the weight go.
    ///
    /// # Safety
    ///
    /// No other task may have these rows of the weight.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "that is what the caller's promise buys")]
    pub(super) unsafe fn outputs(&self, input_row: usize, rows: &Range<usize>) -> &mut [f32] {
        let start = input_row * self.rows.len() + rows.start - self.rows.start;
        // SAFETY: different rows of the weight have different outputs.
        unsafe { self.output.part(start, rows.len()) }
    }
}
