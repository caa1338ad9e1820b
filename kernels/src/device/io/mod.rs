//! Loading and storing floats, codes and qparams inside a kernel.

pub(crate) mod codec;
pub(crate) mod floats;
pub(crate) mod params;
pub(crate) mod view;
pub(crate) mod words;
