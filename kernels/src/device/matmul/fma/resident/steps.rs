//! The steps of a whole window of each row, spread over a team's lanes.
//!
//! Memory gives a row's scales faster at once than a few with each pass.

use cubecl::prelude::*;

use crate::{
    device::matmul::weight::{Arrived, Row, Runs, Weight},
    format::{ZeroKind, qparams::QParams},
};

/// The columns that must share a step.
pub(super) const SPAN: usize = 128;

#[derive(CubeType)]
pub(super) struct HeldQParams {
    /// By row, and then by stretch: a span for each lane.
    steps: Sequence<QParams>,
    #[cube(comptime)]
    stretches: usize,
    #[cube(comptime)]
    lanes: usize,
}

#[cube]
impl HeldQParams {
    /// Those of the stretches from column `first` on.
    pub fn load<W: Size, S: Int>(
        weight: &Weight<W, S>,
        rows: &Sequence<Row>,
        first: usize,
        #[comptime] stretches: usize,
        #[comptime] lanes: usize,
    ) -> HeldQParams {
        let mut steps = Sequence::<QParams>::new();
        #[unroll]
        for i in 0..comptime![rows.len() * stretches] {
            let span = UNIT_POS_X as usize % lanes + comptime![i % stretches * lanes];
            steps.push(weight.step(rows[comptime![i / stretches]], first + span * SPAN));
        }
        HeldQParams { steps, stretches, lanes }
    }

    /// The runs that were loaded at `index`, with these steps if it holds any.
    pub fn arrived<W: Size, S: Int>(
        &self,
        weight: &Weight<W, S>,
        rows: &Sequence<Row>,
        loaded: &Runs,
        index: usize,
    ) -> Arrived {
        let runs = loaded.arrived_times(weight, rows, index, 1u32);
        if comptime![self.stretches > 0] {
            Arrived { codes: runs.codes, steps: self.at(weight, index) }
        } else {
            runs
        }
    }

    /// Each row's at the run `index`, which is in the same stretch for all lanes.
    fn at<W: Size, S: Int>(&self, weight: &Weight<W, S>, index: usize) -> Sequence<QParams> {
        let span = index / comptime![SPAN / weight.run.cols];
        let stretch = span / self.lanes % self.stretches;
        let owner = (UNIT_POS_PLANE as usize / self.lanes * self.lanes + span % self.lanes) as u32;
        let mut steps = Sequence::<QParams>::new();
        #[unroll]
        for row in 0..comptime![self.steps.len() / self.stretches] {
            let first = self.steps[comptime![row * self.stretches]];
            let mut scale = first.scale;
            let mut zero_point = first.zero_point;
            #[unroll]
            for other in 1..self.stretches {
                let step = self.steps[comptime![row * self.stretches + other]];
                scale = select(stretch == other, step.scale, scale);
                zero_point = select(stretch == other, step.zero_point, zero_point);
            }
            if comptime![weight.format.zero_point == ZeroKind::Implied] {
                zero_point = first.zero_point;
            } else {
                zero_point = plane_shuffle(zero_point, owner);
            }
            steps.push(QParams { scale: plane_shuffle(scale, owner), zero_point });
        }
        steps
    }
}
