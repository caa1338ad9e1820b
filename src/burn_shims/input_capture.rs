//! Lets calibration see what a `Linear` is called with on this thread, and answer in its place.

use std::{cell::Cell, ptr::NonNull};

use burn::{module::ParamId, tensor::Tensor};

/// Gets a weight's id and the input's rows. It may give their product with the weight.
type Tap<'a> = dyn FnMut(ParamId, Tensor<2>) -> Option<Tensor<2>> + 'a;

thread_local! {
    /// It is empty while a tap runs, so a tap may switch to a coroutine that has another.
    static TAP: Cell<Option<NonNull<Tap<'static>>>> = const { Cell::new(None) };
}

pub(super) fn with(tap: &mut Tap<'_>, work: impl FnOnce()) {
    struct Removal;

    impl Drop for Removal {
        fn drop(&mut self) {
            TAP.set(None);
        }
    }

    let _removal = Removal;
    // SAFETY: only the lifetime changes, and the pointer is removed before the borrow ends.
    TAP.set(Some(unsafe {
        std::mem::transmute::<NonNull<Tap<'_>>, NonNull<Tap<'static>>>(tap.into())
    }));
    work();
}

pub(super) fn offer(weight: ParamId, rows: &Tensor<2>) -> Option<Tensor<2>> {
    let mut tap = TAP.take()?;
    // SAFETY: `with` still borrows it, and it was taken, so nothing else calls it.
    let product = unsafe { tap.as_mut() }(weight, rows.clone());
    TAP.set(Some(tap));
    product
}
