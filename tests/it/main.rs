//! Tests of the crate as its users see it, on every backend that is compiled in.

#[macro_use]
mod common;
mod bad_input;
#[cfg(feature = "autodiff")]
mod conformance;
#[cfg(all(feature = "autodiff", feature = "flex"))]
mod custom;
mod faults;
#[cfg(feature = "flex")]
mod files;
#[cfg(feature = "flex")]
mod flex;
mod formats;
#[cfg(feature = "cube")]
mod fusion;
#[cfg(all(feature = "autodiff", feature = "flex"))]
mod generation;
#[cfg(all(feature = "autodiff", feature = "flex"))]
mod habits;
#[cfg(all(feature = "autodiff", feature = "flex"))]
mod llm;
mod model;
#[cfg(all(feature = "autodiff", feature = "flex"))]
mod modules;
mod recipe;
#[cfg(all(feature = "autodiff", feature = "flex"))]
mod steps;
mod tensor;
#[cfg(all(feature = "autodiff", feature = "flex"))]
mod training;
