//! What Burn holds as a packed weight's own tensor: one NaN, repeated by a stride of 0.
//!
//! Layers read its shape and type. It is NaN so that code which bypasses `Param::val` fails visibly.

use burn::{
    module::{Module, ModuleMapper, Param},
    tensor::{DType, Device, Tensor},
};

use super::{survey::survey, weight::PackedWeight};

pub(crate) fn of<const D: usize>(shape: &[usize], device: &Device, dtype: DType) -> Tensor<D> {
    let shape: [usize; D] = std::array::from_fn(|axis| shape[axis]);
    Tensor::<D>::full([1; D], f32::NAN, (device, dtype)).expand(shape)
}

fn like<const D: usize>(values: &Tensor<D>, shape: [usize; D]) -> Tensor<D> {
    of(&shape, &values.device(), values.dtype())
}

fn is_placeholder<const D: usize>(values: &Tensor<D>) -> bool {
    let first = || values.clone().slice([1; D].map(|end| 0..end)).try_into_scalar::<f32>();
    values.shape().num_elements() > 0 && first().is_ok_and(f32::is_nan)
}

/// Drops a parameter's floats. Burn's own save then stores the decoded weight in their place.
pub(crate) fn replace<const D: usize>(
    param: Param<Tensor<D>>,
    weight: &PackedWeight,
    swapped: bool,
) -> Param<Tensor<D>> {
    let (id, values, mapper) = param.consume();
    let find = weight.finder();
    Param::from_mapped_value(id, like(&values, values.dims()), mapper.clone())
        .set_require_grad(false)
        .save_mapper(move |values| {
            // `materialize` keeps this mapper, but gives the parameter real values again.
            mapper.on_save(match find().filter(|_| is_placeholder(&values)) {
                Some(weight) => weight.decoded(values, swapped),
                None => values,
            })
        })
}

/// Runs `change` with each placeholder at one element, because moving a tensor fills in its strides.
pub(super) fn while_shrunk<M: Module>(model: M, change: impl FnOnce(M) -> M) -> M {
    let shapes: Vec<_> = survey(&model)
        .into_iter()
        .map(|param| param.packed().is_some().then_some(param.shape))
        .collect();
    let shrunk = shapes.iter().map(|shape| shape.as_ref().map(|shape| vec![1; shape.len()]));
    change(model.map(&mut Resize(shrunk))).map(&mut Resize(shapes.into_iter()))
}

/// Has a new shape for each parameter that is packed.
struct Resize<I>(I);

impl<I: Iterator<Item = Option<Vec<usize>>>> ModuleMapper for Resize<I> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        match self.0.next().flatten().and_then(|shape| shape.try_into().ok()) {
            Some(shape) => param.map(|values| like(&values, shape)),
            None => param,
        }
    }
}
