//! The shape of a linear layer or a convolution whose input and weight are both packed.

use crate::{Error, Layout, Result, error::check_length, tensor::layout::checked_elements};

/// How a convolution's kernel slides along one axis.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[must_use]
pub struct Window {
    pub(crate) size: usize,
    pub(crate) kernel: usize,
    pub(crate) stride: usize,
    pub(crate) dilation: usize,
    pub(crate) padding: (usize, usize),
}

impl Window {
    /// A kernel of this length over an axis of this size, a step at a time and with no padding.
    pub fn new(size: usize, kernel: usize) -> Self {
        Self { size, kernel, stride: 1, dilation: 1, padding: (0, 0) }
    }

    /// Sets the distance between outputs.
    pub fn stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// Sets the distance between the kernel's taps.
    pub fn dilation(self, dilation: usize) -> Self {
        Self { dilation, ..self }
    }

    /// Sets the zeros before and after the input.
    pub fn padding(self, before: usize, after: usize) -> Self {
        Self { padding: (before, after), ..self }
    }

    pub(crate) fn padded(self) -> usize {
        self.size.saturating_add(self.padding.0).saturating_add(self.padding.1)
    }

    /// 0 if the kernel does not fit, or a step is 0.
    pub(crate) fn outputs(self) -> usize {
        let reach = self.kernel.checked_sub(1).and_then(|gaps| gaps.checked_mul(self.dilation));
        let room = reach.and_then(|reach| self.padded().checked_sub(reach)?.checked_sub(1));
        let steps = room.and_then(|room| room.checked_div(self.stride));
        steps.filter(|_| self.dilation > 0).map_or(0, |steps| steps + 1)
    }
}

/// A product of two matrices of 8-bit integers, summed in `i32`:
///
/// `output = Σ (input code - its zero point) * (weight code - its zero point) * both scales + bias`
///
/// Each matrix has one scale, or one for each row. The bias stays in floats.
///
/// ```
/// use cubequant::{Host, Layout, W8A8Layer};
///
/// let layout = Layout::new(&"int8-channel".parse()?, &[1, 2])?;
/// let host = Host::new();
/// let input = host.quantize(&[127.0, 2.0], &layout, None)?;
/// let weight = host.quantize(&[1.0, -127.0], &layout, None)?;
/// let layer = W8A8Layer::linear(&layout, &layout)?;
/// assert_eq!(host.w8a8(&layer, [&input, &weight], &[0.5])?, [127.0 - 254.0 + 0.5]);
/// # Ok::<(), cubequant::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct W8A8Layer {
    pub(crate) input: Layout,
    pub(crate) weight: Layout,
    pub(crate) windows: Vec<Window>,
    pub(crate) groups: usize,
}

/// The axes that a kernel can slide along.
pub(crate) const AXES: usize = 3;

impl W8A8Layer {
    /// `input · weightᵀ`, for `[rows, inputs]` and `[outputs, inputs]`.
    ///
    /// # Errors
    ///
    /// [`Error::Scheme`] for another element or granularity, [`Error::Shape`] for matrices that do
    /// not match or have no columns, and [`Error::TooLarge`] where a sum could pass `i32`.
    pub fn linear(input: &Layout, weight: &Layout) -> Result<Self> {
        Self::convolution(input, weight, &[], 1)
    }

    /// A convolution along up to three axes. A row of the input is a sample, and a row of the weight
    /// an output channel, each with its channel as the outermost axis.
    ///
    /// # Errors
    ///
    /// Those of [`linear`](Self::linear), and [`Error::Shape`] for windows or groups that do not fit.
    pub fn convolution(
        input: &Layout,
        weight: &Layout,
        windows: &[Window],
        groups: usize,
    ) -> Result<Self> {
        let terms = weight.matrix()?[1];
        let most = i32::MAX as u128 / (reach(input)? * reach(weight)?);
        if terms as u128 > most {
            let (tensor, unit) = ("weight", "inputs for a sum in 32 bits");
            return Err(Error::TooLarge { tensor, unit, limit: most, actual: terms as u128 });
        }
        let layer = Self {
            input: input.clone(),
            weight: weight.clone(),
            windows: windows.to_vec(),
            groups,
        };
        let padded = windows.iter().map(|window| window.padded().max(window.kernel));
        checked_elements(
            &padded.chain([input.rows(), groups, terms, weight.rows()]).collect::<Vec<_>>(),
        )?;
        let fits = windows.len() <= AXES
            && layer.positions() > 0
            && terms > 0
            && input.cols() > 0
            && groups > 0
            && terms.is_multiple_of(layer.along(|window| window.kernel))
            && weight.rows().is_multiple_of(groups);
        if !fits {
            let expected = format!(
                "[outputs, inputs] with inputs, that suits {groups} groups and {windows:?}"
            );
            return Err(Error::Shape {
                tensor: "weight",
                expected,
                actual: weight.shape().to_vec(),
            });
        }
        let cols = layer.channels() * layer.along(|window| window.size);
        if input.shape().len() != 2 || input.cols() != cols {
            let expected = format!("[rows, {cols}] for a weight of shape {:?}", weight.shape());
            return Err(Error::Shape { tensor: "input", expected, actual: input.shape().to_vec() });
        }
        Ok(layer)
    }

    /// The input's layout and the weight's.
    pub fn layouts(&self) -> [&Layout; 2] {
        [&self.input, &self.weight]
    }

    /// The rows, the outputs, and then the positions along each window.
    pub fn output_shape(&self) -> Vec<usize> {
        let positions = self.windows.iter().map(|window| window.outputs());
        [self.input.rows(), self.weight.rows()].into_iter().chain(positions).collect()
    }

    pub(crate) fn check_operands(&self, layouts: [&Layout; 2], biases: usize) -> Result<()> {
        if biases > 0 {
            check_length("bias", self.weight.rows(), biases)?;
        }
        let mut pairs = ["input", "weight"].into_iter().zip(self.layouts()).zip(layouts);
        pairs.find(|((_, wanted), given)| wanted != given).map_or(
            Ok(()),
            |((tensor, wanted), given)| {
                let expected = format!("{:?} in `{}`", wanted.shape(), wanted.scheme());
                Err(Error::Shape { tensor, expected, actual: given.shape().to_vec() })
            },
        )
    }

    pub(crate) fn along(&self, measure: impl Fn(Window) -> usize) -> usize {
        self.windows.iter().copied().map(measure).product()
    }

    /// The places of the kernel in one sample.
    pub(crate) fn positions(&self) -> usize {
        self.along(Window::outputs)
    }

    pub(crate) fn channels(&self) -> usize {
        self.groups * self.weight.cols() / self.along(|window| window.kernel)
    }

    pub(crate) fn group_outputs(&self) -> usize {
        self.weight.rows() / self.groups
    }

    /// The column of the input that an output's term meets at a position, unless that is padding.
    pub(crate) fn column(
        &self,
        mut position: usize,
        output: usize,
        mut term: usize,
    ) -> Option<usize> {
        let (mut offset, mut plane) = (0, 1);
        for window in self.windows.iter().rev() {
            let padded = position % window.outputs() * window.stride
                + term % window.kernel * window.dilation;
            offset +=
                plane * padded.checked_sub(window.padding.0).filter(|&at| at < window.size)?;
            (position, term) = (position / window.outputs(), term / window.kernel);
            plane *= window.size;
        }
        Some(
            (output / self.group_outputs() * (self.channels() / self.groups) + term) * plane
                + offset,
        )
    }

    /// The windows, after as many of size 1 as make them [`AXES`].
    pub(crate) fn axes(&self) -> [Window; AXES] {
        let mut axes = [Window::new(1, 1); AXES];
        axes[AXES - self.windows.len()..].copy_from_slice(&self.windows);
        axes
    }
}

/// The largest magnitude of a code less its zero point.
fn reach(layout: &Layout) -> Result<u128> {
    let (format, scheme) = (layout.format(), layout.scheme());
    let is_plain = format.integer().is_some() && !format.has_offset() && format.outer_bits() == 0;
    if !is_plain || format.bits() != 8 || layout.grid_cols() > 1 {
        return Err(scheme.fault(
            "an integer matmul takes 8-bit integers with a scale for the tensor or for each row",
        ));
    }
    Ok(if scheme.has_zero_points() { 255 } else { 128 })
}
