//! For many input rows: one kernel multiplies a panel of bytes, whatever format they came from.

use std::{
    array,
    ops::Range,
    slice,
    sync::{Mutex, PoisonError},
};

use pulp::{Arch, Simd};

use super::{
    codes::{Plan, Unpacker, WithUnpacker},
    input::{BLOCK, Block, remainders},
    isa::{Floats, Isa, Words},
    panel::{K_TILE, Panel, VECTORS},
};
use crate::host::{
    matmul::Operands,
    runtime::{
        memory::Aligned,
        pool::{self, Disjoint},
    },
    simd::lanes::to_floats,
};

const TILE_BLOCKS: usize = K_TILE / BLOCK;
/// Enough values to round to hide the cost of handing out a task.
const TASK_VALUES: usize = 1 << 13;

/// The input rows that are multiplied at once. AVX-512 has the registers for more.
pub(super) const fn tile_rows<I: Isa>() -> usize {
    if I::LANES == 16 { 6 } else { 4 }
}

pub(super) struct Tiles<'a> {
    pub arch: Arch,
    pub plan: &'a Plan,
    pub operands: &'a Operands<'a>,
}

struct Input {
    /// In the order in which they are read: by K-tile, by tile of rows, by block and by row.
    blocks: Vec<Block>,
    /// In the order of their blocks.
    remainders: Vec<Remainder>,
}

struct Remainder {
    index: usize,
    row: usize,
    block: Block,
}

impl<I: Isa> WithUnpacker<I> for Tiles<'_> {
    fn with<const BITS: usize, const FULL: bool>(self, unpacker: Unpacker<I, BITS, FULL>) {
        let (outputs, height) = (self.operands.rows.len(), VECTORS * I::LANES);
        let input = &self.rounded::<I, BITS, FULL>(unpacker.isa);
        // A task is several panels, so that what one of them prefetches is the same thread's next.
        let task = (outputs / height / (8 * pool::threads())).clamp(1, 4) * height;
        self.operands.for_rows(task, |rows| {
            unpacker.isa.vectorize(
                #[inline(always)]
                || self.multiply(unpacker, input, rows),
            );
        });
    }
}

impl Tiles<'_> {
    fn rounded<I: Isa, const BITS: usize, const FULL: bool>(&self, isa: I) -> Input {
        let (cols, tile_rows) = (self.operands.weight.layout.cols(), tile_rows::<I>());
        let (blocks, tiles) = (cols.div_ceil(BLOCK), self.operands.batch().div_ceil(tile_rows));
        let mut rounded = bytemuck::zeroed_vec(blocks * tiles * tile_rows);
        let (shared, all_left) = (Disjoint::new(&mut rounded), Mutex::new(Vec::new()));
        pool::for_ranges(tiles, TASK_VALUES / (cols * tile_rows), |task| {
            let (mut scales, mut left) = (vec![0.0; blocks], Vec::new());
            let rows = self.operands.input.chunks(cols).enumerate().take(task.end * tile_rows);
            isa.vectorize(
                #[inline(always)]
                || {
                    for (row, values) in rows.skip(task.start * tile_rows) {
                        for (index, values) in values.chunks(BLOCK).enumerate() {
                            let block = Block::new::<_, BITS, FULL>(isa, values, self.plan);
                            let first = index / TILE_BLOCKS * TILE_BLOCKS;
                            let tile =
                                first * tiles + row / tile_rows * TILE_BLOCKS.min(blocks - first);
                            let place = (tile + index - first) * tile_rows + row % tile_rows;
                            // SAFETY: each task has its own rows.
                            unsafe { shared.part(place, 1)[0] = block };
                            scales[index] = block.scale;
                        }
                        remainders::<_, BITS, FULL>(
                            isa,
                            values,
                            &scales,
                            self.plan,
                            |index, block| {
                                left.push(Remainder { index, row, block });
                            },
                        );
                    }
                },
            );
            all_left.lock().unwrap_or_else(PoisonError::into_inner).append(&mut left);
        });
        let mut remainders = all_left.into_inner().unwrap_or_else(PoisonError::into_inner);
        remainders.sort_unstable_by_key(|remainder| remainder.index);
        Input { blocks: rounded, remainders }
    }

    #[inline(always)]
    fn multiply<I: Isa, const BITS: usize, const FULL: bool>(
        &self,
        unpacker: Unpacker<I, BITS, FULL>,
        input: &Input,
        rows: Range<usize>,
    ) {
        let (layout, height) = (&self.operands.weight.layout, VECTORS * I::LANES);
        let (blocks, padded_batch) = (
            layout.cols().div_ceil(BLOCK),
            self.operands.batch().next_multiple_of(tile_rows::<I>()),
        );
        let (mut panel, mut sums) =
            (Panel::new::<I>(self.arch, self.operands.weight), Aligned::new(padded_batch * height));
        for first in rows.clone().step_by(height) {
            let count = height.min(rows.end - first);
            panel.begin(unpacker, self.plan, first..first + count);
            sums.fill(0.0);
            let mut later = &input.remainders[..];
            for (block, input) in
                (0..).step_by(TILE_BLOCKS).zip(input.blocks.chunks(TILE_BLOCKS * padded_batch))
            {
                let remainders;
                (remainders, later) =
                    later.split_at(later.partition_point(|left| left.index < block + TILE_BLOCKS));
                let cols = block * BLOCK..blocks.min(block + TILE_BLOCKS) * BLOCK;
                panel.unpack(unpacker, cols.clone());
                let product = Product { panel: &panel, cols, plan: self.plan, input, remainders };
                // With VNNI every width has the same instructions, and so shares one copy of the loop.
                match I::SIGNS_FULL_CODES {
                    true => product.add_to::<I, FULL>(unpacker.isa, &mut sums),
                    false => product.add_to::<I, true>(unpacker.isa, &mut sums),
                }
            }
            for (row, sums) in sums.chunks(height).take(self.operands.batch()).enumerate() {
                // SAFETY: each task has its own rows of the weight, and so its own outputs.
                let output = unsafe { self.operands.outputs(row, &(first..first + count)) };
                output.copy_from_slice(&sums[..count]);
            }
        }
    }
}

/// One K-tile of a panel, times all input rows.
struct Product<'a> {
    panel: &'a Panel<'a>,
    cols: Range<usize>,
    plan: &'a Plan,
    input: &'a [Block],
    remainders: &'a [Remainder],
}

impl Product<'_> {
    #[inline(never)]
    fn add_to<I: Isa, const FULL: bool>(&self, isa: I, sums: &mut Aligned) {
        isa.vectorize(
            #[inline(always)]
            || match (tile_rows::<I>(), self.plan.parts) {
                (6, 2) => self.by_tiles::<I, FULL, 6, 2>(isa, sums),
                (6, _) => self.by_tiles::<I, FULL, 6, 1>(isa, sums),
                (_, 2) => self.by_tiles::<I, FULL, 4, 2>(isa, sums),
                _ => self.by_tiles::<I, FULL, 4, 1>(isa, sums),
            },
        );
    }

    /// A block of the input meets `PARTS` blocks of the weight.
    #[inline(always)]
    fn by_tiles<I: Isa, const FULL: bool, const ROWS: usize, const PARTS: usize>(
        &self,
        isa: I,
        sums: &mut Aligned,
    ) {
        let sums = sums.vectors_mut::<Floats<I>, VECTORS>();
        let tiles = self.input.as_chunks::<ROWS>().0.chunks(self.cols.len() / BLOCK);
        for (input, totals) in tiles.zip(sums.as_chunks_mut::<ROWS>().0) {
            self.add_blocks::<I, FULL, ROWS, PARTS>(isa, 0, input, totals);
        }
        for Remainder { index, row, block } in self.remainders {
            let (input, totals) =
                (slice::from_ref(array::from_ref(block)), array::from_mut(&mut sums[*row]));
            self.add_blocks::<I, FULL, 1, PARTS>(isa, index % TILE_BLOCKS, input, totals);
        }
    }

    /// `input` starts at the K-tile's block `first`.
    #[inline(always)]
    fn add_blocks<I: Isa, const FULL: bool, const ROWS: usize, const PARTS: usize>(
        &self,
        isa: I,
        first: usize,
        input: &[[Block; ROWS]],
        stored: &mut [[Floats<I>; VECTORS]; ROWS],
    ) {
        let simd = isa.simd();
        let bytes = self.panel.bytes.vectors::<Words<I>, VECTORS>().as_chunks::<{ BLOCK / 4 }>().0;
        let scales = self.panel.scales.vectors::<Floats<I>, VECTORS>();
        let block_of = |index: usize, part: usize| {
            (self.cols.start + (first + index) * BLOCK + part * BLOCK / PARTS)
                >> self.plan.block_shift
        };
        let mut totals = *stored;
        for (index, (input, bytes)) in input.iter().zip(&bytes[first..]).enumerate() {
            for part in 0..PARTS {
                let mut sums = [[simd.splat_u32s(0); VECTORS]; ROWS];
                for (sums, input) in sums.iter_mut().zip(input) {
                    *sums = [simd.splat_u32s(input.corrections[part]); VECTORS];
                }
                for word in 0..BLOCK / 4 / PARTS {
                    let word = part * BLOCK / 4 / PARTS + word;
                    for (sums, input) in sums.iter_mut().zip(input) {
                        for (sum, &codes) in sums.iter_mut().zip(&bytes[word]) {
                            *sum = isa.add::<FULL>(*sum, codes, simd.splat_u32s(input.words[word]));
                        }
                    }
                }
                let scales = scales[block_of(index, part)];
                for ((totals, sums), input) in totals.iter_mut().zip(sums).zip(input) {
                    for ((total, sum), scale) in totals.iter_mut().zip(sums).zip(scales) {
                        let sum = isa.end::<FULL>(sum);
                        let scale = simd.mul_f32s(scale, simd.splat_f32s(input.scale));
                        *total = simd.mul_add_e_f32s(to_floats(simd, sum), scale, *total);
                    }
                }
            }
        }
        if let Some(offsets) = &self.panel.offsets {
            let offsets = offsets.vectors::<Floats<I>, VECTORS>();
            for (index, input) in input.iter().enumerate() {
                for part in 0..PARTS {
                    let offsets = offsets[block_of(index, part)];
                    for (totals, input) in totals.iter_mut().zip(input) {
                        for (total, offset) in totals.iter_mut().zip(offsets) {
                            *total = simd.mul_add_e_f32s(
                                offset,
                                simd.splat_f32s(input.sums[part]),
                                *total,
                            );
                        }
                    }
                }
            }
        }
        *stored = totals;
    }
}
