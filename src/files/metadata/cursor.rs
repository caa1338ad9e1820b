//! Reading the fields of a GGUF header, each checked against the bytes that are left.

use std::io;

use safetensors::Dtype;

use crate::{
    Error, Result,
    files::disk::{MAX_HEADER, check_limit},
};

/// The deepest nesting of arrays.
const MAX_DEPTH: usize = 8;

/// The types of metadata, by their ids.
#[derive(Clone, Copy, PartialEq)]
pub enum ValueType {
    Uint8,
    Int8,
    Uint16,
    Int16,
    Uint32,
    Int32,
    Float32,
    Bool,
    String,
    Array,
    Uint64,
    Int64,
    Float64,
}

const KINDS: [(ValueType, &str, Option<Dtype>); 13] = [
    (ValueType::Uint8, "uint8", Some(Dtype::U8)),
    (ValueType::Int8, "int8", Some(Dtype::I8)),
    (ValueType::Uint16, "uint16", Some(Dtype::U16)),
    (ValueType::Int16, "int16", Some(Dtype::I16)),
    (ValueType::Uint32, "uint32", Some(Dtype::U32)),
    (ValueType::Int32, "int32", Some(Dtype::I32)),
    (ValueType::Float32, "float32", Some(Dtype::F32)),
    (ValueType::Bool, "bool", Some(Dtype::BOOL)),
    (ValueType::String, "string", None),
    (ValueType::Array, "array", None),
    (ValueType::Uint64, "uint64", Some(Dtype::U64)),
    (ValueType::Int64, "int64", Some(Dtype::I64)),
    (ValueType::Float64, "float64", Some(Dtype::F64)),
];

impl ValueType {
    pub fn name(self) -> &'static str {
        KINDS[self as usize].1
    }

    /// `None` for the two whose size varies.
    pub fn dtype(self) -> Option<Dtype> {
        KINDS[self as usize].2
    }
}

pub struct Cursor<'a> {
    /// The file's start, or all of it.
    bytes: &'a [u8],
    file_size: u64,
    pub at: usize,
    /// Whether it failed only because more of the file must be read.
    pub needs_more: bool,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self::at_start(bytes, bytes.len() as u64)
    }

    pub fn at_start(bytes: &'a [u8], file_size: u64) -> Self {
        Self { bytes, file_size, at: 0, needs_more: false }
    }

    pub fn is_at_end(&self) -> bool {
        self.at == self.bytes.len()
    }

    fn check_room(&self, length: u64) -> Result<usize> {
        let end = length.saturating_add(self.at as u64);
        if end > self.file_size {
            let expected = format!("{length} more bytes at byte {}", self.at);
            let actual = format!("a file of {} bytes; it is cut short or damaged", self.file_size);
            return Err(Error::malformed("the header", expected, actual));
        }
        check_limit("the header", "bytes", MAX_HEADER, end)
    }

    pub fn take(&mut self, length: u64) -> Result<&'a [u8]> {
        let end = self.check_room(length)?;
        self.needs_more = end > self.bytes.len();
        if self.needs_more {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        Ok(&self.bytes[std::mem::replace(&mut self.at, end)..end])
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.take(4).map(bytemuck::pod_read_unaligned)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.take(8).map(bytemuck::pod_read_unaligned)
    }

    fn string(&mut self) -> Result<&'a [u8]> {
        self.u64().and_then(|length| self.take(length))
    }

    pub fn name(&mut self) -> Result<String> {
        let bytes = self.string()?;
        check_limit("a name", "bytes", u16::MAX.into(), bytes.len() as u64)?;
        Ok(String::from_utf8_lossy(bytes).into())
    }

    pub fn kind(&mut self) -> Result<ValueType> {
        let id = self.u32()?;
        let unknown = || Error::malformed("a value's type", "an id from 0 to 12", id.to_string());
        KINDS.get(id as usize).map(|known| known.0).ok_or_else(unknown)
    }

    /// The kind and the number of an array's items.
    pub fn array(&mut self) -> Result<(ValueType, usize)> {
        let (kind, count) = (self.kind()?, self.u64()?);
        self.check_room(count).map(|_| (kind, count as usize))
    }

    /// The encoded bytes of the next value.
    pub fn value(&mut self, kind: ValueType) -> Result<Vec<u8>> {
        let start = self.at;
        self.skip(kind, 1, 0)?;
        Ok(self.bytes[start..self.at].to_vec())
    }

    fn skip(&mut self, kind: ValueType, count: usize, depth: usize) -> Result<()> {
        if let Some(dtype) = kind.dtype() {
            return self.take(count as u64 * dtype.bitsize() as u64 / 8).map(drop);
        }
        (0..count).try_for_each(|_| {
            if kind == ValueType::String {
                return self.string().map(drop);
            }
            check_limit("an array", "levels", MAX_DEPTH, depth as u64 + 1)?;
            self.array().and_then(|(kind, count)| self.skip(kind, count, depth + 1))
        })
    }
}
