//! Quantization kernels for CubeCL, with no dependency on Burn.
//!
//! A [`Scheme`] and a shape give a [`Layout`], which says where every code and scale of a
//! [`Packed`] tensor is. Three executors work on that layout and give the same codes:
//!
//! - [`reference`](mod@reference): plain scalar loops, the specification;
//! - [`device`]: `#[cube]` kernels for any CubeCL runtime;
//! - [`Host`]: threads and SIMD on slices.
//!
//! ```
//! use cubequant::{Host, Layout};
//!
//! let layout = Layout::new(&"int4-g4".parse()?, &[1, 6])?;
//! let packed = Host::new().quantize(&[7.0, 1.0, 2.0, 3.0, 14.0, -2.0], &layout, None)?;
//! assert_eq!(packed.codes(), [7, 1, 2, 3, 7, -1]);
//! assert_eq!(packed.params().scales, [1.0, 2.0]);
//! # Ok::<(), cubequant::Error>(())
//! ```
//!
//! Items that are hidden from these pages serve `burn-cubequant`, and may change in any release.
//! Running out of memory, on the host or on a device, is not an [`Error`].

pub mod device;
mod error;
mod format;
mod host;
mod layers;
mod macros;
pub mod reference;
mod rules;
mod scheme;
mod tensor;
pub mod testing;

pub use cubecl;
pub use error::{Error, Result};
pub use format::{
    PowerRounding,
    element::{integer::Mapping, minifloat::FloatType},
    scale::ScaleType,
};
pub use host::Host;
pub use layers::{
    attention::{AttentionInput, AttentionLayer, KvLayout, RotaryPairs, RotaryShape},
    experts::ExpertsLayer,
    fused::{Activation, Fused},
    w8a8::{W8A8Layer, Window},
};
pub use rules::histogram::HISTOGRAM_BINS;
pub use scheme::{Granularity, Scheme, SchemeBuilder};
pub use tensor::{
    layout::Layout,
    packed::{Packed, Words},
    params::Params,
};
