//! Whether the tensor cores can take a matmul, and in which tiles.

use cubecl::{features::MmaConfig, ir::FloatKind, prelude::*};

use super::pairs::Pairing;
use crate::{
    Layout, ScaleType,
    device::{knob, matmul::Matrix},
    element::Half,
};

/// Where scales are applied. Unscaled levels are small integers, so their products are exact.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Scaling {
    /// To each run's sum. One or two input rows leave the product's columns spare, so each of a
    /// span's runs gets its own: the input is block diagonal.
    Runs { rows: usize },
    /// To each span's sum, which takes a second set of sums.
    Spans,
    /// To the weights, where that gives the very bf16 values that dequantizing would.
    Weights,
}

impl Scaling {
    pub fn is_diagonal(self) -> bool {
        matches!(self, Self::Runs { .. })
    }
}

/// The work of a plane, and how the planes of a cube are arranged. Each is a power of two.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Tile {
    /// A plane's tiles of 16 weight rows.
    pub weights: usize,
    /// A plane's tiles of 8 input rows.
    pub inputs: usize,
    /// A plane's spans in a step.
    pub depth: usize,
    /// Planes with their own weight rows.
    pub across: usize,
    /// Planes with their own input rows.
    pub down: usize,
    /// Planes with their own spans.
    pub along: usize,
}

impl Tile {
    pub fn planes(self) -> usize {
        self.across * self.down * self.along
    }

    pub fn weight_rows(self) -> usize {
        16 * self.weights * self.across
    }

    pub fn input_rows(self) -> usize {
        8 * self.inputs * self.down
    }

    pub fn spans(self) -> usize {
        self.depth * self.along
    }
}

/// What the kernel is compiled for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Kernel {
    pub pairing: Pairing,
    pub scaling: Scaling,
    pub tile: Tile,
    pub run: usize,
    /// The 16-bit floats that an input value is split into.
    pub parts: usize,
}

pub(in crate::device::matmul) struct Plan {
    pub(super) kernel: Kernel,
    /// The cubes that share an output, and the steps of each.
    pub(super) splits: usize,
    pub(super) steps: usize,
}

impl Plan {
    pub fn new(client: &Client, input: &Matrix, layout: &Layout) -> Option<Self> {
        let (format, dtype) = (layout.format(), input.tensor.dtype);
        let half = if dtype == ElemType::Float(FloatKind::F16) { Half::F16 } else { Half::Bf16 };
        let pairing = Pairing { format, half };
        let (a_type, cd_type) = (pairing.dtype(), ElemType::Float(FloatKind::F32));
        let config = MmaConfig { a_type, b_type: a_type, cd_type, m: 16, n: 8, k: 16 };
        let is_exact = format.integer().is_some_and(|integer| integer.bits <= 8);
        if !(is_exact && knob("MMA", 1) == 1 && client.features().matmul.mma.contains(&config)) {
            return None;
        }
        let parts = if dtype == a_type { 1 } else { 2 };
        let scaling = match input.rows {
            rows @ ..=2 => Scaling::Runs { rows },
            _ if (parts, half, format.scale) == (1, Half::Bf16, Some(ScaleType::Bf16))
                && knob("SW", 1) == 1 =>
            {
                Scaling::Weights
            }
            _ => Scaling::Spans,
        };
        let sharing = if scaling == Scaling::Spans { 4 } else { 1 };
        let longest = knob("R", if format.bits() == 8 { 16 } else { 32 }).max(format.run());
        let suits = |run: &usize| {
            (format.run()..=longest).contains(run) && layout.keeps_together(sharing * run)
        };
        let run = [64, 32, 16, 8].into_iter().find(suits)?;
        let inputs = input.rows.div_ceil(8).next_power_of_two().min(4);
        let tile = Tile {
            weights: knob("W", 1),
            inputs: knob("I", inputs),
            depth: knob("D", 2),
            across: knob("A", if inputs == 1 { 1 } else { 4 }),
            down: knob("N", 1),
            along: knob("K", if inputs == 1 { 4 } else { 2 }),
        };
        let kernel = Kernel { pairing, scaling, tile, run, parts };
        let splits = knob("S", 1);
        Some(Self {
            kernel,
            splits,
            steps: layout.cols().div_ceil(4 * run * tile.spans() * splits),
        })
    }
}
