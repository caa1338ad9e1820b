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
use crate::{LayerKind, PackedTensor, burn_shims::placeholder, recipe::WeightRole};

/// The layer's packed weight, if nothing else is attached and it takes its input as it comes.
pub(super) fn plain_packed_weight(layer: &Linear) -> Option<&PackedWeight> {
    match parts(&layer.weight, true)? {
        Parts { packed: Some(weight), faked: None, lora: None, input: None, output: None } => {
            weight.takes_plain_inputs().then_some(weight)
        }
        _ => None,
    }
}

fn is_float(layer: &Linear) -> bool {
    layer.weight.reparameterization::<LayerState>().is_none() && layer.weight.adapter().is_none()
}

/// Joins each group of adjacent layers that can be one matrix, with no change to any value.
pub(crate) fn join(layers: &[&Linear]) -> Vec<Linear> {
    let are_alike = |a: &&Linear, b: &&Linear| {
        let schemes = [a, b].map(|layer| {
            plain_packed_weight(layer).map(|weight| weight.registered.layout.scheme())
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
    let matrices = layers.iter().map(|layer| Some(&*plain_packed_weight(layer)?.matrix));
    let mut weight =
        PackedWeight::new(PackedTensor::stacked(&matrices.collect::<Option<Vec<_>>>()?)?);
    weight.is_exact =
        layers.iter().filter_map(|layer| plain_packed_weight(layer)).any(|part| part.is_exact);
    Some(packed_linear(weight, &first.weight, bias))
}

/// A head that shares an embedding's weight.
pub(crate) fn tied(embedding: &Embedding) -> Linear {
    let weight = &embedding.weight;
    match parts(weight, false).and_then(|parts| parts.packed.clone()) {
        Some(packed) => packed_linear(packed, weight, None),
        None => Linear { weight: param_like(weight.val().transpose(), weight), bias: None },
    }
}

fn param_like<const D: usize>(values: Tensor<D>, like: &Param<Tensor<D>>) -> Param<Tensor<D>> {
    Param::initialized(ParamId::new(), leaf_like(values.without_autodiff(), like))
}

fn packed_linear(
    weight: PackedWeight,
    like: &Param<Tensor<2>>,
    bias: Option<Param<Tensor<1>>>,
) -> Linear {
    let [outputs, inputs] = weight.matrix.dims();
    let empty = placeholder::shape_only(&[inputs, outputs], &like.device(), like.dtype());
    let role = WeightRole { kind: LayerKind::Linear, swapped: true, has_qforward: true };
    let recipe = like.reparameterization::<LayerState>().and_then(|state| state.recipe.clone());
    Linear { weight: packed_param(param_like(empty, like), weight, role, recipe), bias }
}
