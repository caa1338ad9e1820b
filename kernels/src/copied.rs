//! Lets a `Copy` struct be taken out of a `Sequence` by value, which CubeCL does not derive.

macro_rules! copied_on_deref {
    ($expand:ty) => {
        impl cubecl::frontend::DerefExpand for $expand {
            type Target = Self;

            fn __expand_deref_method(&self, _: &cubecl::prelude::Scope) -> Self {
                *self
            }
        }
    };
}

pub(crate) use copied_on_deref;
