//! The parameter of a packed weight: a placeholder that survives Burn's saving, loading and moving.

use std::sync::Arc;

use burn::{
    module::{Module, Param},
    tensor::{Device, Tensor},
};

use super::{
    edit::{Edited, Editor, edit_layers},
    matrix::{from_matrix, leaf_like},
    packed_weight::PackedWeight,
    state::{LayerState, LayerStates, Parts},
};
use crate::{
    Recipe, Result,
    burn_shims::{placeholder::Base, tied::Tied},
    quantizer::Quantizer,
    recipe::WeightRole,
};

/// A placeholder that requires a gradient if `like` does, so that a materialized weight trains
/// again.
fn new<const D: usize>(
    name: &str,
    weight: &PackedWeight,
    like: &Tensor<D>,
    swapped: bool,
) -> Tensor<D> {
    let (shape, dtype, packed) = (like.dims(), like.dtype(), weight.clone());
    let decode = move || from_matrix(packed.decode(dtype), shape, swapped);

    leaf_like(
        weight.registered.placeholders.make(name, like, &weight.matrix.device(), decode),
        like,
    )
}

/// Drops a parameter's floats. Burn's own save then stores the decoded weight in their place, and
/// loading those very values leaves the weight packed.
pub(crate) fn with_placeholder<const D: usize>(
    name: &str,
    param: Param<Tensor<D>>,
    weight: &PackedWeight,
    swapped: bool,
) -> Param<Tensor<D>> {
    let (id, values, mapper) = param.consume();
    let (name, shape, placeholder) =
        (name.to_owned(), values.dims(), new(name, weight, &values, swapped));
    // `materialize` keeps these mappers, so they hold no memory of the weight.
    let [(saved, saver), (loaded, loader)] = [(); 2].map(|()| (weight.finder(), mapper.clone()));
    Param::from_mapped_value(id, placeholder, mapper)
        .save_mapper(move |values| {
            let weight = saved(&values.device()).filter(|weight| {
                weight.registered.placeholders.inspect(&values) == Base::Placeholder
            });
            saver.on_save(match weight {
                Some(weight) => weight.decoded(values, swapped),
                None => values,
            })
        })
        .load_mapper(move |values| {
            let values = loader.on_load(values);
            match loaded(&values.device())
                .filter(|weight| weight.decodes_to(&values, shape, swapped))
            {
                Some(weight) => new(&name, &weight, &values, swapped),
                None => values,
            }
        })
}

/// A parameter on its own, with `weight` in the place of its values.
pub(super) fn packed_param<const D: usize>(
    param: Param<Tensor<D>>,
    weight: PackedWeight,
    input: Option<Tied<Quantizer>>,
    role: WeightRole,
    recipe: Option<Arc<Recipe>>,
) -> Param<Tensor<D>> {
    let param = with_placeholder("weight", param, &weight, role.swapped);
    let state =
        LayerState::new(role, recipe, Parts { packed: Some(weight), input, ..Parts::default() });
    LayerStates([(String::new(), state)].into()).attach(param)
}

/// Moves each packed weight, and gives it a placeholder there, which Burn then has no need to move.
pub(crate) fn move_packed<M: Module>(model: M, device: &Device) -> M {
    edit_layers(model, &mut Mover(device)).unwrap_or_else(|rejected| *rejected.model)
}

struct Mover<'a>(&'a Device);

impl Editor for Mover<'_> {
    fn edit<const D: usize>(&mut self, Edited { name, param, state }: Edited<'_, D>) -> Result<()> {
        let Some(weight) = state.parts.packed.take() else { return Ok(()) };
        let weight = state.parts.packed.insert(weight.moved(self.0));
        state.watch.moves = 0;
        *param = param.clone().map(|old| new(name, weight, &old, state.role.swapped));
        Ok(())
    }
}
