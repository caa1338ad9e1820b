//! Whether the resident kernel takes a matmul, and in which cubes.

use cubecl::prelude::*;

use super::{fixed::Fixed, held_qparams::GROUP_COLS, window::WindowShape};
use crate::{
    Layout,
    device::{
        launch::teams::widest_team,
        matmul::{fma::sums::Tile, routes::Batch, weight::ChunkShape},
    },
};

/// With fewer rows or columns than this, filling the window costs more than it saves.
const SMALLEST_DIMENSION: usize = 2048;
/// The multiprocessors of an H100. wgpu does not report their number.
const PROCESSORS: usize = 132;
/// A multiprocessor runs one large cube at a time, or two small ones.
const LARGE: CubeSize = CubeSize { cols: 8192, most_units: 1024 };
const SMALL: CubeSize = CubeSize { cols: 4096, most_units: 512 };
/// The most qparams of each row that a lane has registers for.
const MOST_K_TILES: usize = 4;

struct CubeSize {
    /// The columns of its window.
    cols: usize,
    most_units: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::device::matmul::fma) struct Plan {
    pub(super) tile: Tile,
    pub(super) window: WindowShape,
    /// Whether the first window has the whole input, which saves the loop over them.
    pub(super) is_whole: bool,
    /// The K-tiles of [`HeldQParams`](super::held_qparams::HeldQParams), or 0 if qparams are loaded
    /// with their codes.
    pub(super) k_tiles: usize,
}

impl Plan {
    /// Each segment of `chunk` must lie in one block.
    pub fn new(
        client: &Client,
        batch: Batch<'_>,
        layout: &Layout,
        chunk: ChunkShape,
    ) -> Option<Self> {
        let (hardware, format) = (&client.properties().hardware, layout.format());
        // Devices with `mma` use it for the usual formats, and this kernel is not timed on them.
        let weight_rows = batch.tiles(1) * batch.outputs;
        let suits = batch.rows == 1
            && weight_rows.min(layout.cols()) >= SMALLEST_DIMENSION
            && hardware.num_cpu_cores.is_none()
            && client.features().matmul.mma.is_empty();
        if !suits {
            return None;
        }
        let lanes = widest_team(client);
        let tile = Tile { lanes, weight_rows: 2, input_rows: 1, uniform: true };
        let wanted = weight_rows.div_ceil(tile.weight_rows * PROCESSORS) * lanes;
        let fixed = Fixed::new(client, format, chunk);
        let shape = |CubeSize { cols, most_units }: CubeSize| {
            let units = wanted.next_power_of_two().clamp(256, most_units);
            WindowShape { cols, chunk, units, fixed }
        };
        let fits = |window: &WindowShape| {
            let table = 4 * format.element.table().len().next_multiple_of(4).max(4);
            window.bytes() + table <= hardware.max_shared_memory_size
                && window.units <= hardware.max_units_per_cube as usize
        };
        // If the cubes cannot all run at once, smaller ones leave less of the device idle at the
        // end.
        let large = (layout.cols() > SMALL.cols && wanted <= LARGE.most_units).then_some(LARGE);
        let window = large.into_iter().chain([SMALL]).map(shape).find(fits)?;
        let k_tiles = window.cols / (lanes * GROUP_COLS);
        let holds_qparams = layout.keeps_together(GROUP_COLS) && k_tiles <= MOST_K_TILES;
        Some(Self {
            tile,
            window,
            is_whole: layout.cols() <= window.cols,
            k_tiles: if holds_qparams { k_tiles } else { 0 },
        })
    }
}
