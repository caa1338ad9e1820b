//! Lets calibration see what a `Linear` is called with on this thread, and answer in its place.

use std::cell::Cell;

use burn::{module::ParamId, tensor::Tensor};

/// Gets a weight's id and the input's rows. It may give their product with the weight.
pub(super) type Tap = Box<dyn FnMut(ParamId, Tensor<2>) -> Option<Tensor<2>>>;

thread_local! {
    static TAP: Cell<Option<Tap>> = const { Cell::new(None) };
}

/// For the rest of this thread's life.
pub(super) fn install(tap: Tap) {
    TAP.set(Some(tap));
}

pub(super) fn offer(weight: ParamId, rows: &Tensor<2>) -> Option<Tensor<2>> {
    let mut tap = TAP.take()?;
    let product = tap(weight, rows.clone());
    TAP.set(Some(tap));
    product
}
