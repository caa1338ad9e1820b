//! The values of constants.

use std::borrow::Cow;

use burn::tensor::{DType, TensorData};
use onnx_ir::TensorProto;

use crate::{Error, Result};

const FLOATS: [(i32, DType); 4] =
    [(1, DType::F32), (10, DType::F16), (11, DType::F64), (16, DType::BF16)];
pub const UINT8: i32 = 2;

#[derive(Clone, Copy, PartialEq)]
pub struct IntType {
    pub bits: u8,
    pub is_signed: bool,
}

impl IntType {
    pub fn of(data_type: i32) -> Option<Self> {
        let (bits, is_signed) = match data_type {
            UINT8 => (8, false),
            3 => (8, true),
            4 => (16, false),
            5 => (16, true),
            6 => (32, true),
            21 => (4, false),
            22 => (4, true),
            25 => (2, false),
            26 => (2, true),
            _ => return None,
        };
        Some(Self { bits, is_signed })
    }

    /// The smallest and the largest code.
    pub fn range(self) -> [i32; 2] {
        let low = if self.is_signed { -1i64 << (self.bits - 1) } else { 0 };
        [low as i32, (low + (1 << self.bits) - 1) as i32]
    }

    /// The codes in little-endian bytes, the first in the lowest bits.
    pub fn unpack(self, bytes: &[u8]) -> Vec<i32> {
        let (bits, unused) = (usize::from(self.bits), 32 - self.bits);
        let code = |word: u32| match self.is_signed {
            true => (word << unused) as i32 >> unused,
            false => (word << unused >> unused) as i32,
        };
        let word = |start: usize| match bits {
            ..=8 => u32::from(bytes[start / 8] >> (start % 8)),
            _ => (bytes[start / 8..][..bits / 8].iter().rev())
                .fold(0, |word, &byte| word << 8 | u32::from(byte)),
        };
        (0..bytes.len() * 8 / bits).map(|index| code(word(index * bits))).collect()
    }
}

pub trait Constant {
    /// A negative size becomes one that no data can fill.
    fn shape(&self) -> Vec<usize>;
    fn elements(&self) -> usize;
    fn float_type(&self) -> Option<DType>;
    fn data(&self) -> Result<TensorData>;
    fn floats(&self) -> Result<Vec<f32>>;
    fn ints(&self) -> Result<Vec<i32>>;
    /// The bytes of an integer tensor.
    fn bytes(&self) -> Result<Cow<'_, [u8]>>;
}

impl Constant for TensorProto {
    fn shape(&self) -> Vec<usize> {
        self.dims.iter().map(|&size| usize::try_from(size).unwrap_or(usize::MAX)).collect()
    }

    fn elements(&self) -> usize {
        self.shape().into_iter().fold(1, usize::saturating_mul)
    }

    fn float_type(&self) -> Option<DType> {
        FLOATS.iter().find(|float| float.0 == self.data_type).map(|float| float.1)
    }

    fn data(&self) -> Result<TensorData> {
        TensorData::try_from(self.clone()).map_err(|error| {
            Error::malformed(&self.name, "values of its type and shape", format!("{error:?}"))
        })
    }

    fn floats(&self) -> Result<Vec<f32>> {
        match self.float_type() {
            Some(_) => Ok(self.data()?.iter::<f32>().collect()),
            None => Err(wrong_type(self, "floats")),
        }
    }

    fn ints(&self) -> Result<Vec<i32>> {
        let mut codes = int_type(self)?.unpack(&self.bytes()?);
        codes.truncate(self.elements());
        Ok(codes)
    }

    fn bytes(&self) -> Result<Cow<'_, [u8]>> {
        let bits = usize::from(int_type(self)?.bits);
        let low_bytes = |word: &i32| word.to_le_bytes().into_iter().take(bits.div_ceil(8));
        let bytes = match self.raw_data.is_empty() {
            true => Cow::Owned(self.int32_data.iter().flat_map(low_bytes).collect()),
            false => Cow::Borrowed(&self.raw_data[..]),
        };
        let length = self.elements().saturating_mul(bits).div_ceil(8);
        if bytes.len() != length {
            let expected = format!("{length} bytes for the shape {:?}", self.dims);
            return Err(Error::malformed(&self.name, expected, bytes.len()));
        }
        Ok(bytes)
    }
}

fn int_type(tensor: &TensorProto) -> Result<IntType> {
    IntType::of(tensor.data_type).ok_or_else(|| wrong_type(tensor, "integers of up to 32 bits"))
}

fn wrong_type(tensor: &TensorProto, expected: &str) -> Error {
    Error::malformed(&tensor.name, expected, format!("ONNX's type {}", tensor.data_type))
}

/// `data` holds floats.
pub fn float_constant(name: &str, data: &TensorData) -> TensorProto {
    let float = FLOATS.iter().find(|float| float.1 == data.dtype());
    TensorProto {
        name: name.into(),
        dims: data.shape().iter().map(|&size| size as i64).collect(),
        data_type: float.map_or(0, |float| float.0),
        raw_data: data.as_bytes().to_vec().into(),
        ..TensorProto::default()
    }
}
