//! Learning about a parameter from its load mapper, which Burn keeps private.
//!
//! A copy of the parameter loads a tiny tensor, and the result shows what the mapper does. A load
//! mapper also survives `Param::map`, which drops a reparameterization, so it can carry a tag.

use std::{
    any::Any,
    cell::Cell,
    sync::{Arc, Weak},
};

use burn::{
    module::{Module, Param},
    tensor::{Device, Tensor},
};

type Tag = Weak<dyn Any + Send + Sync>;

thread_local! {
    /// The tag of the tagged parameter that this thread loaded last.
    static LOADED: Cell<Option<Tag>> = const { Cell::new(None) };
}

/// A copy of the parameter that has loaded a tensor of shape `[1, 2, ..]`, and its tag. A lazy
/// parameter stays lazy.
fn trial_load<const D: usize>(param: &Param<Tensor<D>>) -> (Param<Tensor<D>>, Option<Tag>) {
    let shape = std::array::from_fn::<_, D, _>(|axis| axis + 1);
    LOADED.take();
    let loaded =
        param.clone().transform_for_load(Tensor::empty(shape, &param.lazy_device()), param.id);
    (loaded, LOADED.take())
}

/// Whether the weight of a `Linear` has `LinearLayout::Col`.
pub(crate) fn saves_transposed<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    trial_load(param).0.base().dims()[0] != 1
}

/// Marks the parameter with a weak reference, which [`tag_of`] finds.
pub(crate) fn tagged<const D: usize>(param: Param<Tensor<D>>, tag: Tag) -> Param<Tensor<D>> {
    let (_, _, mapper) = trial_load(&param).0.consume();
    param.load_mapper(move |values| {
        let values = mapper.on_load(values);
        LOADED.set(Some(tag.clone()));
        values
    })
}

pub(crate) fn tag_of<T: Any + Send + Sync, const D: usize>(
    param: &Param<Tensor<D>>,
) -> Option<Arc<T>> {
    trial_load(param).1?.upgrade()?.downcast().ok()
}

/// Whether this thread has loaded a tagged parameter since it last asked.
pub(crate) fn has_just_loaded() -> bool {
    LOADED.take().is_some()
}

/// Lets a `LinearLayout::Col` weight load a record. Burn checks a record against an initialized
/// weight's shape before it transposes it, so such a weight is made lazy again.
pub(crate) fn loadable<const D: usize>(param: Param<Tensor<D>>) -> Param<Tensor<D>> {
    if !cfg!(feature = "autodiff") || D != 2 || !param.is_initialized() || !saves_transposed(&param)
    {
        return param;
    }
    let trains =
        if param.is_autodiff() { param.clone() } else { param.clone().train() }.is_require_grad();
    let (id, values, loader) = param.consume();
    let (mut shape, device, saver) = (values.dims(), values.device(), loader.clone());
    shape.swap(0, 1);
    let init =
        move |device: &Device, trains| values.to_device(device).detach().set_require_grad(trains);
    Param::uninitialized(id, init, device, trains, shape.into())
        .load_mapper(move |values| loader.on_load(values))
        .save_mapper(move |values| saver.on_save(values))
}
