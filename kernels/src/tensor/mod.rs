//! A packed tensor: its layout, its qparams and its buffers.

pub(crate) mod layout;
pub(crate) mod packed;
pub(crate) mod params;
