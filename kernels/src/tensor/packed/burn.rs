//! Packed tensors to and from the quantized tensors of CubeCL and Burn.
//!
//! Their bytes are the codes in two's complement, each block's scale, and then any outer scale.

use cubecl::quant::scheme::{QuantMode, QuantScheme, QuantStore, QuantValue, ScaleDtype};

use super::Packed;
use crate::{
    Error, FloatType, Layout, Mapping, Params, Result, ScaleType, Scheme,
    error::check_capacity,
    format::{
        ZeroKind, bits,
        element::{Element, Minifloat},
        scale,
    },
};

const SCALE_TYPES: [(ScaleDtype, ScaleType); 6] = [
    (ScaleDtype::F32, ScaleType::F32),
    (ScaleDtype::F16, ScaleType::F16),
    (ScaleDtype::BF16, ScaleType::Bf16),
    (ScaleDtype::UE8M0, ScaleType::E8M0),
    (ScaleDtype::UE4M3, ScaleType::PlainE4M3),
    (ScaleDtype::UE4M3, ScaleType::E4M3),
];
/// The axes that a block can have.
const MOST_AXES: usize = 5;

fn float_type(value: QuantValue) -> Option<FloatType> {
    match value {
        QuantValue::E4M3 => Some(FloatType::E4M3),
        QuantValue::E5M2 => Some(FloatType::E5M2),
        QuantValue::E2M1 => Some(FloatType::E2M1),
        _ => None,
    }
}

/// The bits from one code to the next, and those that a row is padded to.
fn strides(native: &QuantScheme) -> (usize, usize) {
    match native.store {
        QuantStore::Native => (8, 8),
        _ => (native.size_bits_value(), native.size_bits_stored()),
    }
}

fn native_value(layout: &Layout) -> Option<QuantValue> {
    use QuantValue::*;
    Some(match layout.format().element {
        Element::Integer(integer) => {
            // ggml's blocks may hold any code.
            let is_narrow = integer.bottom == 1 && layout.scheme().fixed_block().is_none();
            let values = [(8, [Q8F, Q8S]), (4, [Q4F, Q4S]), (2, [Q2F, Q2S])];
            values.into_iter().find(|entry| entry.0 == integer.bits)?.1[usize::from(is_narrow)]
        }
        Element::Float(Minifloat::E4M3) => E4M3,
        Element::Float(Minifloat::E5M2) => E5M2,
        Element::Float(Minifloat::E2M1) => E2M1,
        _ => return None,
    })
}

fn native_scheme(layout: &Layout, store: QuantStore) -> Result<QuantScheme, String> {
    let (format, shape, block) = (layout.format(), layout.shape(), layout.block());
    let value =
        native_value(layout).ok_or("it has only 2, 4 and 8-bit integers, E4M3, E5M2 and E2M1")?;
    if format.zero_point != ZeroKind::Implied {
        return Err("it has no zero points or offsets".into());
    }
    let entry = SCALE_TYPES.into_iter().find(|entry| Some(entry.1) == format.scale_type());
    let (dtype, _) = entry.ok_or("it has no scales that 256 columns share")?;
    let native = QuantScheme::default().with_value(value).with_store(store);
    let count = native.num_quants();
    match store {
        _ if layout.elements() == 0 || shape.is_empty() => {
            return Err("it has no empty tensors".into());
        }
        QuantStore::Native if float_type(value).is_some() => {
            return Err("it has no small floats on this backend".into());
        }
        QuantStore::Native => {}
        QuantStore::PackedU32(0) if layout.cols().is_multiple_of(count) => {}
        _ => {
            return Err(format!("it packs rows in words of {count}, and the shape is {shape:?}"));
        }
    }
    if layout.blocks() == 1 && !format.has_tensor_scale() {
        return Ok(native.per_tensor(dtype));
    }
    let inner =
        &block[block.iter().take_while(|&&length| length == 1).count().min(block.len() - 1)..];
    let lengths: Option<Vec<u8>> = inner.iter().map(|&length| length.try_into().ok()).collect();
    let lengths = (lengths.filter(|lengths| lengths.len() <= MOST_AXES)).ok_or(format!(
        "its blocks have up to {MOST_AXES} axes of up to 255 values, not {block:?}"
    ))?;
    if !shape.iter().zip(block).all(|(size, &length)| size.is_multiple_of(length)) {
        return Err(format!("it has no short blocks, and {block:?} does not divide {shape:?}"));
    }
    let native = native.per_block(lengths, dtype);
    Ok(if format.has_tensor_scale() { native.per_tensor(ScaleDtype::F32) } else { native })
}

impl<B: AsRef<[u32]>> Packed<B> {
    /// The scheme and the bytes of the same values as a quantized tensor of CubeCL's or Burn's.
    /// `store` is `PackedU32(0)`, or `Native` for a byte an integer.
    ///
    /// # Errors
    ///
    /// [`Error::Scheme`], with what they lack.
    #[doc(hidden)]
    pub fn to_native(&self, store: QuantStore) -> Result<(QuantScheme, Vec<u8>)> {
        let (layout, format) = (&self.layout, self.layout.format());
        let refuse = |reason| layout.scheme().fault(format!("Burn cannot hold it, as {reason}"));
        let native = native_scheme(layout, store).map_err(refuse)?;
        if let Some(scale) = self.params().scales.into_iter().find(|&scale| scale < 0.0) {
            return Err(refuse(format!("it has no negative scales, such as {scale}")));
        }
        let (field, zero, (width, _)) =
            (self.code_reader(), format.implied_zero() as u32, strides(&native));
        let codes =
            (0..layout.elements()).map(|index| field(index).wrapping_sub(zero) & bits::mask(width));
        let codes = bits::pack(&codes.collect::<Vec<_>>(), width);
        let params = self.params.as_ref();
        let parts = [
            (&codes[..], layout.elements() * width),
            (params, layout.blocks() * format.scale_bits()),
            (&params[layout.outer_start()..], format.outer_bits()),
        ];
        Ok((native, parts.map(|(words, bits)| &bytemuck::cast_slice(words)[..bits / 8]).concat()))
    }
}

impl Packed {
    /// Reads the bytes of a quantized tensor of CubeCL's or Burn's.
    ///
    /// # Errors
    ///
    /// [`Error::Scheme`] for a lookup scheme, whose table the bytes lack, [`Error::Length`] for too
    /// few bytes, and those of [`Packed::from_codes`].
    #[doc(hidden)]
    pub fn from_native(native: &QuantScheme, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        let refuse = |reason: String| Error::Scheme { name: format!("{native:?}"), reason };
        if native.mode == QuantMode::Lookup {
            return Err(refuse(
                "expected a symmetric scheme; a lookup's table is not in its bytes".into(),
            ));
        }
        let outer_type = native.block_scale().and(native.tensor_scale());
        if outer_type.is_some_and(|dtype| dtype != ScaleDtype::F32) {
            return Err(refuse("expected an f32 scale over the blocks' scales".into()));
        }
        let found = SCALE_TYPES.into_iter().find(|entry| entry.0 == native.scale_dtype());
        let stored_type = found.map_or(ScaleType::F32, |entry| entry.1);
        let float = float_type(native.value);
        let mapping = match float.is_some() || native.value.is_symmetric() {
            true => Mapping::Symmetric,
            false => Mapping::FullRange,
        };
        // The two levels are multiplied out where no scheme has both.
        let scale_type = match (stored_type, outer_type) {
            _ if stored_type.bits() == 8 && mapping != Mapping::Symmetric => ScaleType::F32,
            (ScaleType::PlainE4M3, Some(_)) => ScaleType::E4M3,
            (_, Some(_)) => ScaleType::F32,
            (_, None) => stored_type,
        };
        let builder = float.map_or(Scheme::signed(native.size_bits_value() as u8), Scheme::float);
        let mut builder = builder.mapping(mapping).scale_type(scale_type);
        if let Some(block) = native.block_size() {
            builder = builder
                .block(block.as_slice().iter().map(|&length| length.into()).collect::<Vec<_>>());
        }
        let layout = Layout::new(&builder.build()?, shape)?;

        // The bytes have the packed axis last.
        let mut axes: Vec<_> = (0..shape.len()).collect();
        if let Some(from_end) = native.packing_dim().filter(|&from_end| from_end > 0) {
            let axis = shape.len().checked_sub(from_end + 1);
            axes.swap(
                axis.ok_or_else(|| refuse(format!("it packs an axis that {shape:?} lacks")))?,
                shape.len() - 1,
            );
        }
        let stored = layout.permute(&axes)?;
        read(native, stored, stored_type, outer_type.is_some(), bytes)?.permute(&axes)
    }
}

fn read(
    native: &QuantScheme,
    layout: Layout,
    stored_type: ScaleType,
    has_outer: bool,
    bytes: &[u8],
) -> Result<Packed> {
    let ((width, padding), cols) = (strides(native), layout.cols());
    let row_bytes = (cols * width).next_multiple_of(padding) / 8;
    let param_bytes = layout.blocks() * stored_type.bits() / 8 + 4 * usize::from(has_outer);
    check_capacity("quantized bytes", layout.rows() * row_bytes + param_bytes, bytes.len())?;
    let number =
        |bytes: &[u8]| bytes.iter().rfold(0, |number, &byte| number << 8 | u32::from(byte));
    let params = &bytes[bytes.len() - param_bytes..];
    let (scales, outer) = params.split_at(param_bytes - 4 * usize::from(has_outer));
    let outer = if has_outer { f32::from_bits(number(outer)) } else { 1.0 };
    let keeps_outer = layout.format().has_tensor_scale();
    let factor = if keeps_outer { 1.0 } else { outer };
    let scales = scales
        .chunks(stored_type.bits() / 8)
        .map(|scale| factor * scale::decode_any(number(scale), stored_type));
    let scales: Vec<_> = scales.collect();

    // Our integers have no scale of zero, so such a block gets codes of zero instead.
    let is_signed = float_type(native.value).is_none();
    let is_zero = |scale: f32| is_signed && scale.abs() < stored_type.min().min(f32::MIN_POSITIVE);
    let code = |(index, block): (usize, usize)| {
        let (row, bit) = (index / cols, index % cols * width);
        let leading = bytes[row * row_bytes + bit / 8] >> (bit % 8) << (8 - width);
        match is_signed {
            true if is_zero(scales[block]) => 0,
            true => i32::from(leading as i8 >> (8 - width)),
            false => i32::from(leading >> (8 - width)),
        }
    };
    let codes: Vec<_> = layout.element_blocks().enumerate().map(code).collect();
    let scales: Vec<_> =
        scales.iter().map(|&scale| if is_zero(scale) { 1.0 } else { scale }).collect();
    let params =
        Params::new(scales).with_outer_scales(Vec::from_iter(keeps_outer.then_some(outer)));
    Packed::from_codes(layout, &codes, &params)
}
