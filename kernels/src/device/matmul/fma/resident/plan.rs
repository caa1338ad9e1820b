//! Whether the resident kernel takes a matmul, and in which cubes.

use super::{fixed::Fixed, held_qparams::GROUP_COLS, window::WindowShape};
use crate::device::{
    launch::teams::widest_team,
    matmul::{
        Product,
        fma::{chunk_shape, longest_chunk, sums::Tile},
    },
};

/// With fewer rows or columns than this, filling the window costs more than it saves.
const SMALLEST_DIMENSION: usize = 2048;
/// The columns of a window, and the units of its cube. Larger cubes fill fewer windows, and smaller
/// ones leave less of the device idle at the end.
const CUBES: [(usize, usize); 3] = [(8192, 1024), (4096, 512), (4096, 256)];
/// The likeliest plan has this many cubes, which fill a large GPU.
const FILLING_CUBES: usize = 128;
/// The most qparams of each row that a lane has registers for.
const MOST_K_TILES: usize = 4;

pub(in crate::device::matmul) fn is_worthwhile(Product { weight, batch, .. }: Product<'_>) -> bool {
    (batch.tiles(1) * batch.outputs).min(weight.layout.cols()) >= SMALLEST_DIMENSION
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::device::matmul) struct Plan {
    pub(super) tile: Tile,
    pub(super) window: WindowShape,
    /// Whether the first window has the whole input, which saves the loop over them.
    pub(super) is_whole: bool,
    /// The K-tiles of [`HeldQParams`](super::held_qparams::HeldQParams), or 0 if qparams are loaded
    /// with their codes.
    pub(super) k_tiles: usize,
}

impl Plan {
    pub fn all(Product { client, weight, batch, .. }: Product<'_>) -> Vec<Self> {
        let (hardware, layout) = (&client.properties().hardware, &weight.layout);
        let (format, (chunk, uniform)) =
            (layout.format(), chunk_shape(layout, longest_chunk(batch)));
        if batch.rows > 1 || !uniform {
            return Vec::new();
        }
        let (lanes, fixed) = (widest_team(client), Fixed::new(client, format, chunk));
        let tile = Tile { lanes, weight_rows: 2, input_rows: 1, uniform, scales_weights: false };
        let fits = |window: &WindowShape| {
            let table = 4 * format.element.table().len().next_multiple_of(4).max(4);
            window.bytes() + table <= hardware.max_shared_memory_size
                && window.units <= hardware.max_units_per_cube as usize
                && window.cols / 2 < layout.cols().max(4096)
        };
        let plan = |window: WindowShape| {
            let k_tiles = window.cols / (lanes * GROUP_COLS);
            let holds_qparams = layout.keeps_together(GROUP_COLS) && k_tiles <= MOST_K_TILES;
            let k_tiles = if holds_qparams { k_tiles } else { 0 };
            Self { tile, window, is_whole: layout.cols() <= window.cols, k_tiles }
        };
        let windows = CUBES.map(|(cols, units)| WindowShape { cols, chunk, units, fixed });
        let mut all = Vec::from_iter(windows.into_iter().filter(fits).map(plan));
        let cubes = |plan: &Self| (batch.tiles(1) * batch.outputs).div_ceil(plan.sizes()[1]);
        all.sort_by_key(|plan| FILLING_CUBES.saturating_sub(cubes(plan)));
        all
    }

    pub fn sizes(&self) -> [usize; 3] {
        let (Tile { lanes, weight_rows, .. }, window) = (self.tile, self.window);
        [1, window.units / lanes * weight_rows, window.cols]
    }
}
