//! A Hessian's Cholesky factor, in the order in which its rows and columns are to be rounded.

use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use super::{
    cholesky::{self, Panel},
    download,
    statistics::Statistics,
};
use crate::{Error, Gptq, Result};

/// Below this, `f32` cannot tell a singular matrix from one that is not.
const LEAST_DAMPING: f32 = 1e-4;
const MOST_DAMPING: f32 = 1e4;

pub(crate) struct Factor {
    /// The index that each place holds. The last place is rounded first.
    pub(super) order: Vec<usize>,
    /// Of the sorted Hessian, divided by `mean`.
    pub(super) panels: Vec<Panel>,
    /// The factor's diagonal.
    pivots: Vec<f32>,
    /// The mean of the Hessian's diagonal.
    pub(super) mean: f32,
}

pub(super) fn indices(order: &[usize], device: &Device) -> Tensor<1, Int> {
    let data = TensorData::new(order.iter().map(|&index| index as i32).collect(), [order.len()]);
    Tensor::from_data(data, (device, DType::I32))
}

impl Factor {
    /// It is `None` if there is no Hessian, or that is zero.
    pub fn new(sums: &Statistics, options: &Gptq) -> Result<Option<Self>> {
        Self::weighted(sums, options, |_| 1.0)
    }

    /// For indices whose errors differ in size. `noise` gives each one's mean square.
    pub fn weighted(
        sums: &Statistics,
        options: &Gptq,
        noise: impl Fn(usize) -> f32,
    ) -> Result<Option<Self>> {
        let squares = download(sums.squares.clone())?;
        let total = squares.iter().map(|&square| f64::from(square)).sum::<f64>();
        let mean = (total / squares.len() as f64) as f32;
        let Some(hessian) = sums.hessian.clone().filter(|_| mean.is_normal()) else {
            return Ok(None);
        };
        let mut order = Vec::from_iter((0..squares.len()).rev());
        if options.act_order {
            order.sort_by(|&a, &b| (squares[a] * noise(a)).total_cmp(&(squares[b] * noise(b))));
        }
        let sorted = indices(&order, &hessian.device());
        let hessian = hessian.select(0, sorted.clone()).select(1, sorted) / mean;
        let mut damping = options.damping.max(LEAST_DAMPING);
        loop {
            match cholesky::factor(hessian.clone(), damping)? {
                Some((panels, pivots)) => return Ok(Some(Self { order, panels, pivots, mean })),
                None if damping > MOST_DAMPING => return Err(Error::NonFiniteActivations),
                None => damping *= 10.0,
            }
        }
    }

    /// What a unit of squared error costs at each index, once the places that are rounded after it
    /// have made up for what they can.
    #[cfg(all(feature = "llm", feature = "autodiff"))]
    pub fn costs(&self) -> Vec<f32> {
        let mut costs = vec![0.0; self.order.len()];
        for (&index, pivot) in self.order.iter().zip(&self.pivots) {
            costs[index] = pivot * pivot * self.mean;
        }
        costs
    }

    /// For each place, its column of the factor below the diagonal, divided by its pivot.
    pub(super) fn unit_columns(&self) -> Result<Vec<Vec<f32>>> {
        let mut all = Vec::new();
        for Panel { columns, top, below, .. } in &self.panels {
            let (width, below) = (columns.len(), below.clone().map(download).transpose()?);
            let (top, pivots) = (download(top.clone())?, &self.pivots[columns.clone()]);
            let rows = || top.chunks(width).chain(below.iter().flat_map(|rest| rest.chunks(width)));
            all.extend(
                (0..width)
                    .map(|at| Vec::from_iter(rows().skip(at + 1).map(|row| row[at] / pivots[at]))),
            );
        }
        Ok(all)
    }
}
