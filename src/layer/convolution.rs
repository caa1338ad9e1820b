//! The explicit call on stock convolutions.

use burn::{
    module::Param,
    nn::{
        PaddingConfig1d, PaddingConfig2d, PaddingConfig3d,
        conv::{
            Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, DeformConv2d,
        },
    },
    tensor::Tensor,
};
use cubequant::Window;

use super::{
    modules::PackedMasked,
    qforward::{Sealed, fake_quantized, parts, w8a8},
    state::Parts,
};

/// The explicit call on Burn's `Conv1d`, `Conv2d` and `Conv3d`, and on their transposed forms.
///
/// ```
/// # use burn::{nn::conv::Conv2dConfig, prelude::*};
/// # use burn_cubequant::prelude::*;
/// let w8a8 = Recipe::new("int8-channel".parse()?).inputs("*", ActivationQuant::dynamic("int8".parse()?));
/// let (conv, _) = Conv2dConfig::new([3, 8], [3, 3]).init(&Device::flex()).quantize(&w8a8)?;
/// conv.qforward(Tensor::ones([1, 3, 8, 8], &Device::flex()));
/// assert_eq!(conv.packed_usage()["weight"].integer, 1);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
pub trait PackedConv<const D: usize>: Sealed {
    /// `forward`, quantizing the input and the output if the recipe says so. A transposed
    /// convolution can multiply in integers only with a stride of 1 and one group.
    ///
    /// # Panics
    ///
    /// Where `forward` would, and if an activation quantizer cannot take the input: one of Burn's own
    /// quantized tensors, one past the device's limit, or one on another device than its scales.
    fn qforward(&self, input: Tensor<D>) -> Tensor<D>;
}

/// Runs a convolution between its activation quantizers. `swapped` says that its weight has the
/// outputs on axis 1.
fn convolve<const D: usize>(
    weight: &Param<Tensor<D>>,
    swapped: bool,
    input: Tensor<D>,
    in_integers: impl FnOnce(&Parts, &Tensor<D>) -> Option<Tensor<D>>,
    forward: impl FnOnce(Tensor<D>) -> Tensor<D>,
) -> Tensor<D> {
    // A weight that is tied to another layer's may be packed with a row for each input.
    let by_output = parts(weight, swapped);
    let Some(parts) = by_output.or_else(|| parts(weight, !swapped)) else { return forward(input) };
    let output = (by_output.and_then(|parts| in_integers(parts, &input)))
        .unwrap_or_else(|| forward(fake_quantized(parts.input.as_ref(), input, 1)));
    fake_quantized(parts.output.as_ref(), output, 1)
}

/// How a convolution slides along one axis.
struct Slide {
    stride: usize,
    dilation: usize,
    /// Before and after, unless it is `Same`.
    padding: Option<(usize, usize)>,
}

fn window(size: usize, kernel: usize, Slide { stride, dilation, padding }: Slide) -> Window {
    let (before, after) = padding.unwrap_or_else(|| {
        let total = (size.saturating_sub(1) / stride.max(1) * stride + kernel).saturating_sub(size);
        (total / 2, total - total / 2)
    });
    Window::new(size, kernel).stride(stride).dilation(dilation).padding(before, after)
}

macro_rules! convolution {
    ($layer:ident, $rank:expr, |$conv:ident| $slides:expr) => {
        impl Sealed for $layer {}

        impl PackedConv<$rank> for $layer {
            fn qforward(&self, input: Tensor<$rank>) -> Tensor<$rank> {
                let in_integers = |parts: &Parts, input: &Tensor<$rank>| {
                    let ($conv, sizes, kernel) = (self, input.dims(), self.weight.dims());
                    let windows: Vec<_> = (2..)
                        .zip($slides)
                        .map(|(axis, slide)| window(sizes[axis], kernel[axis], slide))
                        .collect();
                    w8a8(parts, input, self.bias.as_ref(), &windows, self.groups)
                };
                convolve(&self.weight, false, input, in_integers, |input| self.forward(input))
            }
        }
    };
}

convolution!(Conv1d, 3, |conv| {
    let padding = match conv.padding {
        PaddingConfig1d::Same => None,
        PaddingConfig1d::Valid => Some((0, 0)),
        PaddingConfig1d::Explicit(left, right) => Some((left, right)),
    };
    [Slide { stride: conv.stride, dilation: conv.dilation, padding }]
});

convolution!(Conv2d, 4, |conv| {
    let padding = match conv.padding {
        PaddingConfig2d::Same => [None; 2],
        PaddingConfig2d::Valid => [Some((0, 0)); 2],
        PaddingConfig2d::Explicit(top, left, bottom, right) => {
            [Some((top, bottom)), Some((left, right))]
        }
    };
    [0, 1].map(|axis| Slide {
        stride: conv.stride[axis],
        dilation: conv.dilation[axis],
        padding: padding[axis],
    })
});

convolution!(Conv3d, 5, |conv| {
    let padding = match conv.padding {
        PaddingConfig3d::Same => [None; 3],
        PaddingConfig3d::Valid => [Some((0, 0)); 3],
        PaddingConfig3d::Explicit(depth, height, width) => {
            [depth, height, width].map(|size| Some((size, size)))
        }
    };
    [0, 1, 2].map(|axis| Slide {
        stride: conv.stride[axis],
        dilation: conv.dilation[axis],
        padding: padding[axis],
    })
});

/// With a stride of 1 and one group, a transposed convolution is a plain one on the mirrored input,
/// whose output is mirrored back. A longer stride would fill that input with zeros, and floats
/// would be faster.
macro_rules! transposed {
    ($layer:ident, $rank:expr, $axes:expr, $per_axis:expr) => {
        impl Sealed for $layer {}

        impl PackedConv<$rank> for $layer {
            fn qforward(&self, input: Tensor<$rank>) -> Tensor<$rank> {
                let in_integers = |parts: &Parts, input: &Tensor<$rank>| {
                    let [stride, dilation, cropped, added] =
                        [self.stride, self.dilation, self.padding, self.padding_out].map($per_axis);
                    let is_plain = self.groups == 1 && stride.iter().all(|&stride| stride == 1);
                    if !is_plain || parts.packed.is_none() || parts.input.is_none() {
                        return None;
                    }
                    let (sizes, kernel) = (input.dims(), self.weight.dims());
                    let windows = (0..stride.len()).map(|axis| {
                        let (taps, dilation) = (kernel[axis + 2], dilation[axis]);
                        let zeros = (taps.checked_sub(1)? * dilation).checked_sub(cropped[axis])?;
                        let window = Window::new(sizes[axis + 2], taps).dilation(dilation);
                        Some(window.padding(zeros + added[axis], zeros))
                    });
                    let windows = windows.collect::<Option<Vec<_>>>()?;
                    let mirrored = input.clone().flip($axes);
                    w8a8(parts, &mirrored, self.bias.as_ref(), &windows, 1)
                        .map(|output: Tensor<$rank>| output.flip($axes))
                };
                convolve(&self.weight, true, input, in_integers, |input| self.forward(input))
            }
        }
    };
}

transposed!(ConvTranspose1d, 3, [2], |option| [option]);
transposed!(ConvTranspose2d, 4, [2, 3], std::convert::identity);
transposed!(ConvTranspose3d, 5, [2, 3, 4], std::convert::identity);

impl Sealed for DeformConv2d {}

impl PackedMasked<4> for DeformConv2d {
    type Context = Tensor<4>;
    type Mask = Tensor<4>;

    fn qforward(&self, input: Tensor<4>, offset: Tensor<4>, mask: Option<Tensor<4>>) -> Tensor<4> {
        // It interpolates between its inputs, so their codes are of no use.
        convolve(&self.weight, false, input, |_, _| None, |input| self.forward(input, offset, mask))
    }
}
