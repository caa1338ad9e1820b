//! A forward hook for `Linear::qforward`, as Burn has none: calibration sees each input on this
//! thread, and may supply the product.

use std::{cell::Cell, ptr::NonNull};

use burn::{module::ParamId, tensor::Tensor};

/// Gets a weight's id and the input's rows. With `None`, the layer computes their product itself.
type Hook<'a> = dyn FnMut(ParamId, Tensor<2>) -> Option<Tensor<2>> + 'a;

thread_local! {
    /// It is empty while a hook runs, so a hook may switch to a coroutine that has another.
    static HOOK: Cell<Option<NonNull<Hook<'static>>>> = const { Cell::new(None) };
}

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

pub(crate) fn offer(weight: ParamId, rows: &Tensor<2>) -> Option<Tensor<2>> {
    let mut hook = HOOK.take()?;
    // SAFETY: `with` still borrows it, and it was taken, so nothing else calls it.
    let product = unsafe { hook.as_mut() }(weight, rows.clone());
    HOOK.set(Some(hook));
    product
}
