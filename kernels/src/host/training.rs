//! The calls that training needs.

use std::sync::Mutex;

use super::{Host, elementwise::learned, runtime::{memory::Sink, pool}};
use crate::{Error, HISTOGRAM_BINS, Layout, Result, error::check_length, tensor::params::QParamReader, reference};

impl Host {
    /// [`reference::gradient`], in one pass.
    ///
    /// # Errors
    ///
    /// [`Error::Length`] for a slice that does not match the layout.
    pub fn gradient(
        self,
        input: &[f32],
        upstream: &[f32],
        layout: &Layout,
        params: Option<&[u32]>,
    ) -> Result<Vec<f32>> {
        check_length("upstream", layout.elements(), upstream.len())?;
        self.map(input, layout, params, Some(upstream))
    }

    /// [`reference::learned_gradients`], in one pass.
    #[doc(hidden)]
    pub fn learned_gradients(
        self,
        input: &[f32],
        upstream: &[f32],
        layout: &Layout,
        params: &[u32],
        factor: f32,
    ) -> Result<[Vec<f32>; 2]> {
        layout.param_floats()?;
        check_length("input", layout.elements(), input.len())?;
        check_length("upstream", layout.elements(), upstream.len())?;
        let (steps, mut sums) = (QParamReader::checked(layout, params)?, Vec::new());
        let fill = |sink: Sink<'_, f32>| {
            sums = learned::backward(self.arch, [input, upstream], steps, &sink);
            Ok::<_, Error>(())
        };
        // SAFETY: the tiles cover the input.
        let passed = unsafe { Sink::collect(input.len(), fill) }?;
        Ok([passed, sums.into_iter().map(|sum| sum * factor).collect()])
    }

    /// [`reference::ranges`].
    #[doc(hidden)]
    pub fn ranges(self, input: &[f32], layout: &Layout) -> Result<Vec<f32>> {
        self.fit(input, &layout.ends()?).map(bytemuck::cast_vec)
    }

    /// [`reference::histogram`].
    #[doc(hidden)]
    pub fn histogram(self, input: &[f32], range: [f32; 2]) -> Vec<u32> {
        let counts = Mutex::new(vec![0; HISTOGRAM_BINS]);
        pool::for_ranges(input.len(), 1 << 17, |part| {
            let own = reference::histogram(&input[part], range);
            let mut counts = counts.lock().expect("no task panics while it holds this");
            counts.iter_mut().zip(own).for_each(|(count, own)| *count += own);
        });
        counts.into_inner().expect("no task panics while it holds this")
    }
}
