//! A packed tensor as an argument of any kernel.

#![allow(missing_docs, reason = "CubeCL documents none of the types that it derives")]

use cubecl::{prelude::*, server::Handle};

use super::{
    codec::Codec,
    params::{BlockAt, ParamSource, bind_source},
    registers::Vec4,
    words::{align, fetch, read_vec4},
};
use crate::{
    Packed, Result,
    device::launch::{
        geometry::{Geometry, geometry},
        operand::{bind_words, check_layout},
    },
    format::{
        bits::mask,
        encoding,
        qparams::{self, RawQParams},
    },
    tensor::layout::row_major_strides,
};

/// A packed tensor of any scheme, in a kernel of your own. [`view`] makes the argument.
///
/// A row is an index over all axes but the last. Rows and columns must be inside the tensor. Codes
/// are given as they are stored, so a signed integer's has `2^(bits - 1)` added.
#[derive(CubeLaunch, CubeType)]
pub struct PackedView {
    codes: Box<[u32]>,
    params: ParamSource,
    pub(crate) geometry: Geometry,
    row_count: usize,
}

/// The kernel argument for a packed tensor.
///
/// # Errors
///
/// [`Error::TooLarge`](crate::Error::TooLarge) for a tensor past the device's limits.
pub fn view(client: &Client, packed: &Packed<Handle>) -> Result<PackedViewLaunch> {
    check_layout(client, &packed.layout)?;
    Ok(bind_view(packed, &row_major_strides(packed.layout.shape())))
}

/// `strides` are those of the float tensor that the kernel writes.
pub(crate) fn bind_view(packed: &Packed<Handle>, strides: &[usize]) -> PackedViewLaunch {
    let Packed { layout, codes, params } = packed;
    let params = bind_source(layout, params, false);
    PackedViewLaunch::new(bind_words(codes), params, geometry(layout, strides, 4), layout.rows())
}

#[cube]
impl PackedView {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.row_count
    }

    /// The number of columns.
    pub fn cols(&self) -> usize {
        self.geometry.cols
    }

    /// Every unit of a cube must call this, outside any branch, because it may synchronize them.
    pub fn codec(&self) -> Codec {
        Codec::new(self.params.format)
    }

    /// Decodes four neighbours from `col`, a multiple of 4. Those past the row's end mean nothing.
    pub fn quad(&self, codec: &Codec, row: usize, col: usize) -> Vector<f32, Const<4>> {
        let bits = comptime![self.params.format.bits()];
        let codes = read_vec4(&self.codes, row * self.geometry.row_words, col, bits);
        let qparams = self.params.chunk_qparams(&self.geometry, row, col, false);
        let mut values = Vec4::empty();
        #[unroll]
        for i in 0..4usize {
            values.insert(i, codec.decode(codes.extract(i), qparams.at(i)));
        }
        values
    }

    /// The code that is stored here.
    pub fn field(&self, row: usize, col: usize) -> u32 {
        let bits = comptime![self.params.format.bits()];
        let (low, high) = fetch(&self.codes, row * self.geometry.row_words, col, bits);
        align(low, high, col, bits) & comptime![mask(bits)]
    }

    /// The value that `code` would have here.
    pub fn decode(&self, codec: &Codec, row: usize, col: usize, code: u32) -> f32 {
        codec.decode(code, qparams::decode(self.stored(row, col), self.params.format))
    }

    /// The code that `value` would get here, as when it is quantized with given parameters.
    pub fn encode(&self, codec: &Codec, row: usize, col: usize, value: f32) -> u32 {
        let format = comptime![self.params.format];
        let (inverse, noise) = (
            qparams::inverse(self.stored(row, col), format),
            codec.noise(&self.geometry, row, col),
        );
        encoding::encode(value, inverse, noise, &codec.table, format)
    }

    fn stored(&self, row: usize, col: usize) -> RawQParams {
        let block = self.geometry.first_block(row) + self.geometry.block_cols.div(col);
        self.params.stored(BlockAt { block, outer: self.params.outer_index(row, col) })
    }
}
