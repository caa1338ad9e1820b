//! Packed tensors to and from the bytes of ggml's blocks.
//!
//! A packed tensor has the same codes in the one [`Layout`] that every kernel reads, so bytes are
//! only rearranged, and nothing is rounded.

use bytemuck::cast_slice_mut;
use rayon::prelude::*;

use crate::{
    Layout, Packed, Result,
    error::check_capacity,
    format::{packing, qparams::RawQParams},
    tensor::params::pack_stored,
};

/// The fewest values that are worth a task.
const TASK_ELEMENTS: usize = 1 << 18;

impl Packed {
    /// Reads ggml's blocks, row after row. The padding of a row's last block, Q8_K's sums and
    /// anything after the last row are ignored.
    ///
    /// # Errors
    ///
    /// That of [`Layout::ggml_bytes`], [`Error::Length`](crate::Error::Length) for too few bytes,
    /// and that of [`Packed::check_finite`].
    pub fn from_ggml(layout: Layout, bytes: &[u8]) -> Result<Self> {
        check_capacity("blocks", layout.ggml_bytes()?, bytes.len())?;
        let (kind, cols) = (layout.block_type()?, layout.cols());
        let mut codes = vec![0; layout.code_words()];
        let mut stored = vec![RawQParams::default(); layout.blocks()];
        let rows = (codes.par_chunks_mut(layout.row_words().max(1)))
            .zip(stored.par_chunks_mut(layout.grid_cols().max(1)))
            .zip(bytes.par_chunks(layout.row_bytes(kind).max(1)))
            .with_min_len(TASK_ELEMENTS / cols.max(1));
        rows.for_each_init(Vec::new, |row, ((words, stored), bytes)| {
            row.resize(kind.unpacked_len(cols), 0);
            kind.read_row(bytes, cast_slice_mut(row), stored);
            cast_slice_mut::<_, u8>(row)[cols..].fill(0);
            packing::pack(kind.format.bits(), row, words);
        });
        let packed = Self { params: pack_stored(&layout, stored.into_iter()), layout, codes };
        packed.check_finite().map(|()| packed)
    }
}

impl<B: AsRef<[u32]>> Packed<B> {
    /// Writes ggml's blocks, row after row.
    ///
    /// # Errors
    ///
    /// That of [`Layout::ggml_bytes`].
    pub fn to_ggml(&self) -> Result<Vec<u8>> {
        let (layout, reader) = (&self.layout, self.qparams());
        let (kind, cols, grid_cols) = (layout.block_type()?, layout.cols(), layout.grid_cols());
        let mut bytes = vec![0; layout.ggml_bytes()?];
        let rows = (bytes.par_chunks_mut(layout.row_bytes(kind).max(1)))
            .zip(self.codes.as_ref().par_chunks(layout.row_words().max(1)))
            .with_min_len(TASK_ELEMENTS / cols.max(1));
        rows.enumerate().for_each_init(Vec::new, |row, (index, (bytes, words))| {
            row.resize(kind.unpacked_len(cols), 0);
            packing::unpack(kind.format.bits(), words, row);
            let codes = cast_slice_mut::<_, u8>(row);
            codes[cols..].fill(kind.format.implied_zero() as u8);
            let stored = (index * grid_cols..).take(grid_cols).map(|block| reader.stored(block));
            kind.write_row(codes, stored, bytes);
        });
        Ok(bytes)
    }
}
