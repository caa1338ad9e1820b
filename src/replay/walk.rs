//! Finding and replacing the tensors of a function's input or output.

use std::{
    any::Any,
    sync::{Arc, Weak},
};

use burn::{
    backend::DispatchTensor,
    tensor::{Bool, Int, Tensor},
};

use crate::Result;

/// What a [`Replay`](super::Replay) can take and give: tensors, a [`KvStep`](crate::KvStep), and
/// tuples, arrays, `Vec`s, `Option`s and this crate's `Result`s of them. A function that gives a
/// step back stays a plain call.
pub trait Replayable: Walk {}

pub trait Walk: Clone {
    #[must_use]
    fn walk(self, walker: &mut Walker<'_>) -> Self;
}

pub struct Walker<'a> {
    replace: &'a mut dyn FnMut(DispatchTensor) -> DispatchTensor,
    /// Everything but their tensors that tells two values apart.
    pub(crate) constants: Vec<usize>,
    /// Memory that a graph for this value writes to. Once that is dropped, so is the graph.
    pub(crate) dependencies: Vec<Weak<dyn Any + Send + Sync>>,
    /// Whether no graph may serve it.
    pub(crate) is_plain: bool,
    /// Bookkeeping for the host to do when a graph has run in place of the call.
    pub(crate) after_replay: Vec<Box<dyn FnOnce()>>,
}

impl<'a> Walker<'a> {
    #[cfg_attr(not(feature = "cube"), expect(dead_code))]
    pub(super) fn new(replace: &'a mut dyn FnMut(DispatchTensor) -> DispatchTensor) -> Self {
        Self {
            replace,
            constants: Vec::new(),
            dependencies: Vec::new(),
            is_plain: false,
            after_replay: Vec::new(),
        }
    }

    pub(crate) fn add_constant(&mut self, value: usize) {
        self.constants.push(value);
    }

    /// The weak reference keeps the address from being given to another.
    pub(crate) fn depend_on<T: Any + Send + Sync>(&mut self, shared: &Arc<T>) {
        self.add_constant(Arc::as_ptr(shared).addr());
        self.dependencies.push(Arc::downgrade(shared) as _);
    }
}

macro_rules! tensors {
    ($($tensor:ty),*) => {$(
        impl<const D: usize> Replayable for $tensor {}

        impl<const D: usize> Walk for $tensor {
            fn walk(self, walker: &mut Walker<'_>) -> Self {
                walker.is_plain |= self.is_autodiff();
                Self::from_dispatch((walker.replace)(self.into_dispatch()))
            }
        }
    )*};
}

tensors!(Tensor<D>, Tensor<D, Int>, Tensor<D, Bool>);

macro_rules! tuples {
    ($(($($part:ident $index:tt),*)),*) => {$(
        impl<$($part: Replayable),*> Replayable for ($($part,)*) {}

        impl<$($part: Walk),*> Walk for ($($part,)*) {
            fn walk(self, walker: &mut Walker<'_>) -> Self {
                ($(self.$index.walk(walker),)*)
            }
        }
    )*};
}

tuples!((A 0, B 1), (A 0, B 1, C 2), (A 0, B 1, C 2, D 3));

impl<T: Replayable, const N: usize> Replayable for [T; N] {}

impl<T: Walk, const N: usize> Walk for [T; N] {
    fn walk(self, walker: &mut Walker<'_>) -> Self {
        self.map(|part| part.walk(walker))
    }
}

impl<T: Replayable> Replayable for Vec<T> {}

impl<T: Walk> Walk for Vec<T> {
    fn walk(self, walker: &mut Walker<'_>) -> Self {
        walker.add_constant(self.len());
        self.into_iter().map(|part| part.walk(walker)).collect()
    }
}

impl<T: Replayable> Replayable for Option<T> {}

impl<T: Walk> Walk for Option<T> {
    fn walk(self, walker: &mut Walker<'_>) -> Self {
        walker.add_constant(self.is_some().into());
        self.map(|part| part.walk(walker))
    }
}

impl<T: Replayable> Replayable for Result<T> {}

impl<T: Walk> Walk for Result<T> {
    fn walk(self, walker: &mut Walker<'_>) -> Self {
        walker.is_plain |= self.is_err();
        self.map(|part| part.walk(walker))
    }
}

/// The [`Walker::after_replay`] of a value.
#[cfg(feature = "cube")]
pub(super) fn after_replay(value: impl Walk) -> Vec<Box<dyn FnOnce()>> {
    let mut keep = |tensor| tensor;
    let mut walker = Walker::new(&mut keep);
    _ = value.walk(&mut walker);
    walker.after_replay
}
