//! Calls on stock layers and on parameters that use a packed weight directly, and quantize activations.

use burn::{
    module::Param,
    nn::{Embedding, Linear},
    tensor::{
        Int, Tensor,
        module::{embedding, linear},
    },
};
use cubequant::{Fused, Granularity, Window};

use super::{
    matrix::{as_rows, reshaped},
    packed_weight::{PackedWeight, is_byte},
    state::{LayerState, Parts},
};
use crate::{
    burn_shims::{input_capture, tied::Tied},
    quantizer::{Quantizer, non_finite},
};

/// The explicit call on Burn's `Linear`, and on `PositionWiseFeedForward`, `SwiGlu` and `Activation`,
/// which pass it on to each `Linear` that they have.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # use burn_cubequant::prelude::*;
/// let device = Device::flex();
/// let (layer, _) = LinearConfig::new(64, 8).init(&device).quantize(&Recipe::new("int4".parse()?))?;
/// layer.qforward(Tensor::<2>::ones([1, 64], &device));
/// assert_eq!(layer.packed_usage()["weight"].decoded, 0);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
pub trait PackedLinear: Sealed {
    /// `forward`, from the packed weight on every backend, Flex included, and with no float copy
    /// kept for the backward pass. It also quantizes the input and the output, if the recipe says
    /// so. On a float layer it is `forward`.
    ///
    /// # Panics
    ///
    /// Where `forward` would, and if an activation quantizer cannot take the input: one of Burn's own
    /// quantized tensors, one past the device's limit, or one on another device than its scales.
    fn qforward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D>;
}

/// The explicit calls on Burn's `Embedding`. They work on a float layer too.
///
/// ```
/// # use burn::{nn::EmbeddingConfig, prelude::*};
/// # use burn_cubequant::prelude::*;
/// let table = EmbeddingConfig::new(100, 64).init(&Device::flex());
/// let (table, _) = table.quantize(&Recipe::new("int8-g32".parse()?))?;
/// let hidden = table.qforward(Tensor::from_data([[3, 7]], &Device::flex()));
/// assert_eq!(table.qlogits(hidden).dims(), [1, 2, 100]);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
pub trait PackedEmbedding: Sealed {
    /// `forward`, decoding only the rows that are asked for. Off Flex, an id out of range gives a
    /// row of NaN.
    ///
    /// # Panics
    ///
    /// Where `forward` would.
    fn qforward(&self, ids: Tensor<2, Int>) -> Tensor<3>;

    /// A tied output head: `hidden · weightᵀ`.
    ///
    /// # Panics
    ///
    /// Where Burn's `matmul` would.
    fn qlogits<const D: usize>(&self, hidden: Tensor<D>) -> Tensor<D>;
}

/// The explicit calls on a custom layer's matrix, be it float, prepared or packed. Each is to a
/// parameter what `qforward` is to a stock layer. A call that does not suit the parameter's
/// [`Role`](crate::Role) is still right, but decodes it, and quantizes no activations.
///
/// ```
/// # use burn::{module::Param, prelude::*};
/// # use burn_cubequant::prelude::*;
/// let device = Device::flex();
/// let table = Weight::new(Param::from_tensor(Tensor::ones([100, 64], &device)), Role::Table);
/// let (table, _) = table.quantize(&Recipe::new("int8-g32".parse()?))?;
/// let hidden = table.qlookup(Tensor::from_data([[3, 7]], &device));
/// assert_eq!(table.qmatmul_transposed(hidden).dims(), [1, 2, 100]);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
pub trait PackedParam: Sealed {
    /// `input · self`, for a parameter of `[inputs, outputs]`.
    ///
    /// # Panics
    ///
    /// Where a `Linear`'s [`qforward`](PackedLinear::qforward) would.
    fn qmatmul<const D: usize>(&self, input: Tensor<D>) -> Tensor<D>;

    /// `input · selfᵀ`, for a parameter of `[outputs, inputs]`, or a table that is also a head.
    ///
    /// # Panics
    ///
    /// Where a `Linear`'s [`qforward`](PackedLinear::qforward) would.
    fn qmatmul_transposed<const D: usize>(&self, input: Tensor<D>) -> Tensor<D>;

    /// A table's rows for `[batch, length]` ids. Off Flex, an id out of range gives a row of NaN if
    /// the table is packed.
    ///
    /// # Panics
    ///
    /// Where an `Embedding` would.
    fn qlookup(&self, ids: Tensor<2, Int>) -> Tensor<3>;
}

pub trait Sealed {}

impl<const D: usize> Sealed for Param<Tensor<D>> {}
impl Sealed for Linear {}
impl Sealed for Embedding {}

/// What is attached to the parameter, if its axes are in this order.
pub(crate) fn parts<const D: usize>(param: &Param<Tensor<D>>, swapped: bool) -> Option<&Parts> {
    let state = param.reparameterization::<LayerState>()?;
    state.note_qforward();
    (state.role.swapped == swapped).then(|| state.parts_for(param))
}

/// Fake-quantizes activations, as a matrix with a row for each index of the axes before `split`.
pub(super) fn fake_quantized<const D: usize>(
    quantizer: Option<&Tied<Quantizer>>,
    values: Tensor<D>,
    split: usize,
) -> Tensor<D> {
    let shape = values.dims();
    let Some(quantizer) = quantizer.filter(|_| !shape.contains(&0)) else { return values };
    let rows = |values| as_rows(values, split);
    let quantized = || -> crate::Result<_> {
        if quantizer.observes_unpadded(&values, split, rows)? {
            return Ok(values);
        }
        Ok(reshaped(quantizer.forward_activations(rows(values))?, shape))
    };
    quantized().unwrap_or_else(|error| panic!("qforward: {error}"))
}

/// The layer's output in integer arithmetic, if its weight and input are both 8-bit integers and no
/// gradient is wanted. A `Linear` has no `windows`.
pub(super) fn w8a8<const D: usize, const E: usize>(
    parts: &Parts,
    input: &Tensor<D>,
    bias: Option<&Param<Tensor<1>>>,
    windows: &[Window],
    groups: usize,
) -> Option<Tensor<E>> {
    let (weight, quantizer) = parts.packed.as_ref().zip(parts.input.as_ref())?;
    if input.is_autodiff()
        || !quantizer.is_settled()
        || input.dims().contains(&0)
        || parts.lora.is_some()
        || !is_byte(quantizer.scheme())
        || !is_byte(weight.matrix.layout().scheme())
    {
        return None;
    }
    let mut rows = as_rows(input.clone(), if windows.is_empty() { D - 1 } else { 1 });
    let marks = non_finite(&rows);
    // An infinity would ruin a scale that other rows share.
    let shares_scale = *quantizer.scheme().granularity() != Granularity::Axis(0);
    if let Some(marks) = marks.as_ref().filter(|_| shares_scale && !quantizer.settings.is_static())
    {
        rows = rows.mask_fill(marks.clone(), 0.0);
    }
    let packed = quantizer.quantize(rows).ok()??;
    let output: Tensor<E> =
        packed.w8a8(&weight.matrix, bias.map(Param::val), windows, groups).ok()?;
    weight.registered.count_w8a8();
    // Codes have no NaN, so the rows that had one get it back here.
    let shape = output.dims();
    let by_row = std::array::from_fn::<_, E, _>(|axis| if axis == 0 { shape[0] } else { 1 });
    let marks = marks.map(|marks| marks.any_dim(1).reshape(by_row).expand(shape));
    Some(marks.into_iter().fold(output, |output, marks| output.mask_fill(marks, f32::NAN)))
}

impl PackedLinear for Linear {
    fn qforward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        multiply(&self.weight, true, self.bias.as_ref(), input)
    }
}

impl PackedEmbedding for Embedding {
    fn qforward(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        self.weight.qlookup(ids)
    }

    fn qlogits<const D: usize>(&self, hidden: Tensor<D>) -> Tensor<D> {
        self.weight.qmatmul_transposed(hidden)
    }
}

impl PackedParam for Param<Tensor<2>> {
    fn qmatmul<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        multiply(self, true, None, input)
    }

    fn qmatmul_transposed<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        multiply(self, false, None, input)
    }

    fn qlookup(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        let [batch, length] = ids.dims();
        let packed = parts(self, false).filter(|parts| parts.lora.is_none());
        let gathered = packed.and_then(|parts| parts.packed.as_ref()).and_then(|weight| {
            let rows = weight.gather(ids.clone().flatten(0, 1), self.dtype()).ok()?;
            Some(reshaped(rows, [batch, length, weight.matrix.dims()[1]]))
        });
        gathered.unwrap_or_else(|| embedding(self.val(), ids))
    }
}

/// `input · param + bias` if `swapped`, and else with the parameter's transpose.
fn multiply<const D: usize>(
    param: &Param<Tensor<2>>,
    swapped: bool,
    bias: Option<&Param<Tensor<1>>>,
    input: Tensor<D>,
) -> Tensor<D> {
    let [inputs, outputs] = [!swapped, swapped].map(|axis| param.dims()[usize::from(axis)]);
    let mut shape = input.dims();
    let is_sound = std::mem::replace(&mut shape[D - 1], outputs) == inputs && !shape.contains(&0);
    let plainly = |input: Tensor<D>| {
        let weight = if swapped { param.val() } else { param.val().transpose() };
        match is_sound {
            // As a matrix, because Flex would copy a transposed weight to give it more axes.
            true => reshaped(linear(as_rows(input, D - 1), weight, bias.map(Param::val)), shape),
            false => linear(input, weight, bias.map(Param::val)),
        }
    };
    let Some(parts) = parts(param, swapped) else {
        let offered = is_sound.then(|| input_capture::offer(param.id, &input, swapped)).flatten();
        return offered
            .map_or_else(|| plainly(input), |rows| reshaped(with_bias(bias, rows), shape));
    };
    let output =
        match parts.packed.as_ref().filter(|weight| weight.matrix.check_matmul(&input).is_ok()) {
            Some(weight) => {
                let input = weight.input(input);
                let in_integers = w8a8::<D, 2>(parts, &input, bias, &[], 1);
                let rounded = in_integers.map(|rows| reshaped(rows, shape));
                let rounded = rounded.or_else(|| rounded_in_matmul(weight, parts, &input, bias));
                rounded.unwrap_or_else(|| with_bias(bias, in_floats(weight, parts, input)))
            }
            None => plainly(fake_quantized(parts.input.as_ref(), input, D - 1)),
        };
    fake_quantized(parts.output.as_ref(), output, D - 1)
}

/// The layer's output, if its input's quantizer can be a part of the matmul.
fn rounded_in_matmul<const D: usize>(
    weight: &PackedWeight,
    parts: &Parts,
    input: &Tensor<D>,
    bias: Option<&Param<Tensor<1>>>,
) -> Option<Tensor<D>> {
    let scheme = parts.input.as_ref()?.stateless_scheme()?;
    let wants_gradient = input.is_autodiff() || bias.is_some_and(|bias| bias.is_autodiff());
    let suits = !wants_gradient && parts.lora.is_none() && !input.dims().contains(&0);
    let steps = Fused { bias, ..Fused::default() };
    (suits && weight.fuses(scheme))
        .then(|| weight.multiply_fused(input.clone(), Some(scheme), steps, None))
}

fn in_floats<const D: usize>(weight: &PackedWeight, parts: &Parts, input: Tensor<D>) -> Tensor<D> {
    let input = fake_quantized(parts.input.as_ref(), input, D - 1);
    // An input that has its own quantizer must meet the weight as it did in training.
    let mut output = match parts.input {
        Some(_) => weight.multiply_exactly(input.clone()),
        None => weight.multiply(input.clone()),
    };
    if let Some(adapter) = &parts.lora {
        let (down, dtype) = (weight.stored(adapter.a.val(), 0), input.dtype());
        let narrow = linear(input.cast(down.dtype()), down, None) * adapter.scale;
        output = output + linear(narrow, adapter.b.val(), None).cast(dtype);
    }
    output
}

fn with_bias<const D: usize>(bias: Option<&Param<Tensor<1>>>, output: Tensor<D>) -> Tensor<D> {
    bias.iter().fold(output, |output, bias| output + bias.val().unsqueeze())
}
