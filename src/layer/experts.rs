//! Multiplying each token by the experts that were chosen for it.

use burn::{
    module::Param,
    tensor::{DType, IndexingUpdateOp, Int, Tensor},
};
use cubequant::{Layout, Scheme};

use super::{
    matrix::reshaped,
    qforward::{Sealed, fake_quantized, parts},
};
use crate::{
    Result,
    burn_shims::input_capture,
    ops::check::{self, Target},
};

/// The explicit call on a parameter of `[experts, outputs, inputs]`, be it float, prepared or packed.
///
/// ```
/// # use burn::{module::Param, prelude::*};
/// # use burn_cubequant::prelude::*;
/// let device = Device::flex();
/// let experts = Weight::new(Param::from_tensor(Tensor::ones([4, 8, 32], &device)), Role::Experts);
/// let (experts, _) = experts.quantize(&Recipe::new("q8_0".parse()?))?;
/// let chosen = Tensor::from_data([[0, 3], [2, 1], [3, 1]], &device);
/// let output = experts.qmatmul_experts(Tensor::ones([3, 1, 32], &device), chosen)?;
/// assert_eq!(output.dims(), [3, 2, 8]);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
pub trait PackedExperts: Sealed {
    /// Multiplies each token by the experts that its row of `chosen`, `[tokens, k]`, names. `input`
    /// is `[tokens, 1, inputs]`, or `[tokens, k, inputs]` with a row for each choice. The result is
    /// `[tokens, k, outputs]`.
    ///
    /// Nothing is read back from the device, so the call can be [replayed](crate::Replay).
    /// Gradients reach the input, and the weights unless they are packed.
    ///
    /// # Errors
    ///
    /// [`cubequant::Error::Shape`], [`Error::WrongDevice`](crate::Error::WrongDevice), and
    /// [`cubequant::Error::UnsupportedType`] for ids narrower than 32 bits. An id out of range is
    /// [`cubequant::Error::OutOfRange`] on Flex, and gives a row of NaN elsewhere.
    ///
    /// # Panics
    ///
    /// If an activation quantizer cannot take the input, as in [`qforward`](crate::PackedLinear::qforward).
    fn qmatmul_experts(&self, input: Tensor<3>, chosen: Tensor<2, Int>) -> Result<Tensor<3>>;
}

impl PackedExperts for Param<Tensor<3>> {
    fn qmatmul_experts(&self, input: Tensor<3>, chosen: Tensor<2, Int>) -> Result<Tensor<3>> {
        check_operands(self, &input, &chosen)?;
        let Some(parts) = parts(self, false) else {
            let is_empty = input.dims().contains(&0) || chosen.dims().contains(&0);
            let offered =
                (!is_empty).then(|| input_capture::offer_experts(self.id, &input, &chosen));
            return Ok(offered.flatten().unwrap_or_else(|| in_floats(self.val(), input, chosen)));
        };
        let [experts, _, inputs] = self.dims();
        // Under another role, its matrix has other rows.
        let packed = parts.packed.as_ref().filter(|weight| weight.matrix.dims()[1] == inputs);
        let output = match packed {
            Some(weight) => {
                let input = fake_quantized(parts.input.as_ref(), weight.input(input), 2);
                // An input that has its own quantizer must meet the weight as it did in training.
                weight.multiply_experts(experts, input, chosen, parts.input.is_some())?
            }
            None => in_floats(self.val(), fake_quantized(parts.input.as_ref(), input, 2), chosen),
        };
        Ok(fake_quantized(parts.output.as_ref(), output, 2))
    }
}

fn check_operands(
    weight: &Param<Tensor<3>>,
    input: &Tensor<3>,
    chosen: &Tensor<2, Int>,
) -> Result<()> {
    let ([experts, _, inputs], [tokens, k]) = (weight.dims(), chosen.dims());
    if ![[tokens, 1, inputs], [tokens, k, inputs]].contains(&input.dims()) {
        let expected = format!("[{tokens}, 1 or {k}, {inputs}]");
        return Err(cubequant::Error::shape("input", expected, &input.dims()).into());
    }
    let device = weight.device().without_autodiff();
    check::same_device("input", input.device(), device.clone())?;
    check::same_device("chosen", chosen.device(), device.clone())?;
    Target::new(&device, &Layout::new(&Scheme::f16(), &[1])?)?.indices(chosen, experts)
}

/// The product in Burn's own operations, with shapes that do not depend on what was chosen.
///
/// The choices are sorted by expert into tiles of equal height, and each tile meets a copy of its
/// expert in one batched matmul. There are fewer than twice as many tiles as experts.
fn in_floats(weight: Tensor<3>, input: Tensor<3>, chosen: Tensor<2, Int>) -> Tensor<3> {
    let ([experts, outputs, inputs], [tokens, k]) = (weight.dims(), chosen.dims());
    let (choices, shape, dtype) = (tokens * k, [tokens, k, outputs], input.dtype());
    if choices == 0 || weight.dims().contains(&0) {
        return Tensor::zeros(shape, (&input.device(), dtype));
    }
    let ids = chosen.reshape([choices]);
    let inside = ids.clone().clamp(0, experts as i64 - 1);
    let is_outside = inside.clone().not_equal(ids).unsqueeze_dim::<2>(1).expand([choices, outputs]);
    let Tiles { height, owners, slots, sources } = Tiles::new(inside.cast(DType::I32), experts);

    let (count, rows) = (owners.dims()[0], input.dims()[1]);
    let sources = if rows == k { sources } else { sources.div_scalar(k as i64) };
    let tiles = input.reshape([tokens * rows, inputs]).select(0, sources);
    let weights = weight.select(0, owners).cast(dtype).transpose();
    let products = tiles.reshape([count, height, inputs]).matmul(weights);
    let output = products.reshape([count * height, outputs]).select(0, slots);
    reshaped(output.mask_fill(is_outside, f32::NAN), shape)
}

/// Choices, sorted by their expert. A slot is a row of a tile, counted over all tiles.
struct Tiles {
    height: usize,
    /// The expert of each tile.
    owners: Tensor<1, Int>,
    /// The slot of each choice.
    slots: Tensor<1, Int>,
    /// The choice in each slot, and 0 in an empty one.
    sources: Tensor<1, Int>,
}

impl Tiles {
    /// A counting sort, as Burn's `argsort` reads its input back.
    fn new(ids: Tensor<1, Int>, experts: usize) -> Self {
        let ([choices], device) = (ids.dims(), ids.device());
        let height = choices.div_ceil(experts);
        // Each expert leaves at most `height - 1` slots empty.
        let count = (choices + experts * (height - 1)) / height;
        let up_to = |end: usize| Tensor::<1, Int>::arange(0..end as i64, (&device, DType::I32));
        let rows = |values: Tensor<1, Int>, rows| values.unsqueeze::<2>().expand([rows, experts]);
        let columns = |values: Tensor<1, Int>| {
            let [rows] = values.dims();
            values.unsqueeze_dim::<2>(1).expand([rows, experts])
        };

        let is_chosen = columns(ids.clone()).equal(rows(up_to(experts), choices));
        let so_far = is_chosen.int().cast(DType::I32).cumsum(0);
        let totals = so_far.clone().slice_dim(0, choices - 1..).reshape([experts]);
        let tiles = totals.add_scalar(height as i64 - 1).div_scalar(height as i64);
        let ends = tiles.clone().cumsum(0);

        let places = so_far.gather(1, ids.clone().unsqueeze_dim(1)).reshape([choices]) - 1;
        let slots = (ends.clone() - tiles).select(0, ids).mul_scalar(height as i64) + places;
        let has_ended = columns(up_to(count)).greater_equal(rows(ends, count));
        let owners = has_ended.int().sum_dim(1).reshape([count]).clamp_max(experts as i64 - 1);
        let sources = Tensor::<1, Int>::zeros([count * height], (&device, DType::I32))
            .select_assign(0, slots.clone(), up_to(choices), IndexingUpdateOp::Add);
        Self { height, owners, slots, sources }
    }
}
