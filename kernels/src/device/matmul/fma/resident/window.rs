//! The part of the input that a cube holds.

use cubecl::prelude::*;

use super::fixed::{self, Fixed};
use crate::device::{
    io::{
        codec::Codec,
        input::Input,
        registers::{Codes, Quad},
    },
    matmul::{
        fma::sums::{RunSums, Tile},
        weight::{Arrived, Row, RunShape, Weight},
    },
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct WindowShape {
    pub cols: usize,
    pub run: RunShape,
    /// Those of the cube.
    pub units: usize,
    /// Without this it holds floats.
    pub fixed: Option<Fixed>,
}

impl WindowShape {
    pub fn runs(self) -> usize {
        self.cols / self.run.cols
    }

    /// The quads that a unit converts together.
    fn share_quads(self) -> usize {
        self.fixed.map_or(1, Fixed::share_quads)
    }

    /// The quads that it holds for each run.
    fn run_quads(self) -> usize {
        self.run.cols / 4 + usize::from(self.fixed.is_some())
    }

    fn shares(self) -> usize {
        self.cols / (4 * self.share_quads())
    }

    fn turns(self) -> usize {
        self.shares().div_ceil(self.units)
    }

    /// Odd, so that neighbouring units store to different banks.
    fn pitch(self) -> usize {
        self.runs() | 1
    }

    pub fn bytes(self) -> usize {
        16 * self.run_quads() * self.pitch()
    }
}

#[derive(CubeType)]
pub(super) struct Window {
    /// As `[quad of a run][run]`.
    quads: Shared<[Codes]>,
    #[cube(comptime)]
    shape: WindowShape,
}

#[cube]
impl Window {
    pub fn new(#[comptime] shape: WindowShape) -> Window {
        Window { quads: Shared::new_slice(comptime![shape.bytes() / 16]), shape }
    }

    /// The first quad of this unit's share in a turn. Spare units repeat others.
    fn share(&self, #[comptime] turn: usize) -> usize {
        let shape = comptime![self.shape];
        (UNIT_POS_X as usize + comptime![turn * shape.units]) % comptime![shape.shares()]
            * comptime![shape.share_quads()]
    }

    /// Starts to load this unit's shares of the input from column `first` on.
    pub fn load<F: Float, N: Size>(
        &self,
        input: &Input<F, N>,
        first: usize,
    ) -> Sequence<Vector<F, Const<4>>> {
        let quads = comptime![self.shape.share_quads()];
        let mut loaded = Sequence::new();
        #[unroll]
        for i in 0..comptime![self.shape.turns() * quads] {
            let own = self.share(comptime![i / quads]) + comptime![i % quads];
            loaded.push(input.quad(0usize, first / 4 + own));
        }
        loaded
    }

    pub fn fill<F: Float>(&mut self, loaded: &Sequence<Vector<F, Const<4>>>) {
        let (shape, count) = (comptime![self.shape], comptime![self.shape.share_quads()]);
        let input_quads = comptime![shape.run.cols / 4];
        #[unroll]
        for turn in 0..comptime![shape.turns()] {
            let own = self.share(turn);
            let mut quads = Sequence::<Quad>::new();
            #[unroll]
            for quad in 0..count {
                quads.push(Quad::cast_from(loaded[comptime![turn * count + quad]]));
            }
            let (run, first) = (own / input_quads, own % input_quads);
            if comptime![shape.fixed.is_some()] {
                let counts = fixed::count(&quads, comptime![shape.fixed.unwrap()]);
                #[unroll]
                for quad in 0..count {
                    self.put(run, first + quad, counts.quad(quad));
                }
                // Each unit that has a share of the run writes the same.
                self.put(run, input_quads, counts.summary_quad());
            } else {
                self.put(run, first, Codes::reinterpret(quads[0]));
            }
        }
    }

    fn put(&mut self, run: usize, index: usize, quad: Codes) {
        self.quads[index * comptime![self.shape.pitch()] + run] = quad;
    }

    /// Adds its products with the `runs`, which are at `index` of their rows.
    #[expect(clippy::too_many_arguments, reason = "a kernel's struct cannot hold references")]
    pub fn multiply<W: Size, S: Int>(
        &self,
        weight: &Weight<W, S>,
        codec: &Codec,
        rows: &Sequence<Row>,
        runs: &Arrived,
        index: usize,
        sums: &mut Array<f32>,
        #[comptime] tile: Tile,
    ) {
        let at = index % comptime![self.shape.runs()];
        let mut held = Sequence::<Codes>::new();
        #[unroll]
        for quad in 0..comptime![self.shape.run_quads()] {
            held.push(self.quads[comptime![quad * self.shape.pitch()] + at]);
        }
        if comptime![self.shape.fixed.is_some()] {
            let fixed = comptime![self.shape.fixed.unwrap()];
            fixed::multiply(&held, runs, sums, tile.weight_rows, weight.format, fixed);
        } else {
            let mut run_sums = RunSums::new(weight, index, tile);
            #[unroll]
            for quad in 0..comptime![self.shape.run.cols / 4] {
                let mut inputs = Sequence::<Quad>::new();
                inputs.push(Quad::reinterpret(held[quad]));
                run_sums.add(weight, codec, rows, runs, &inputs, quad);
            }
            run_sums.add_to(weight, runs, sums);
        }
    }
}
