//! Making one `Linear` of several that share their input.

use burn::{
    module::{Param, ParamId},
    nn::{Embedding, Linear},
    tensor::Tensor,
};

use super::{
    matrix::leaf_like,
    packed_param::packed_param,
    packed_weight::PackedWeight,
    qforward::parts,
    state::{LayerState, Parts},
};
use crate::{
    LayerKind, PackedTensor, Scheme,
    burn_shims::{placeholder, tied::Tied},
    quantizer::Quantizer,
    recipe::WeightRole,
};

/// The layer's packed weight, if it takes its input as it comes, and the scheme of any quantizer of that
/// input. It is `None` if more is attached, or the quantizer is one that the matmul cannot stand for.
pub(super) fn fusable(layer: &Linear) -> Option<(&PackedWeight, Option<&Scheme>)> {
    let Parts { packed: Some(weight), faked: None, lora: None, input, output: None } =
        parts(&layer.weight, true)?
    else {
        return None;
    };
    let scheme = match input {
        Some(quantizer) => {
            Some(quantizer.stateless_scheme().filter(|scheme| weight.fuses(scheme))?)
        }
        None => None,
    };
    weight.takes_plain_inputs().then_some((weight, scheme))
}

fn is_float(layer: &Linear) -> bool {
    layer.weight.reparameterization::<LayerState>().is_none() && layer.weight.adapter().is_none()
}

/// Joins each group of adjacent layers that can be one matrix, with no change to any value.
pub(crate) fn join(layers: &[&Linear]) -> Vec<Linear> {
    let are_alike = |a: &&Linear, b: &&Linear| {
        let schemes = [a, b].map(|layer| {
            fusable(layer).map(|(weight, inputs)| (weight.registered.layout.scheme(), inputs))
        });
        let same_kind =
            (is_float(a) && is_float(b)) || (schemes[0].is_some() && schemes[0] == schemes[1]);
        same_kind && a.weight.dtype() == b.weight.dtype()
    };
    let groups = layers.chunk_by(are_alike).flat_map(|group| match joined(group) {
        Some(layer) => vec![layer],
        None => group.iter().copied().cloned().collect(),
    });
    groups.collect()
}

fn joined(layers: &[&Linear]) -> Option<Linear> {
    let [first, _, ..] = layers else { return None };
    let (device, dtype) = (first.weight.device(), first.weight.dtype());
    let bias = layers.iter().find_map(|layer| layer.bias.as_ref()).map(|found| {
        let biases = layers.iter().map(|layer| match &layer.bias {
            Some(bias) => bias.val().cast(dtype),
            None => Tensor::zeros([layer.weight.dims()[1]], (&device, dtype)),
        });
        param_like(Tensor::cat(biases.collect(), 0), found)
    });
    if is_float(first) {
        // With a row for each output, as checkpoints have it.
        let rows = layers.iter().map(|layer| layer.weight.val().transpose());
        let weight = param_like(Tensor::cat(rows.collect(), 0).transpose(), &first.weight);
        return Some(Linear { weight, bias });
    }
    let matrices = layers.iter().map(|layer| Some(&*fusable(layer)?.0.matrix));
    let mut weight =
        PackedWeight::new(PackedTensor::stacked(&matrices.collect::<Option<Vec<_>>>()?)?);
    weight.is_exact = layers.iter().filter_map(|layer| fusable(layer)).any(|part| part.0.is_exact);
    let input = parts(&first.weight, true)?.input.clone();
    Some(packed_linear(weight, input, &first.weight, bias))
}

/// A head that shares an embedding's weight.
pub(crate) fn tied(embedding: &Embedding) -> Linear {
    let weight = &embedding.weight;
    match parts(weight, false).and_then(|parts| parts.packed.clone()) {
        Some(packed) => packed_linear(packed, None, weight, None),
        None => Linear { weight: param_like(weight.val().transpose(), weight), bias: None },
    }
}

fn param_like<const D: usize>(values: Tensor<D>, like: &Param<Tensor<D>>) -> Param<Tensor<D>> {
    Param::initialized(ParamId::new(), leaf_like(values.without_autodiff(), like))
}

fn packed_linear(
    weight: PackedWeight,
    input: Option<Tied<Quantizer>>,
    like: &Param<Tensor<2>>,
    bias: Option<Param<Tensor<1>>>,
) -> Linear {
    let [outputs, inputs] = weight.matrix.dims();
    let empty = placeholder::shape_only(&[inputs, outputs], &like.device(), like.dtype());
    let role = WeightRole { kind: LayerKind::Linear, swapped: true, has_qforward: true };
    let recipe = like.reparameterization::<LayerState>().and_then(|state| state.recipe.clone());
    Linear { weight: packed_param(param_like(empty, like), weight, input, role, recipe), bias }
}
