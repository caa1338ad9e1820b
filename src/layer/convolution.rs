//! The explicit call on stock convolutions.

use burn::{
    nn::{
        PaddingConfig1d, PaddingConfig2d, PaddingConfig3d,
        conv::{Conv1d, Conv2d, Conv3d},
    },
    tensor::Tensor,
};
use cubequant::Window;

use super::qforward::{Sealed, faked, parts};

/// The explicit call on Burn's `Conv1d`, `Conv2d` and `Conv3d`.
pub trait PackedConv<const D: usize>: Sealed {
    /// `forward`, quantizing the input and the output if the recipe says so.
    ///
    /// # Panics
    ///
    /// Where `forward` would, and if an activation quantizer cannot take the input: one of Burn's own
    /// quantized tensors, one past the device's limit, or one on another device than its scales.
    fn qforward(&self, input: Tensor<D>) -> Tensor<D>;
}

/// A convolution's stride, dilation, and padding unless that is `Same`, along one axis.
type Slide = (usize, usize, Option<(usize, usize)>);

fn window(size: usize, kernel: usize, (stride, dilation, padding): Slide) -> Window {
    let (before, after) = padding.unwrap_or_else(|| {
        let total = (size.saturating_sub(1) / stride.max(1) * stride + kernel).saturating_sub(size);
        (total / 2, total - total / 2)
    });
    Window::new(size, kernel).stride(stride).dilation(dilation).padding(before, after)
}

macro_rules! convolution {
    ($layer:ident, $rank:expr, |$own:ident| $slides:expr) => {
        impl Sealed for $layer {}

        impl PackedConv<$rank> for $layer {
            fn qforward(&self, input: Tensor<$rank>) -> Tensor<$rank> {
                let Some(parts) = parts(&self.weight, false) else { return self.forward(input) };
                let ($own, sizes, kernel) = (self, input.dims(), self.weight.dims());
                let windows: Vec<_> = (2..)
                    .zip($slides)
                    .map(|(axis, slide)| window(sizes[axis], kernel[axis], slide))
                    .collect();
                let integer = parts.integer((&input, 1), self.bias.as_ref(), &windows, self.groups);
                let output =
                    integer.unwrap_or_else(|| self.forward(faked(parts.input.as_ref(), input, 1)));
                faked(parts.output.as_ref(), output, 1)
            }
        }
    };
}

convolution!(Conv1d, 3, |own| {
    let padding = match own.padding {
        PaddingConfig1d::Same => None,
        PaddingConfig1d::Valid => Some((0, 0)),
        PaddingConfig1d::Explicit(left, right) => Some((left, right)),
    };
    [(own.stride, own.dilation, padding)]
});

convolution!(Conv2d, 4, |own| {
    let padding = match own.padding {
        PaddingConfig2d::Same => [None; 2],
        PaddingConfig2d::Valid => [Some((0, 0)); 2],
        PaddingConfig2d::Explicit(top, left, bottom, right) => {
            [Some((top, bottom)), Some((left, right))]
        }
    };
    [0, 1].map(|axis| (own.stride[axis], own.dilation[axis], padding[axis]))
});

convolution!(Conv3d, 5, |own| {
    let padding = match own.padding {
        PaddingConfig3d::Same => [None; 3],
        PaddingConfig3d::Valid => [Some((0, 0)); 3],
        PaddingConfig3d::Explicit(depth, height, width) => {
            [depth, height, width].map(|side| Some((side, side)))
        }
    };
    [0, 1, 2].map(|axis| (own.stride[axis], own.dilation[axis], padding[axis]))
});
