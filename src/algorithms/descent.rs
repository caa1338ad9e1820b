//! Moving one matrix's scales, and perhaps its codes, down a gradient.

use burn::tensor::Tensor;

use super::grid::Grid;
use crate::{PackedTensor, QuantizeTensor, Result};

/// Adam's, for the mean and the mean square.
const DECAYS: [f32; 2] = [0.9, 0.99];
/// The most that a step moves the outermost level, in levels.
const SCALE_RATE: f32 = 0.01;

/// Adam's state for a value in each block.
struct Moments([Tensor<1>; 2]);

impl Moments {
    /// A direction of about unit size.
    fn step(&mut self, gradient: Tensor<1>, count: i32) -> Tensor<1> {
        let terms = [gradient.clone(), gradient.square()];
        let [mean, square] = [0, 1].map(|at| {
            self.0[at] = self.0[at].clone() * DECAYS[at] + terms[at].clone() * (1.0 - DECAYS[at]);
            self.0[at].clone() / (1.0 - DECAYS[at].powi(count))
        });
        mean / (square.sqrt() + 1e-20)
    }
}

pub(crate) struct Trainee {
    /// The codes, with the scales that they are rounded by.
    start: PackedTensor<2>,
    /// The values that are rounded to the codes, if those move too.
    targets: Option<Tensor<2>>,
    grid: Grid,
    moments: [Moments; 2],
    count: i32,
}

impl Trainee {
    pub fn new(start: PackedTensor<2>, targets: Option<Tensor<2>>) -> Result<Self> {
        let grid = Grid::of(&start.scales())?;
        let moments = [(); 2].map(|()| Moments([(); 2].map(|()| grid.scales.zeros_like())));
        Ok(Self { start, targets, grid, moments, count: 0 })
    }

    pub fn packed(&self) -> Result<PackedTensor<2>> {
        let moved = self.targets.clone().map(|targets| targets.quantize_with(&self.start.scales()));
        Ok(moved.unwrap_or_else(|| Ok(self.start.clone()))?.with_scales(self.grid.rounded()?))
    }

    /// `gradient` is that of the values of [`packed`](Self::packed). A target moves by `rounding`
    /// levels against its sign, as in AutoRound (Cheng et al., 2023).
    pub fn step(&mut self, gradient: Tensor<2>, rate: f32, rounding: f32) -> Result<()> {
        self.count += 1;
        let (values, grid) = (self.packed()?.dequantize()?, self.grid.clone());
        let scheme = grid.layout.scheme();
        let (low, high) = scheme.levels().into_inner();
        let gaps = ((1u32 << scheme.bits()) - 1) as f32;
        let gap = grid.scales.clone().abs() * ((high - low) / gaps);

        // A change of scale keeps the middle code in its place if there are offsets, and else zero.
        let mut pull = grid.sums(gradient.clone() * values);
        let offsets = grid.zero_points.clone().filter(|_| scheme.has_offsets());
        let middles = offsets.map(|offsets| offsets + grid.scales.clone() * ((low + high) / 2.0));
        let middles = middles.map(|middles| {
            let push = grid.sums(gradient.clone());
            pull = pull.clone() - push.clone() * middles.clone();
            middles - self.moments[1].step(push, self.count) * gap.clone() * (rate * SCALE_RATE)
        });
        let stretch = self.moments[0].step(pull, self.count) * (-2.0 * rate * SCALE_RATE / gaps);
        self.grid.scales = grid.scales.clone() * (stretch + 1.0);
        if let Some(middles) = middles {
            self.grid.zero_points = Some(middles - self.grid.scales.clone() * ((low + high) / 2.0));
        }
        self.targets = self
            .targets
            .take()
            .map(|targets| targets - gradient.sign() * grid.spread(gap * rounding));
        Ok(())
    }
}
