//! Reading and writing a parameter buffer in a kernel.

use cubecl::{ir::UIntKind, prelude::*, server::Handle};

use super::{
    codec::ChunkQParams,
    words::{align, fetch, keep_writable, write_shared, write_shorts},
};
use crate::{
    Layout,
    device::launch::{
        geometry::Geometry,
        operand::{bind, bind_words, has_buffers_of, is_spirv},
        teams::{plane_team, teams_or},
    },
    format::{
        Format, SUPER_BLOCK,
        qparams::{self, QParams, RawQParams},
    },
};

/// A block's index, and the index of the second-level scale that it shares.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct BlockAt {
    pub block: usize,
    pub outer: usize,
}

/// The words that hold a block's stored qparams. The GPU waits for the loads only when they are
/// decoded.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct QParamWords {
    pub scale_low: u32,
    pub scale_high: u32,
    pub zero_point_low: u32,
    pub zero_point_high: u32,
    pub outer: u32,
}

#[derive(CubeLaunch, CubeType)]
pub(crate) struct ParamSource {
    words: Box<[u32]>,
    pub zero_points_start: usize,
    outer_start: usize,
    outer_cols: usize,
    thresholds_start: usize,
    #[cube(comptime)]
    pub format: Format,
    /// Whether the buffer ends with the threshold that was chosen for each block.
    #[cube(comptime)]
    has_thresholds: bool,
}

pub(crate) fn bind_source(
    layout: &Layout,
    params: &Handle,
    has_thresholds: bool,
) -> ParamSourceLaunch {
    ParamSourceLaunch::new(
        bind_words(params),
        layout.scale_words(),
        layout.outer_start(),
        layout.outer_cols(),
        layout.param_words(),
        layout.format(),
        has_thresholds,
    )
}

#[cube]
impl ParamSource {
    /// Like [`fetch`], with a shortcut for super-blocks: their scales are too few for the bit index
    /// to overflow, and more words always follow them.
    fn fetch_block_words(&self, start: usize, block: usize, #[comptime] bits: usize) -> (u32, u32) {
        if comptime![self.format.has_super_blocks() && !bits.is_multiple_of(4)] {
            let word = start + block * bits / 32;
            (self.words[word], self.words[word + 1])
        } else {
            fetch(&self.words, start, block, bits)
        }
    }

    pub fn outer_index(&self, row: usize, col: usize) -> usize {
        if comptime![self.format.has_super_blocks()] {
            row * self.outer_cols + col / SUPER_BLOCK
        } else {
            0usize.runtime()
        }
    }

    pub fn fetch(&self, at: BlockAt) -> QParamWords {
        let format = comptime![self.format];
        let (scale_low, scale_high) =
            self.fetch_block_words(0usize, at.block, comptime![format.scale_bits()]);
        let (zero_point_low, zero_point_high) = self.fetch_block_words(
            self.zero_points_start,
            at.block,
            comptime![format.zero_point_bits()],
        );
        let (outer, _) =
            fetch(&self.words, self.outer_start, at.outer, comptime![format.outer_bits()]);
        QParamWords { scale_low, scale_high, zero_point_low, zero_point_high, outer }
    }

    /// Shifts each of a block's qparams to the low bits. Those of later blocks remain above them.
    pub fn aligned(&self, words: QParamWords, at: BlockAt) -> RawQParams {
        let format = comptime![self.format];
        RawQParams {
            scale: align(
                words.scale_low,
                words.scale_high,
                at.block,
                comptime![format.scale_bits()],
            ),
            zero_point: align(
                words.zero_point_low,
                words.zero_point_high,
                at.block,
                comptime![format.zero_point_bits()],
            ),
            outer: align(words.outer, 0u32, at.outer, comptime![format.outer_bits()]),
        }
    }

    pub fn stored(&self, at: BlockAt) -> RawQParams {
        self.aligned(self.fetch(at), at)
    }

    /// The qparams of the chunk at `row` and `col`, with their inverses if `encodes`.
    pub fn chunk_qparams(
        &self,
        geometry: &Geometry,
        row: usize,
        col: usize,
        #[comptime] encodes: bool,
    ) -> ChunkQParams {
        let first = geometry.first_block(row);
        let mut qparams = Sequence::new();
        let mut inverses = Sequence::new();
        #[unroll]
        for i in 0..comptime![if geometry.uniform { 1 } else { geometry.chunk_cols }] {
            let clamped_col =
                if comptime![i == 0] { col } else { (col + i).min(geometry.cols - 1) };
            let block = first + geometry.block_cols.div(clamped_col);
            let stored = self.stored(BlockAt { block, outer: self.outer_index(row, clamped_col) });
            qparams.push(qparams::decode(stored, self.format));
            if comptime![self.has_thresholds] {
                let scale = f32::from_bits(self.words[self.thresholds_start + block]);
                inverses.push(QParams {
                    scale,
                    zero_point: qparams::block_zero_point(stored.zero_point, self.format),
                });
            } else if comptime![encodes] {
                inverses.push(qparams::inverse(stored, self.format));
            }
        }
        ChunkQParams { qparams, inverses, uniform: geometry.uniform }
    }
}

/// Where a kernel writes the qparams that it chose.
#[derive(CubeLaunch, CubeType)]
pub(crate) struct ParamSink {
    words: Box<[Atomic<u32>]>,
    /// The same buffer for plain 16-bit stores. They are faster in SPIR-V, where each atomic is
    /// also a fence.
    shorts: ComptimeOption<Box<[u16]>>,
    scales_start: usize,
    zero_points_start: usize,
    outer_start: usize,
    thresholds_start: usize,
    pub blocks: usize,
}

pub(crate) fn bind_sink(
    client: &Client,
    layout: &Layout,
    params: &Handle,
    scales_start: usize,
) -> ParamSinkLaunch {
    let has_shorts = is_spirv(client) && has_buffers_of(client, ElemType::UInt(UIntKind::U16));
    ParamSinkLaunch::new(
        bind_words(params),
        has_shorts.then(|| bind(params, 2)).into(),
        scales_start,
        layout.scale_words(),
        layout.outer_start(),
        layout.param_words(),
        layout.blocks(),
    )
}

#[cube]
impl ParamSink {
    /// For a kernel that may write nothing.
    pub fn keep_writable(&mut self) {
        keep_writable(&mut self.words);
    }

    /// The bits of the per-tensor scale that an earlier launch wrote, if the format has one.
    pub fn tensor_scale(&self, #[comptime] format: Format) -> u32 {
        if comptime![format.has_tensor_scale()] {
            self.words[self.outer_start].load()
        } else {
            0u32.runtime()
        }
    }

    fn put(
        &mut self,
        start: usize,
        index: usize,
        code: u32,
        is_last: bool,
        #[comptime] bits: usize,
    ) {
        #[comptime]
        match &mut self.shorts {
            ComptimeOption::Some(shorts) => {
                if comptime![bits.is_multiple_of(16)] {
                    write_shorts(shorts, start, index, code, is_last, bits);
                } else {
                    write_shared(&mut self.words, start, index, code, is_last, bits);
                }
            }
            ComptimeOption::None => {
                write_shared(&mut self.words, start, index, code, is_last, bits)
            }
        }
    }

    /// Writes a block's scale and zero point, but not its second-level scale.
    pub fn write(&mut self, block: usize, stored: RawQParams, #[comptime] format: Format) {
        let is_last = block + 1 == self.blocks;
        self.put(self.scales_start, block, stored.scale, is_last, comptime![format.scale_bits()]);
        if comptime![format.zero_point_bits() > 0] {
            let bits = comptime![format.zero_point_bits()];
            self.put(self.zero_points_start, block, stored.zero_point, is_last, bits);
        }
    }

    /// The same for all units at once. Each team of `lanes` has the next block, or is past the
    /// last.
    pub fn write_by_teams(
        &mut self,
        unit: usize,
        stored: RawQParams,
        #[comptime] lanes: usize,
        #[comptime] format: Format,
    ) {
        self.put_joined(
            self.scales_start,
            unit,
            stored.scale,
            lanes,
            comptime![format.scale_bits()],
        );
        if comptime![format.zero_point_bits() > 0] {
            let bits = comptime![format.zero_point_bits()];
            self.put_joined(self.zero_points_start, unit, stored.zero_point, lanes, bits);
        }
    }

    /// The teams of a plane combine their codes into one word, which saves atomics.
    fn put_joined(
        &mut self,
        start: usize,
        unit: usize,
        code: u32,
        #[comptime] lanes: usize,
        #[comptime] bits: usize,
    ) {
        let device = cubecl::frontend::comptime::device_properties().comptime();
        let most = comptime![if bits.is_power_of_two() { 32 / bits } else { 1 }];
        let count = comptime![(plane_team(&device) / lanes).clamp(1, most)];
        let (block, index) = (unit / lanes, unit / comptime![lanes * count]);
        let shifted = select(block < self.blocks, code << (block % count * bits) as u32, 0u32);
        let joined = teams_or(shifted, lanes, count);
        if unit.is_multiple_of(comptime![lanes * count]) && block < self.blocks {
            self.put(start, index, joined, block + count >= self.blocks, comptime![bits * count]);
        }
    }

    pub fn write_outer(
        &mut self,
        index: usize,
        code: u32,
        is_last: bool,
        #[comptime] format: Format,
    ) {
        self.put(self.outer_start, index, code, is_last, comptime![format.outer_bits()]);
    }

    /// Writes a block's qparams, and at the end of the buffer any threshold that was chosen for it.
    pub fn write_with_inverse(
        &mut self,
        block: usize,
        stored: RawQParams,
        inverse: QParams,
        #[comptime] format: Format,
    ) {
        self.write(block, stored, format);
        if comptime![format.has_chosen_threshold()] {
            self.words[self.thresholds_start + block].store(inverse.scale.to_bits());
        }
    }
}
