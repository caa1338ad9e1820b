//! A quantized tensor: a layout and its two buffers.

mod ggml;
mod native;
mod rounder;
mod view;

use crate::{
    Layout, Params, Result, bits,
    error::{check_capacity, check_length, check_range},
    params::StepReader,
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
        let fields = codes.iter().map(|code| (code + element.code_offset()) as u32);
        let params = params.pack(&layout)?;
        Ok(Self::from_fields(layout, fields, params))
    }

    pub(crate) fn from_fields(
        layout: Layout,
        fields: impl Iterator<Item = u32>,
        params: Vec<u32>,
    ) -> Self {
        let (cols, row_words, bits) = (layout.cols(), layout.row_words(), layout.format().bits());
        let mut codes = vec![0; layout.code_words()];
        for (index, field) in fields.enumerate() {
            bits::write(&mut codes[index / cols * row_words..], index % cols, bits, field);
        }
        Self { layout, codes, params }
    }
}

impl<B: AsRef<[u32]>> Packed<B> {
    /// The codes, unpacked, in row-major order.
    pub fn codes(&self) -> Vec<i32> {
        let (field, offset) = (self.field_reader(), self.layout.format().element.code_offset());
        (0..self.layout.elements()).map(|index| field(index) as i32 - offset).collect()
    }

    /// The parameters as they are stored.
    pub fn params(&self) -> Params {
        self.steps().params()
    }

    /// Checks buffers that came from elsewhere.
    ///
    /// # Errors
    ///
    /// [`Error::Scale`](crate::Error::Scale) for a scale or an offset that is not finite.
    pub fn check_finite(&self) -> Result<()> {
        self.steps().check_finite()
    }

    pub(crate) fn steps(&self) -> StepReader<'_> {
        StepReader::new(&self.layout, self.params.as_ref())
    }

    /// Looks up fields by their row-major index.
    pub(crate) fn field_reader(&self) -> impl Fn(usize) -> u32 {
        let (layout, codes) = (&self.layout, self.codes.as_ref());
        let (cols, row_words, bits) = (layout.cols(), layout.row_words(), layout.format().bits());
        move |index| bits::read(&codes[index / cols * row_words..], index % cols, bits)
    }
}
