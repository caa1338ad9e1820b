//! Loading and storing floats, codes and qparams inside a kernel.

pub(crate) mod codec;
pub(crate) mod floats;
pub(crate) mod input;
pub(crate) mod params;
pub(crate) mod registers;
pub(crate) mod view;
pub(crate) mod words;
