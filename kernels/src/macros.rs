//! Macros for what CubeCL's own do not offer.

/// Makes kernels call `$device` where they name the plain function `$host`.
macro_rules! in_kernels {
    ($host:ident => $device:ident) => {
        pub(crate) mod $host {
            pub(crate) use super::$device::expand;
        }
    };
}

pub(crate) use in_kernels;

/// Lets a `Copy` struct be taken out of a `Sequence` by value, which CubeCL does not derive.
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
