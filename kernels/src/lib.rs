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

mod attention;
mod bits;
mod copied;
pub mod device;
mod element;
mod error;
mod exact;
mod fit;
mod format;
mod fused;
mod ggml;
mod histogram;
mod host;
mod integer_layer;
mod layout;
mod learned;
mod noise;
mod octets;
mod packed;
mod params;
pub mod reference;
mod scale;
mod scheme;
mod step;
pub mod testing;

pub use attention::{AttentionInput, AttentionLayer, KvLayout, RotaryPairs, RotaryShape};
pub use cubecl;
pub use element::minifloat::FloatType;
pub use error::{Error, Result};
pub use format::{Mapping, PowerRounding};
pub use fused::{Activation, Fused};
pub use histogram::HISTOGRAM_BINS;
pub use host::Host;
pub use integer_layer::{IntegerLayer, Window};
pub use layout::Layout;
pub use packed::{Packed, Words};
pub use params::Params;
pub use scale::ScaleType;
pub use scheme::{Granularity, Scheme, SchemeBuilder};
