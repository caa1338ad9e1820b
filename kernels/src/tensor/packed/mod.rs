//! A quantized tensor: a layout and its two buffers.

mod burn;
mod ggml;
mod views;

use super::params::QParamReader;
use crate::{
    Layout, Params, Result,
    error::{check_capacity, check_length, check_range},
    format::{bits, encoding, noise, qparams},
};

/// A buffer of `u32` words, on the host or on a device.
pub trait Words: sealed::Sealed {
    /// How many words it holds.
    fn word_count(&self) -> usize;
}

mod sealed {
    pub trait Sealed {}

    impl Sealed for Vec<u32> {}
    impl Sealed for &[u32] {}
    impl Sealed for &mut [u32] {}
    impl Sealed for cubecl::server::Handle {}
}

impl Words for Vec<u32> {
    fn word_count(&self) -> usize {
        self.len()
    }
}

impl Words for &[u32] {
    fn word_count(&self) -> usize {
        self.len()
    }
}

impl Words for &mut [u32] {
    fn word_count(&self) -> usize {
        self.len()
    }
}

impl Words for cubecl::server::Handle {
    fn word_count(&self) -> usize {
        self.size_in_used() as usize / 4
    }
}

/// A quantized tensor whose buffers are `Vec<u32>` or `&[u32]` on the host, or a CubeCL `Handle`.
#[derive(Debug, Clone, PartialEq)]
pub struct Packed<B = Vec<u32>> {
    pub(crate) layout: Layout,
    pub(crate) codes: B,
    pub(crate) params: B,
}

impl<B: Words> Packed<B> {
    /// Wraps buffers that are already in `layout`. Their contents are taken on trust.
    ///
    /// # Errors
    ///
    /// [`Error::Length`](crate::Error::Length) if a buffer is short. A longer one is accepted.
    pub fn from_words(layout: Layout, codes: B, params: B) -> Result<Self> {
        check_capacity("code words", layout.code_words(), codes.word_count())?;
        check_capacity("parameters", layout.param_words(), params.word_count())?;
        Ok(Self { layout, codes, params })
    }

    /// The code buffer and the parameter buffer.
    pub fn into_words(self) -> (B, B) {
        (self.codes, self.params)
    }

    /// The same two, borrowed.
    pub fn words(&self) -> (&B, &B) {
        (&self.codes, &self.params)
    }

    /// The scheme and shape.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }
}

impl Packed {
    /// Packs the caller's own codes, in row-major order. A float's code is its bit pattern, and a
    /// codebook's is an index. `f16` and `bf16` have one scale, of 1.
    ///
    /// # Errors
    ///
    /// Those of [`Params::pack`], a wrong number of codes, or a code outside the scheme's range.
    pub fn from_codes(layout: Layout, codes: &[i32], params: &Params) -> Result<Self> {
        let element = layout.format().element;
        check_length("codes", layout.elements(), codes.len())?;
        for (index, &code) in codes.iter().enumerate() {
            check_range("codes", index, code.into(), element.code_range(code))?;
        }
        let unsigned_codes = codes.iter().map(|code| (code + element.code_offset()) as u32);
        let params = params.pack(&layout)?;
        Ok(Self::from_unsigned_codes(layout, unsigned_codes, params))
    }

    pub(crate) fn from_unsigned_codes(
        layout: Layout,
        unsigned_codes: impl Iterator<Item = u32>,
        params: Vec<u32>,
    ) -> Self {
        let (cols, row_words, bits) = (layout.cols(), layout.row_words(), layout.format().bits());
        let mut codes = vec![0; layout.code_words()];
        for (index, unsigned_code) in unsigned_codes.enumerate() {
            bits::write(&mut codes[index / cols * row_words..], index % cols, bits, unsigned_code);
        }
        Self { layout, codes, params }
    }
}

impl<B: AsRef<[u32]>> Packed<B> {
    /// The codes, unpacked, in row-major order.
    pub fn codes(&self) -> Vec<i32> {
        let (unsigned_code, offset) =
            (self.code_reader(), self.layout.format().element.code_offset());
        (0..self.layout.elements()).map(|index| unsigned_code(index) as i32 - offset).collect()
    }

    /// The parameters as they are stored.
    pub fn params(&self) -> Params {
        self.qparams().params()
    }

    /// Checks buffers that came from elsewhere.
    ///
    /// # Errors
    ///
    /// [`Error::Scale`](crate::Error::Scale) for a scale or an offset that is not finite.
    pub fn check_finite(&self) -> Result<()> {
        self.qparams().check_finite()
    }

    pub(crate) fn qparams(&self) -> QParamReader<'_> {
        QParamReader::new(&self.layout, self.params.as_ref())
    }

    /// Looks up the stored, unsigned codes by their row-major index.
    pub(crate) fn code_reader(&self) -> impl Fn(usize) -> u32 {
        let (layout, codes) = (&self.layout, self.codes.as_ref());
        let (cols, row_words, bits) = (layout.cols(), layout.row_words(), layout.format().bits());
        move |index| bits::read(&codes[index / cols * row_words..], index % cols, bits)
    }

    /// Gives `round(row, column, value)`: what fake-quant with this tensor's parameters makes of
    /// `value` at that place. Rows are counted over all axes but the last.
    ///
    /// # Panics
    ///
    /// `round` may, for a place outside the tensor.
    #[doc(hidden)]
    pub fn rounder(&self) -> impl Fn(usize, usize, f32) -> f32 + Sync + use<B> {
        let (layout, reader) = (&self.layout, self.qparams());
        let (format, key) = (layout.format(), layout.scheme().noise_key());
        let stored = (0..layout.blocks()).map(|block| reader.stored(block));
        let blocks: Vec<_> = stored
            .map(|raw| (qparams::inverse(raw, format), qparams::decode(raw, format)))
            .collect();
        let firsts: Vec<_> = (0..layout.rows()).map(|row| layout.first_block(row)).collect();
        let (cols, block_size, table) =
            (layout.cols(), layout.block_cols(), format.element.table());
        move |row, col, value| {
            let (inverse, qparams) = blocks[firsts[row] + col / block_size];
            let noise = noise::uniform(key, (row * cols + col) as u32);
            let unsigned_code = encoding::encode(value, inverse, noise, table, format);
            encoding::unless_nan(value, encoding::decode(unsigned_code, qparams, table, format))
        }
    }
}
