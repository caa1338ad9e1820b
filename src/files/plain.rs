//! The element types of tensors that are not quantized.

use std::{borrow::Cow, sync::LazyLock};

use burn::tensor::{BoolStore, DType, TensorData};
use bytemuck::Pod;
use cubequant::{Host, Layout, Packed, Params};
use half::{bf16, f16, slice::HalfFloatSliceExt};
use safetensors::Dtype;

use crate::{Error, Result};

const BURN_TYPES: [(Dtype, DType); 14] = [
    (Dtype::F64, DType::F64),
    (Dtype::F32, DType::F32),
    (Dtype::F32, DType::Flex32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::I64, DType::I64),
    (Dtype::I32, DType::I32),
    (Dtype::I16, DType::I16),
    (Dtype::I8, DType::I8),
    (Dtype::U64, DType::U64),
    (Dtype::U32, DType::U32),
    (Dtype::U16, DType::U16),
    (Dtype::U8, DType::U8),
    (Dtype::BOOL, DType::Bool(BoolStore::Native)),
];

pub fn name(dtype: Dtype) -> String {
    dtype.to_string().to_lowercase()
}

pub fn size(dtype: Dtype, elements: usize) -> usize {
    (elements as u64 * dtype.bitsize() as u64).div_ceil(8) as usize
}

/// Whether it is a float of 16 bits or more.
pub fn is_float(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::F64 | Dtype::F32 | Dtype::F16 | Dtype::BF16)
}

pub fn to_burn(dtype: Dtype) -> Option<DType> {
    BURN_TYPES.iter().find(|pair| pair.0 == dtype).map(|pair| pair.1)
}

pub fn from_burn(dtype: DType) -> Result<Dtype> {
    let found = BURN_TYPES.iter().find(|pair| pair.1 == dtype).map(|pair| pair.0);
    found.or(dtype.is_bool().then_some(Dtype::BOOL)).ok_or_else(|| {
        let actual = "one of Burn's own quantized tensors; see `PackedTensor::from_burn_quantized`";
        Error::malformed("its type", "floats, integers or booleans", actual)
    })
}

/// The bytes that a file holds for Burn's data.
pub fn bytes_of(data: TensorData) -> burn::tensor::Bytes {
    if data.dtype().is_bool() { data.convert::<bool>().into_bytes() } else { data.into_bytes() }
}

/// Burn's data for a file's bytes, if Burn has their type.
pub fn data(dtype: Dtype, bytes: &[u8], shape: &[usize]) -> Option<TensorData> {
    // Burn reads the bytes in place, so they must be aligned and valid.
    let bytes = match dtype.bitsize() {
        _ if dtype == Dtype::BOOL => {
            burn::tensor::Bytes::from_elems(bytes.iter().map(|&byte| byte.min(1)).collect())
        }
        64 => burn::tensor::Bytes::from_elems(elements::<u64>(bytes).into_owned()),
        32 => burn::tensor::Bytes::from_elems(elements::<u32>(bytes).into_owned()),
        16 => burn::tensor::Bytes::from_elems(elements::<u16>(bytes).into_owned()),
        _ => burn::tensor::Bytes::from_elems(bytes.to_vec()),
    };
    Some(TensorData::from_bytes(bytes, shape.to_vec(), to_burn(dtype)?))
}

/// Casts the bytes, and copies them only if they are misaligned. A short last element is padded
/// with zeros.
pub fn elements<T: Pod>(bytes: &[u8]) -> Cow<'_, [T]> {
    bytemuck::try_cast_slice(bytes)
        .map_or_else(|_| bytemuck::pod_collect_to_vec(bytes).into(), Cow::Borrowed)
}

/// `None` unless `dtype` is an integer or a boolean.
pub fn integers(dtype: Dtype, bytes: &[u8]) -> Option<Box<dyn Iterator<Item = i128> + '_>> {
    fn widened<T: Pod + Into<i128>>(bytes: &[u8]) -> Box<dyn Iterator<Item = i128> + '_> {
        let elements = bytes.chunks_exact(size_of::<T>());
        Box::new(elements.map(|bytes| bytemuck::pod_read_unaligned::<T>(bytes).into()))
    }
    Some(match dtype {
        Dtype::BOOL | Dtype::U8 => widened::<u8>(bytes),
        Dtype::U16 => widened::<u16>(bytes),
        Dtype::U32 => widened::<u32>(bytes),
        Dtype::U64 => widened::<u64>(bytes),
        Dtype::I8 => widened::<i8>(bytes),
        Dtype::I16 => widened::<i16>(bytes),
        Dtype::I32 => widened::<i32>(bytes),
        Dtype::I64 => widened::<i64>(bytes),
        _ => return None,
    })
}

pub fn floats(dtype: Dtype, bytes: &[u8]) -> Result<Cow<'_, [f32]>> {
    static E4M3: LazyLock<Result<Vec<f32>>> = LazyLock::new(|| levels("e4m3-overflow"));
    static E5M2: LazyLock<Result<Vec<f32>>> = LazyLock::new(|| levels("e5m2-overflow"));
    let looked_up = |levels: &Result<Vec<f32>>| -> Result<Vec<f32>> {
        let levels = levels.as_ref().map_err(Clone::clone)?;
        Ok(bytes.iter().map(|&code| levels[usize::from(code)]).collect())
    };
    Ok(Cow::Owned(match dtype {
        Dtype::F32 => return Ok(elements(bytes)),
        Dtype::F16 => {
            let mut values = vec![0.0; bytes.len() / 2];
            elements::<f16>(bytes).convert_to_f32_slice(&mut values);
            values
        }
        Dtype::BF16 => {
            let widen = |&bits: &[u8; 2]| f32::from_bits(u32::from(u16::from_le_bytes(bits)) << 16);
            bytes.as_chunks().0.iter().map(widen).collect()
        }
        Dtype::F64 => {
            let wide = elements::<f64>(bytes);
            match wide.iter().find(|&&value| value.is_finite() && (value as f32).is_infinite()) {
                Some(value) => return Err(out_of_range(Dtype::F32, format!("{value:e}"))),
                None => wide.iter().map(|&value| value as f32).collect(),
            }
        }
        Dtype::F8_E4M3 => looked_up(&E4M3)?,
        Dtype::F8_E5M2 => looked_up(&E5M2)?,
        _ => match integers(dtype, bytes) {
            Some(values) => values.map(|value| value as f32).collect(),
            None => return Err(Error::UnknownType { found: format!("`{}`", name(dtype)) }),
        },
    }))
}

/// The value of each code of an 8-bit float.
fn levels(scheme: &str) -> Result<Vec<f32>> {
    let (layout, codes) = (Layout::new(&scheme.parse()?, &[256])?, Vec::from_iter(0..256));
    Ok(Host::new().dequantize(&Packed::from_codes(layout, &codes, &Params::new([1.0]))?))
}

/// Encodes `values` as `dtype`, for which [`is_float`] holds.
pub fn from_floats(dtype: Dtype, values: &[f32]) -> Result<Vec<u8>> {
    fn each<const N: usize>(values: &[f32], bytes: impl Fn(f32) -> [u8; N]) -> Vec<u8> {
        values.iter().map(|&value| bytes(value)).collect::<Vec<_>>().into_flattened()
    }
    // A value at or above `limit` would round to infinity.
    let (bytes, limit) = match dtype {
        Dtype::F16 => {
            let mut halves = vec![f16::ZERO; values.len()];
            halves.convert_from_f32_slice(values);
            (bytemuck::cast_slice(&halves).to_vec(), 65_520.0)
        }
        Dtype::BF16 => {
            (each(values, |x| bf16::from_f32(x).to_le_bytes()), f32::from_bits(0x7f7f_8000))
        }
        Dtype::F64 => return Ok(each(values, |x| f64::from(x).to_le_bytes())),
        _ => return Ok(bytemuck::cast_slice(values).to_vec()),
    };
    match values.iter().find(|value| value.abs() >= limit && value.is_finite()) {
        Some(value) => Err(out_of_range(dtype, format!("{value:e}"))),
        None => Ok(bytes),
    }
}

pub fn out_of_range(dtype: Dtype, actual: impl Into<String>) -> Error {
    Error::malformed("its data", format!("values within the range of {}", name(dtype)), actual)
}
