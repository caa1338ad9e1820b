//! Packed tensors to and from the bytes of ggml's blocks.
//!
//! A packed tensor has the same fields in the one [`Layout`] that every kernel reads, so bytes are
//! only rearranged, and nothing is rounded.

mod plane;
mod types;

use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;

use self::plane::{Fields, Part};
pub(crate) use self::types::{BlockType, MXFP4, TYPES};
use crate::{
    Layout, Packed, Result,
    error::check_capacity,
    format::{SUPER_BLOCK, Scale},
    octets,
    params::{check_finite, pack_stored},
    step::Stored,
};

impl Layout {
    /// The size of this tensor in ggml's blocks. A row takes whole blocks, and pads its last.
    ///
    /// # Errors
    ///
    /// [`Error::Scheme`](crate::Error::Scheme) if the scheme is neither a ggml type nor `mxfp4`.
    pub fn block_bytes(&self) -> Result<usize> {
        Ok(self.rows() * self.row_bytes(self.block_type()?))
    }

    fn block_type(&self) -> Result<&'static BlockType> {
        let scheme = self.scheme();
        scheme.block_type().ok_or_else(|| scheme.fault("expected a type that ggml has blocks for"))
    }

    fn row_bytes(&self, kind: &BlockType) -> usize {
        self.cols().div_ceil(kind.side) * kind.bytes
    }
}

impl BlockType {
    /// How many scales a block has.
    fn scales(&self) -> usize {
        if self.format.has_super_blocks() { self.side / self.format.search_side() } else { 1 }
    }

    fn words(&self) -> usize {
        self.side * self.format.bits() / 32
    }

    /// Reads a block of which `cols` columns count.
    fn read(&self, block: &[u8], cols: usize, words: &mut [u32], stored: &mut [Stored]) {
        let mut fields: Fields = [[0; SUPER_BLOCK]; 4];
        self.planes.iter().for_each(|plane| plane.read(block, &mut fields));
        let [codes, scales, origins, outer] = &fields;
        let mut octets = [0u64; SUPER_BLOCK / 8];
        let bytes = cast_slice_mut::<_, u8>(&mut octets).iter_mut();
        bytes.zip(&codes[..cols]).for_each(|(byte, &code)| *byte = code as u8);
        octets::pack(self.format.bits(), &octets, words);
        for (index, stored) in stored.iter_mut().enumerate() {
            *stored = Stored { scale: scales[index], origin: origins[index], outer: outer[0] };
        }
    }

    /// Pads with the fields that stand for zero.
    fn write(
        &self,
        words: &[u32],
        cols: usize,
        stored: impl Iterator<Item = Stored>,
        block: &mut [u8],
    ) {
        let mut fields: Fields = [[0; SUPER_BLOCK]; 4];
        fields[Part::Codes as usize].fill(self.format.implied_zero() as u32);
        if let Scale::Multiple { zero, .. } = self.format.scale {
            fields[Part::Scales as usize].fill(zero);
        }
        let [codes, scales, origins, outer] = &mut fields;
        let mut octets = [0u64; SUPER_BLOCK / 8];
        octets::unpack(self.format.bits(), words, &mut octets);
        let bytes = &cast_slice::<_, u8>(&octets)[..cols];
        codes.iter_mut().zip(bytes).for_each(|(code, &byte)| *code = byte.into());
        for (index, stored) in stored.enumerate() {
            (scales[index], origins[index], outer[0]) = (stored.scale, stored.origin, stored.outer);
        }
        self.planes.iter().for_each(|plane| plane.write(&fields, block));
    }
}

impl Packed {
    /// Reads ggml's blocks, row after row. The padding of a row's last block, Q8_K's sums and
    /// anything after the last row are ignored.
    ///
    /// # Errors
    ///
    /// That of [`Layout::block_bytes`], [`Error::Length`](crate::Error::Length) for too few bytes,
    /// and [`Error::Scale`](crate::Error::Scale) for a scale that is not finite.
    pub fn from_blocks(layout: Layout, bytes: &[u8]) -> Result<Self> {
        check_capacity("blocks", layout.block_bytes()?, bytes.len())?;
        let (kind, cols) = (layout.block_type()?, layout.cols());
        let mut codes = vec![0; layout.code_words()];
        let mut stored = vec![Stored::default(); layout.blocks()];
        let rows = (codes.par_chunks_mut(layout.row_words().max(1)))
            .zip(stored.par_chunks_mut(layout.grid_cols().max(1)))
            .zip(bytes.par_chunks(layout.row_bytes(kind).max(1)));
        rows.for_each(|((words, stored), bytes)| {
            let outputs = words.chunks_mut(kind.words()).zip(stored.chunks_mut(kind.scales()));
            for (index, (block, (words, stored))) in
                bytes.chunks(kind.bytes).zip(outputs).enumerate()
            {
                kind.read(block, kind.side.min(cols - index * kind.side), words, stored);
            }
        });
        check_finite(&layout, &stored)?;
        Ok(Self { params: pack_stored(&layout, stored.into_iter()), layout, codes })
    }
}

impl<B: AsRef<[u32]>> Packed<B> {
    /// Writes ggml's blocks, row after row.
    ///
    /// # Errors
    ///
    /// That of [`Layout::block_bytes`].
    pub fn to_blocks(&self) -> Result<Vec<u8>> {
        let (layout, steps) = (&self.layout, self.steps());
        let (kind, cols, grid_cols) = (layout.block_type()?, layout.cols(), layout.grid_cols());
        let mut bytes = vec![0; layout.block_bytes()?];
        let rows = (bytes.par_chunks_mut(layout.row_bytes(kind).max(1)))
            .zip(self.codes.as_ref().par_chunks(layout.row_words().max(1)));
        rows.enumerate().for_each(|(row, (bytes, words))| {
            let blocks = bytes.chunks_mut(kind.bytes).zip(words.chunks(kind.words()));
            for (index, (block, words)) in blocks.enumerate() {
                let own = (index * kind.scales()..grid_cols).take(kind.scales());
                let stored = own.map(|col| steps.stored(row * grid_cols + col));
                kind.write(words, kind.side.min(cols - index * kind.side), stored, block);
            }
        });
        Ok(bytes)
    }
}
