//! Linear layers and convolutions on two operands of 8-bit integers.
//!
//! Kernels multiply each code minus 128, which is a signed byte. Zero points are then removed by `Σ
//! (a - za)(w - zw) = Σ aw - za Σ w - zw Σ a + K za zw`, in arithmetic that may wrap on the way.

mod dot;
mod mma;
mod operands;
mod patches;
mod tiling;
mod wgmma;

use cubecl::{prelude::*, server::Handle, std::tensor::TensorHandle};

use self::operands::{Matrix, Product};
pub(super) use self::patches::words as patch_words;
use crate::{Packed, W8A8Layer};

/// `bias` and `output` are dense, and `output` is not empty.
pub(super) fn launch(
    client: &Client,
    layer: &W8A8Layer,
    [input, weight]: [&Packed<Handle>; 2],
    bias: Option<&TensorHandle>,
    output: &TensorHandle,
) {
    let product = Product {
        client,
        layer,
        input: match layer.windows.is_empty() && layer.groups == 1 {
            true => Matrix::of(input),
            false => patches::launch(client, layer, input),
        },
        weight: Matrix::of(weight),
        params: [&input.params, &weight.params],
        bias,
        output,
    };
    if wgmma::is_suited(&product) {
        wgmma::launch(&product);
    } else if mma::is_suited(client, layer) {
        mma::launch(&product);
    } else {
        dot::launch(&product);
    }
}
