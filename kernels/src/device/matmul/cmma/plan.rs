//! Whether cooperative matrices can take a matmul, and in which tiles.

use cubecl::{features::MmaConfig, ir::FloatKind, prelude::*};

use crate::{
    Layout,
    device::{
        launch::{operand::check_size, teams::widest_team},
        matmul::{Product, weight::ChunkShape},
    },
};

/// The planes of a cube. A cube has one unit for each value of a matrix.
pub(super) const PLANES: usize = 8;

/// The work of a plane, and how the planes of a cube are arranged. Each is a power of two.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Tile {
    /// A plane's matrices of weights.
    pub weights: usize,
    /// A plane's matrices of inputs.
    pub inputs: usize,
    /// How many planes divide the weight rows.
    pub across: usize,
    /// How many planes divide the input rows.
    pub down: usize,
}

impl Tile {
    /// How many planes divide the columns.
    pub fn along(self) -> usize {
        PLANES / (self.across * self.down)
    }

    /// The likeliest first, and last those that take less shared memory.
    fn choices(input_rows: usize, is_crowded: bool) -> impl Iterator<Item = Self> {
        let tile = |weights, inputs, across, down| Self { weights, inputs, across, down };
        let all = [
            (tile(2, 4, 4, 2), input_rows > 64 && is_crowded),
            (tile(4, 4, 4, 2), input_rows > 64 && is_crowded),
            (tile(2, 2, 2, 2), input_rows > 32),
            (tile(2, 2, 2, 1), input_rows > 16),
            (tile(1, 1, 4, 1), true),
            (tile(1, 1, 8, 1), true),
        ];
        all.into_iter().filter_map(|(tile, suits)| suits.then_some(tile))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::device::matmul) struct Plan {
    /// Each cooperative matrix is `size` by `size`.
    pub(super) size: usize,
    pub(super) tile: Tile,
    pub(super) chunk: ChunkShape,
    /// The f16s that a value is split into.
    pub(super) parts: usize,
}

/// The size of the device's square matrices, if [`PLANES`] planes have one unit for each value.
fn matrix_size(client: &Client) -> Option<usize> {
    let (hardware, units) = (&client.properties().hardware, PLANES * widest_team(client));
    let (a_type, cd_type, size) =
        (FloatKind::F16.into(), FloatKind::F32.into(), units.isqrt() as u32);
    let config = MmaConfig { a_type, b_type: a_type, cd_type, m: size, n: size, k: size };
    let suits = (size * size) as usize == units
        && hardware.plane_size_max as usize == widest_team(client)
        && hardware.max_units_per_cube as usize >= units;
    (suits && client.features().matmul.cmma.contains(&config)).then_some(size as usize)
}

fn parts(product: Product<'_>) -> usize {
    if product.input.tensor.dtype == FloatKind::F16.into() { 1 } else { 2 }
}

/// A cube's steps are slow, so with few cubes plain arithmetic is faster.
pub(in crate::device::matmul) fn is_worthwhile(product: Product<'_>) -> bool {
    let Product { client, weight, batch, .. } = product;
    matrix_size(client).is_some_and(|size| {
        batch.rows > 8
            && batch.rows * batch.outputs >= 2 * size.pow(4) * parts(product).pow(2)
            && weight.layout.cols() >= size * size
    })
}

impl Plan {
    pub fn all(product: Product<'_>) -> Vec<Self> {
        let Product { client, weight, batch, .. } = product;
        let (layout, format, parts) = (&weight.layout, weight.layout.format(), parts(product));
        let suits = !batch.is_gathered() && !format.element.overflows() && format.bits() <= 8;
        let Some(size) = matrix_size(client).filter(|_| suits) else { return Vec::new() };
        let fits = |plan: &Self| {
            let row = parts * 4 * plan.vec4s() * plan.steps(layout);
            plan.shared_bytes(layout) <= client.properties().hardware.max_shared_memory_size
                && 4 * plan.vec4s() >= size * plan.tile.along()
                && check_size(client, "input", batch.rows as u128 * row as u128, 2).is_ok()
        };
        let plan = |tile| {
            let lengths = [32, 16, 8].into_iter().filter(|&chunk| chunk >= format.chunk_cols());
            let chunks = lengths.filter_map(|chunk| ChunkShape::new(layout, chunk));
            let plans = chunks.map(|chunk| Self { size, tile, chunk, parts });
            plans.filter(|plan| plan.weight_rows() <= plan.units()).find(fits)
        };
        let is_crowded = batch.rows * batch.outputs >= 32 * size.pow(4);
        Tile::choices(batch.rows, is_crowded).filter_map(plan).collect()
    }

    pub fn sizes(&self) -> [usize; 3] {
        [self.input_rows(), self.weight_rows(), self.tile.along()]
    }

    fn shared_bytes(self, layout: &Layout) -> usize {
        let floats =
            PLANES * self.units() + self.weight_rows() + layout.format().element.table().len();
        // With room to align each array.
        8 * self.parts * self.part_size() + 4 * floats + 128
    }

    pub(super) fn units(self) -> usize {
        self.size * self.size
    }

    pub(super) fn weight_rows(self) -> usize {
        self.size * self.tile.weights * self.tile.across
    }

    pub(super) fn input_rows(self) -> usize {
        self.size * self.tile.inputs * self.tile.down
    }

    /// The chunks of a weight row in one step.
    pub(super) fn chunks(self) -> usize {
        self.units() / self.weight_rows()
    }

    pub(super) fn vec4s(self) -> usize {
        self.chunks() * self.chunk.cols / 4
    }

    pub(super) fn steps(self, layout: &Layout) -> usize {
        layout.cols().div_ceil(4 * self.vec4s())
    }

    /// The vec4s of each part of the input that a unit moves in a step.
    pub(super) fn turns(self) -> usize {
        (self.input_rows() * self.vec4s()).div_ceil(self.units())
    }

    /// In vec4s, with a gap that keeps a matrix's rows in different banks.
    pub(super) fn pitch(self) -> usize {
        self.vec4s() + 2
    }

    /// A part has the rows of the weights, and then those of the input.
    pub(super) fn part_size(self) -> usize {
        (self.weight_rows() + self.input_rows()) * self.pitch()
    }
}
