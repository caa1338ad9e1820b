//! Every workaround for something that Burn or CubeCL lacks. `docs/architecture.md` says which
//! change there would remove each.

#[cfg(feature = "cube")]
pub(crate) mod buffer_owners;
#[cfg(feature = "cube")]
pub(crate) mod capture_mode;
#[cfg(target_family = "wasm")]
mod constructors;
#[cfg(feature = "flex")]
pub(crate) mod decoded_weights;
#[cfg(all(feature = "cube", not(target_family = "wasm")))]
pub(crate) mod disk_cache;
#[cfg(feature = "cube")]
pub(crate) mod fuser;
#[cfg(feature = "cube")]
pub(crate) mod fusion_queue;
pub(crate) mod input_capture;
pub(crate) mod load_probe;
pub(crate) mod lora_scale;
pub(crate) mod mapper_probe;
pub(crate) mod norm_epsilon;
pub(crate) mod placeholder;
pub(crate) mod private_fields;
pub(crate) mod readback;
pub(crate) mod state_access;
pub(crate) mod tied;
pub(crate) mod untuned_matmul;
#[cfg(all(feature = "wgpu", target_family = "wasm"))]
pub(crate) mod webgpu;
pub(crate) mod weight_registry;
