//! Tests of the crate as its users see it, on every backend that is compiled in.

#[macro_use]
mod common;
mod bad_input;
mod conformance;
mod faults;
#[cfg(feature = "cube")]
mod formats;
mod fusion;
mod model;
mod recipe;
mod tensor;
