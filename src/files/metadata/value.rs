//! A value of a file's metadata, held in GGUF's encoding so that any value is written back as it came.

use std::{borrow::Cow, fmt};

use serde::{Serialize, Serializer};

use super::cursor::{Cursor, ValueType};
use crate::{Result, files::plain};

/// A number, a boolean, a text or an array of those.
///
/// It is made with `From`, and serializes as the value that it is.
///
/// ```
/// let mut checkpoint = burn_cubequant::Checkpoint::new();
/// checkpoint.set_metadata("llama.block_count", 30u32);
/// assert_eq!(checkpoint.metadata("llama.block_count").unwrap().as_integer(), Some(30));
/// ```
#[derive(Clone, PartialEq)]
pub struct Metadata {
    pub(crate) kind: ValueType,
    /// The encoded value, already checked.
    pub(crate) bytes: Vec<u8>,
}

impl Metadata {
    /// GGUF's name for its type, such as `uint32`, `string` or `array`.
    pub fn type_name(&self) -> &'static str {
        self.kind.name()
    }

    /// Bytes that are not UTF-8, which some tokens have, read as U+FFFD.
    pub fn as_str(&self) -> Option<Cow<'_, str>> {
        (self.kind == ValueType::String).then(|| String::from_utf8_lossy(&self.bytes[8..]))
    }

    /// An integer of any width.
    pub fn as_integer(&self) -> Option<i128> {
        plain::integers(self.kind.dtype()?, &self.bytes)
            .filter(|_| self.kind != ValueType::Bool)?
            .next()
    }

    /// A float of either width.
    pub fn as_float(&self) -> Option<f64> {
        match self.kind {
            ValueType::Float32 => Some(bytemuck::pod_read_unaligned::<f32>(&self.bytes).into()),
            ValueType::Float64 => Some(bytemuck::pod_read_unaligned(&self.bytes)),
            _ => None,
        }
    }

    /// A boolean.
    pub fn as_bool(&self) -> Option<bool> {
        (self.kind == ValueType::Bool).then(|| self.bytes != [0])
    }

    /// The items of an array.
    pub fn items(&self) -> Option<impl ExactSizeIterator<Item = Self>> {
        let mut cursor = Cursor::new(&self.bytes);
        let (kind, count) =
            (self.kind == ValueType::Array).then(|| cursor.array().ok()).flatten()?;
        #[expect(clippy::missing_panics_doc, reason = "no array is made unchecked")]
        Some((0..count).map(move |_| Self {
            kind,
            bytes: cursor.value(kind).expect("checked when it was read"),
        }))
    }
}

mod sealed {
    /// A type whose values all have one GGUF type, as the items of an array must.
    pub trait Item: Into<super::Metadata> + Default {}

    impl Item for bool {}
    impl Item for &str {}
    impl Item for String {}
}

macro_rules! from_numbers {
    ($($number:ty => $kind:ident),*) => {$(
        impl sealed::Item for $number {}

        impl From<$number> for Metadata {
            fn from(value: $number) -> Self {
                Self { kind: ValueType::$kind, bytes: value.to_le_bytes().into() }
            }
        }
    )*};
}

from_numbers!(
    u8 => Uint8, u16 => Uint16, u32 => Uint32, u64 => Uint64, f32 => Float32,
    i8 => Int8, i16 => Int16, i32 => Int32, i64 => Int64, f64 => Float64
);

impl From<bool> for Metadata {
    fn from(value: bool) -> Self {
        Self { kind: ValueType::Bool, bytes: vec![value.into()] }
    }
}

impl From<&str> for Metadata {
    fn from(text: &str) -> Self {
        let bytes = [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
        Self { kind: ValueType::String, bytes }
    }
}

impl From<String> for Metadata {
    fn from(text: String) -> Self {
        text[..].into()
    }
}

/// An array of numbers, booleans or texts.
impl<T: sealed::Item> From<Vec<T>> for Metadata {
    fn from(items: Vec<T>) -> Self {
        let kind = T::default().into().kind as u32;
        let mut bytes = [&kind.to_le_bytes()[..], &(items.len() as u64).to_le_bytes()].concat();
        bytes.extend(items.into_iter().flat_map(|item| item.into().bytes));
        Self { kind: ValueType::Array, bytes }
    }
}

impl Serialize for Metadata {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        if let Some(items) = self.items() {
            return out.collect_seq(items);
        }
        match (self.as_integer(), self.as_float(), self.as_bool()) {
            (Some(integer), ..) if integer < 0 => out.serialize_i64(integer as i64),
            (Some(integer), ..) => out.serialize_u64(integer as u64),
            (_, Some(float), _) => out.serialize_f64(float),
            (.., Some(flag)) => out.serialize_bool(flag),
            _ => self.as_str().serialize(out),
        }
    }
}

impl fmt::Debug for Metadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.type_name(), serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}
