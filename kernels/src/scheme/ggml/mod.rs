//! ggml's block types, and one row of their blocks as fields.

mod plane;
mod types;

pub(crate) use self::types::{BlockType, MXFP4, TYPES};
use crate::format::{Scale, qparams::RawQParams};

impl BlockType {
    /// How many scales a block has.
    fn scales(&self) -> usize {
        if self.format.has_super_blocks() {
            self.block_size / self.format.search_block_size()
        } else {
            1
        }
    }

    /// The widths of a scale's, a zero point's and an outer field.
    fn widths(&self) -> [usize; 3] {
        [self.format.scale_bits(), self.format.zero_point_bits(), self.format.outer_bits()]
    }

    /// How many `u64`s hold the codes of a row's blocks, at a byte each.
    pub(crate) fn unpacked_len(&self, cols: usize) -> usize {
        cols.next_multiple_of(self.block_size) / 8
    }

    pub(crate) fn read_row(&self, bytes: &[u8], codes: &mut [u8], stored: &mut [RawQParams]) {
        let widths = self.widths();
        codes.fill(0);
        let outputs = codes.chunks_exact_mut(self.block_size).zip(stored.chunks_mut(self.scales()));
        for (block, (codes, stored)) in bytes.chunks_exact(self.bytes).zip(outputs) {
            let mut parts = [[0; 16]; 3];
            let [scales, zero_points, outer] = &mut parts;
            let mut fields = [codes, scales, zero_points, outer];
            self.planes.iter().for_each(|plane| plane.read(block, &mut fields));
            let field = |part: usize, index: usize| match widths[part] {
                ..=8 => parts[part][index].into(),
                _ => u128::from_le_bytes(parts[part]) as u32,
            };
            for (index, stored) in stored.iter_mut().enumerate() {
                *stored = RawQParams {
                    scale: field(0, index),
                    zero_point: field(1, index),
                    outer: field(2, 0),
                };
            }
        }
    }

    /// Pads the scales with the field that stands for zero.
    pub(crate) fn write_row(
        &self,
        codes: &mut [u8],
        mut stored: impl Iterator<Item = RawQParams>,
        bytes: &mut [u8],
    ) {
        let (widths, count) = (self.widths(), self.scales());
        let zero =
            if let Scale::Multiple { zero, .. } = self.format.scale { zero as u8 } else { 0 };
        for (block, codes) in
            bytes.chunks_exact_mut(self.bytes).zip(codes.chunks_mut(self.block_size))
        {
            let mut parts = [[zero; 16], [0; 16], [0; 16]];
            for (index, RawQParams { scale, zero_point, outer }) in
                stored.by_ref().take(count).enumerate()
            {
                for ((part, width), field) in
                    parts.iter_mut().zip(widths).zip([scale, zero_point, outer])
                {
                    match width {
                        ..=8 => part[index] = field as u8,
                        _ => part[..4].copy_from_slice(&field.to_le_bytes()),
                    }
                }
            }
            let [scales, zero_points, outer] = &mut parts;
            let fields = [codes, scales, zero_points, outer];
            self.planes.iter().for_each(|plane| plane.write(&fields, block));
        }
    }
}
