//! Dividing a large block among several units, each of which scans one *part*.

use cubecl::{prelude::*, std::tensor::TensorHandle};

use super::scan::Extremes;
use crate::{
    Layout,
    device::{
        io::floats::{Chunk, load_chunk},
        launch::{
            geometry::{Divisor, Geometry, divisor},
            operand::vec4_width,
            teams::busy_units,
        },
    },
    format::{Format, Rule},
};

/// How many vec4s a unit loads before it uses the first.
pub(super) const BATCH: usize = 4;
/// The vec4s that a GPU unit scans.
const PART: usize = 8 * BATCH;

#[derive(CubeLaunch, CubeType)]
pub(super) struct Parts {
    pub count: Divisor,
    blocks: Divisor,
    pub batches: usize,
    part_stride: usize,
    vec4_stride: usize,
    /// Narrow blocks lie side by side, so neighbouring units take neighbouring blocks.
    #[cube(comptime)]
    across_blocks: bool,
}

#[cube]
impl Parts {
    /// The block that a unit works on, and which part of it.
    pub fn of_unit(&self, unit: usize) -> (usize, usize) {
        if comptime![self.across_blocks] {
            let (part, block) = self.blocks.div_mod(unit);
            (block, part)
        } else {
            self.count.div_mod(unit)
        }
    }

    pub fn load<F: Float, N: Size>(
        &self,
        input: &[Vector<F, N>],
        geometry: &Geometry,
        unit: usize,
        batch: usize,
    ) -> Sequence<Chunk> {
        let (block, part) = self.of_unit(unit);
        let mut chunks = Sequence::new();
        #[unroll]
        for i in 0..BATCH {
            let index = part * self.part_stride + (batch * BATCH + i) * self.vec4_stride;
            chunks.push(load_chunk(input, geometry, geometry.place_in_block(block, index)));
        }
        chunks
    }

    pub fn extremes<F: Float, N: Size>(
        &self,
        input: &[Vector<F, N>],
        geometry: &Geometry,
        unit: usize,
        #[comptime] format: Format,
    ) -> Extremes {
        let mut extremes = Extremes::new(format);
        for batch in 0..self.batches {
            extremes.include(&self.load::<F, N>(input, geometry, unit, batch), format);
        }
        extremes
    }
}

/// How a tensor's blocks are divided.
pub(super) struct Division {
    /// The parts of a block. Each is `batches` batches long.
    pub count: usize,
    pub batches: usize,
    /// The vector width to read the input in.
    pub width: usize,
    on_cpu: bool,
}

impl Division {
    pub fn new(client: &Client, input: &TensorHandle, layout: &Layout) -> Self {
        let vec4s = layout.block_rows() * layout.block_cols().div_ceil(4);
        let on_cpu = client.properties().hardware.num_cpu_cores.is_some();
        let most = match layout.format().rule {
            // The order of the values matters.
            Rule::Ggml(_) => 1,
            // Each part of a mean ends in atomic additions.
            _ if on_cpu || !layout.format().uses_min_max() => {
                busy_units(client).div_ceil(layout.blocks())
            }
            _ => usize::MAX,
        };
        let count = vec4s.div_ceil(PART).min(most);
        let width = if layout.keeps_together(4) { vec4_width(input) } else { 1 };
        Self { count, batches: vec4s.div_ceil(count * BATCH), width, on_cpu }
    }

    pub fn bind(&self, layout: &Layout) -> PartsLaunch {
        let Self { count, batches, .. } = *self;
        let (part_stride, vec4_stride) =
            if self.on_cpu { (batches * BATCH, 1) } else { (1, count) };
        let (count, blocks) = (divisor(count), divisor(layout.blocks()));
        PartsLaunch::new(count, blocks, batches, part_stride, vec4_stride, layout.block_cols() < 32)
    }
}
