//! What the kernel is compiled for, and the sizes that follow from that.

use super::{pairs::Pairing, tile::Tile};
use crate::{
    device::matmul::weight::ChunkShape,
    format::{Format, element::Minifloat},
};

/// Where scales are applied. Unscaled levels have few bits, so their products are exact. Scaled f16
/// weights need a [prescale](super::prescale).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Scaling {
    /// To each chunk's sum. With one or two input rows the product has spare columns, so each of a
    /// K-tile's four chunks sums into a separate one: the input operand is block diagonal.
    Chunks { rows: usize },
    /// To each K-tile's sum, which takes a second set of sums.
    KTiles,
    /// To the weights, [in the pairs' type](super::scaled).
    Weights,
    /// To the weights in `f32`, which are then split into as many parts as the input.
    Decoded,
}

impl Scaling {
    pub fn is_in_weights(self) -> bool {
        matches!(self, Self::Weights | Self::Decoded)
    }

    pub fn is_diagonal(self) -> bool {
        matches!(self, Self::Chunks { .. })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Kernel {
    pub pairing: Pairing,
    pub scaling: Scaling,
    pub tile: Tile,
    pub chunk: ChunkShape,
    /// The 16-bit floats that an input value is split into.
    pub parts: usize,
    /// The format of the input, if both operands are multiplied as bytes and not as pairs.
    pub bytes: Option<Format>,
}

impl Kernel {
    /// The values in a word of an operand.
    pub fn word_cols(self) -> usize {
        if self.bytes.is_some() { 4 } else { 2 }
    }

    pub fn sums_integers(self) -> bool {
        self.bytes.is_some_and(|format| format.integer().is_some())
    }

    /// The tiles of inputs that bytes are multiplied for at a time. Their sums take a second set of
    /// registers.
    pub fn part_inputs(self) -> usize {
        match self.bytes {
            Some(_) => self.tile.inputs / self.tile.inputs.div_ceil(16),
            None => 0,
        }
    }

    /// The columns of a *piece*: the input values that a unit converts to pairs at a time.
    pub fn piece_cols(self) -> usize {
        if self.bytes.is_some() { 16 } else { (2 * self.pairing.gap()).max(8) }
    }

    pub fn row_pieces(self) -> usize {
        self.tile.k_tiles() * 4 * self.chunk.cols / self.piece_cols()
    }

    pub fn staged_rows(self) -> usize {
        match self.scaling {
            Scaling::Chunks { rows } => rows,
            _ => self.tile.input_rows(),
        }
    }

    /// The pieces that each unit moves to shared memory in a step.
    pub fn turns(self) -> usize {
        let units = 32 * self.tile.planes();
        (self.staged_rows() * self.row_pieces()).div_ceil(units)
    }

    pub fn vectors(self) -> usize {
        self.chunk.cols / 8
    }

    /// The lanes, and a gap that keeps neighbouring units' stores in different banks.
    pub fn pitch(self) -> usize {
        4 * self.staged_rows().min(8) + (8 / self.vectors()).clamp(1, 4)
    }

    pub fn k_tile_size(self) -> usize {
        self.parts * self.vectors() * self.pitch()
    }

    pub fn tile_size(self) -> usize {
        self.tile.k_tiles() * self.k_tile_size()
    }

    /// In vectors of 16 bytes.
    pub fn buffer_size(self) -> usize {
        if self.tile.uses_warpgroups() {
            self.tile.k_tiles() * self.chunk.cols / self.word_cols() * self.staged_rows()
        } else {
            self.staged_rows().div_ceil(8) * self.tile_size()
        }
    }

    /// Whether offsets need the sums of the input. An extra tile of weights, all ones, gives those.
    pub fn sums_inputs(self) -> bool {
        self.pairing.format.has_offset() && !self.scaling.is_in_weights()
    }

    pub fn products(self) -> usize {
        self.tile.weights * self.tile.inputs + usize::from(self.sums_inputs())
    }

    pub fn weight_parts(self) -> usize {
        if self.scaling == Scaling::Decoded { self.parts } else { 1 }
    }

    /// How many products a tile of weights has with one part of a vector. The product of two low
    /// parts is too small to matter.
    pub fn products_with(self, part: usize) -> usize {
        2 * if part == 0 { self.weight_parts() } else { 1 }
    }

    pub fn prescaled_rows(self) -> usize {
        let has_prescales = self.scaling.is_in_weights() && self.pairing.half == Minifloat::F16;
        if has_prescales { 2 * self.tile.weights } else { 0 }
    }

    /// The power of two that scales must stay under. A zero point can double a level.
    pub fn scale_ceiling(self) -> i32 {
        14 - self.pairing.format.element.reach().max(1.0).log2().ceil() as i32
    }
}
