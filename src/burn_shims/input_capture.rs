//! A forward hook for the explicit calls, as Burn has none: calibration sees each input on this
//! thread, and may supply the product.

use std::{cell::Cell, ptr::NonNull};

use burn::{
    module::ParamId,
    tensor::{Int, Tensor},
};

/// An input that is about to be multiplied by a float weight.
pub(crate) struct Call {
    pub weight: ParamId,
    /// Whether the call takes the parameter as `[inputs, outputs]`.
    pub swapped: bool,
    /// The input, with its last axis as the columns.
    pub rows: Tensor<2>,
    /// The input's own shape.
    pub shape: Vec<usize>,
    /// Each token's experts, if the weight has some.
    pub chosen: Option<Tensor<2, Int>>,
}

/// Gives the product's rows. With `None`, the layer computes them itself.
type Hook<'a> = dyn FnMut(Call) -> Option<Tensor<2>> + 'a;

thread_local! {
    /// It is empty while a hook runs, so a hook may switch to a coroutine that has another.
    static HOOK: Cell<Option<NonNull<Hook<'static>>>> = const { Cell::new(None) };
}

#[cfg_attr(target_family = "wasm", allow(dead_code, reason = "no lane runs there"))]
pub(crate) fn with(hook: &mut Hook<'_>, work: impl FnOnce()) {
    struct Removal;

    impl Drop for Removal {
        fn drop(&mut self) {
            HOOK.set(None);
        }
    }

    let _removal = Removal;
    // SAFETY: only the lifetime changes, and the pointer is removed before the borrow ends.
    HOOK.set(Some(unsafe {
        std::mem::transmute::<NonNull<Hook<'_>>, NonNull<Hook<'static>>>(hook.into())
    }));
    work();
}

/// `input` is not empty, and has the weight's inputs on its last axis. The product has a row for
/// each of its rows.
pub(crate) fn offer<const D: usize>(
    weight: ParamId,
    input: &Tensor<D>,
    swapped: bool,
) -> Option<Tensor<2>> {
    call(weight, input, swapped, None)
}

/// `input` is `[tokens, 1 or k, inputs]`, `chosen` is `[tokens, k]`, and neither is empty. The
/// product is `[tokens, k, outputs]`.
pub(crate) fn offer_experts(
    weight: ParamId,
    input: &Tensor<3>,
    chosen: &Tensor<2, Int>,
) -> Option<Tensor<3>> {
    let (product, [tokens, count]) = (call(weight, input, false, Some(chosen))?, chosen.dims());
    let outputs = product.dims()[1];
    Some(product.reshape([tokens, count, outputs]))
}

fn call<const D: usize>(
    weight: ParamId,
    input: &Tensor<D>,
    swapped: bool,
    chosen: Option<&Tensor<2, Int>>,
) -> Option<Tensor<2>> {
    let mut hook = HOOK.take()?;
    let shape = input.dims().to_vec();
    let rows = input.clone().reshape([shape[..D - 1].iter().product(), shape[D - 1]]);
    let call = Call { weight, swapped, rows, shape, chosen: chosen.cloned() };
    // SAFETY: `with` still borrows it, and it was taken, so nothing else calls it.
    let product = unsafe { hook.as_mut() }(call);
    HOOK.set(Some(hook));
    product
}
