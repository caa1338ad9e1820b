//! The steps of a whole window of each row, spread over a team's lanes.
//!
//! Memory gives a row's scales faster at once than a few with each pass.

use cubecl::prelude::*;

use crate::{
    device::matmul::weight::{Arrived, Row, Runs, Weight},
    format::Origin,
    step::Step,
};

/// The columns that must share a step.
pub(super) const SPAN: usize = 128;

#[derive(CubeType)]
pub(super) struct HeldSteps {
    /// By row, and then by stretch: a span for each lane.
    steps: Sequence<Step>,
    #[cube(comptime)]
    stretches: usize,
    #[cube(comptime)]
    lanes: usize,
}

#[cube]
impl HeldSteps {
    /// Those of the stretches from column `first` on.
    pub fn load<W: Size, S: Int>(
        weight: &Weight<W, S>,
        rows: &Sequence<Row>,
        first: usize,
        #[comptime] stretches: usize,
        #[comptime] lanes: usize,
    ) -> HeldSteps {
        let mut steps = Sequence::<Step>::new();
        #[unroll]
        for i in 0..comptime![rows.len() * stretches] {
            let span = UNIT_POS_X as usize % lanes + comptime![i % stretches * lanes];
            steps.push(weight.step(rows[comptime![i / stretches]], first + span * SPAN));
        }
        HeldSteps { steps, stretches, lanes }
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
    fn at<W: Size, S: Int>(&self, weight: &Weight<W, S>, index: usize) -> Sequence<Step> {
        let span = index / comptime![SPAN / weight.run.cols];
        let stretch = span / self.lanes % self.stretches;
        let owner = (UNIT_POS_PLANE as usize / self.lanes * self.lanes + span % self.lanes) as u32;
        let mut steps = Sequence::<Step>::new();
        #[unroll]
        for row in 0..comptime![self.steps.len() / self.stretches] {
            let first = self.steps[comptime![row * self.stretches]];
            let mut scale = first.scale;
            let mut origin = first.origin;
            #[unroll]
            for other in 1..self.stretches {
                let step = self.steps[comptime![row * self.stretches + other]];
                scale = select(stretch == other, step.scale, scale);
                origin = select(stretch == other, step.origin, origin);
            }
            if comptime![weight.format.origin == Origin::Implied] {
                origin = first.origin;
            } else {
                origin = plane_shuffle(origin, owner);
            }
            steps.push(Step { scale: plane_shuffle(scale, owner), origin });
        }
        steps
    }
}
