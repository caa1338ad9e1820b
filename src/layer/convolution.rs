//! The explicit call on stock convolutions.

use burn::{
    nn::{
        PaddingConfig1d, PaddingConfig2d, PaddingConfig3d,
        conv::{Conv1d, Conv2d, Conv3d},
    },
    tensor::Tensor,
};
use cubequant::Window;

use super::qforward::{Sealed, fake_quantized, parts, w8a8};

/// The explicit call on Burn's `Conv1d`, `Conv2d` and `Conv3d`.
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
    /// `forward`, quantizing the input and the output if the recipe says so.
    ///
    /// # Panics
    ///
    /// Where `forward` would, and if an activation quantizer cannot take the input: one of Burn's own
    /// quantized tensors, one past the device's limit, or one on another device than its scales.
    fn qforward(&self, input: Tensor<D>) -> Tensor<D>;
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
                let Some(parts) = parts(&self.weight, false) else { return self.forward(input) };
                let ($conv, sizes, kernel) = (self, input.dims(), self.weight.dims());
                let windows: Vec<_> = (2..)
                    .zip($slides)
                    .map(|(axis, slide)| window(sizes[axis], kernel[axis], slide))
                    .collect();
                let in_integers = w8a8(parts, &input, self.bias.as_ref(), &windows, self.groups);
                let output = in_integers.unwrap_or_else(|| {
                    self.forward(fake_quantized(parts.input.as_ref(), input, 1))
                });
                fake_quantized(parts.output.as_ref(), output, 1)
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
