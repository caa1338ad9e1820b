//! Statistics of a layer's inputs `X`, which have a row for each token.

use burn::tensor::{DType, Device, Tensor, s};

use super::{total, transform::Transform};
use crate::{Error, Result, burn_shims::untuned_matmul::untuned_matmul};

/// What is gathered beside the squares.
#[derive(Clone, Copy, Default)]
pub(crate) struct Needs {
    pub peaks: bool,
    pub hessian: bool,
    pub drift: bool,
}

/// What is added to each value of a Hessian's diagonal.
#[cfg(all(feature = "llm", feature = "autodiff"))]
#[derive(Clone, Copy)]
pub(crate) struct Damping {
    /// A share of that value.
    pub of_itself: f32,
    /// A further share of it, for each column a row.
    pub for_few: f32,
    /// A share of the median value. The mean would be that of a few outliers.
    pub of_median: f32,
}

pub(crate) struct Statistics {
    needs: Needs,
    rows: usize,
    /// Each column's sum of squares.
    pub squares: Tensor<1>,
    /// Each column's largest magnitude.
    pub peaks: Option<Tensor<1>>,
    /// `Xᵀ · X`, the Hessian of the layer's squared output error.
    pub hessian: Option<Tensor<2>>,
    /// `(F - X)ᵀ · X`, where `F` are the rows that the float model has in the place of `X`.
    pub drift: Option<Tensor<2>>,
    /// In a weight of experts, those of each one's own rows, if it had any.
    pub experts: Vec<Option<Statistics>>,
}

pub(crate) fn add_to(sum: &mut Option<Tensor<2>>, term: Tensor<2>) {
    *sum = Some(sum.take().into_iter().fold(term, |term, sum| sum + term));
}

/// `rowsᵀ · rows`. It is symmetric, so splitting it twice saves three eighths of the work.
fn hessian(rows: Tensor<2>, splits: u8) -> Tensor<2> {
    const NARROWEST: usize = 64;
    let half = rows.dims()[1] / 2;
    if splits == 0 || half < NARROWEST {
        return untuned_matmul(rows.clone().transpose(), rows);
    }
    let (left, right) = (rows.clone().slice(s![.., ..half]), rows.slice(s![.., half..]));
    let corner = untuned_matmul(left.clone().transpose(), right.clone());
    let [left, right] = [left, right].map(|part| hessian(part, splits - 1));
    let halves = [[left, corner.clone()], [corner.transpose(), right]];
    Tensor::cat(halves.map(|pair| Tensor::cat(pair.into(), 1)).into(), 0)
}

fn diagonal_part(matrix: Tensor<2>) -> Tensor<2> {
    matrix.triu(0).tril(0)
}

impl Statistics {
    pub fn new(cols: usize, needs: Needs, device: &Device) -> Self {
        let squares = Tensor::zeros([cols], (device, DType::F32));
        Self {
            needs,
            rows: 0,
            peaks: needs.peaks.then(|| squares.clone()),
            squares,
            hessian: None,
            drift: None,
            experts: Vec::new(),
        }
    }

    /// The sums over all the experts, with each one's own beside them.
    pub fn of_experts(mut self, experts: Vec<Option<Self>>) -> Self {
        for expert in experts.iter().flatten() {
            self.rows += expert.rows;
            self.squares = self.squares + expert.squares.clone();
            self.peaks = self.peaks.zip(expert.peaks.clone()).map(|(a, b)| a.max_pair(b));
            expert.hessian.iter().for_each(|hessian| add_to(&mut self.hessian, hessian.clone()));
        }
        Self { experts, ..self }
    }

    pub fn unreached_experts(&self) -> Vec<usize> {
        (0..self.experts.len()).filter(|&expert| self.experts[expert].is_none()).collect()
    }

    pub fn add(&mut self, rows: Tensor<2>, float_rows: Option<Tensor<2>>) {
        self.rows += rows.dims()[0];
        self.squares = self.squares.clone() + rows.clone().square().sum_dim(0).flatten::<1>(0, 1);
        self.peaks = self
            .peaks
            .take()
            .map(|peaks| peaks.max_pair(rows.clone().abs().max_dim(0).flatten(0, 1)));
        if self.needs.hessian {
            add_to(&mut self.hessian, hessian(rows.clone(), 2));
        }
        if let Some(floats) = float_rows {
            add_to(&mut self.drift, untuned_matmul((floats - rows.clone()).transpose(), rows));
        }
    }

    /// The fewer the rows are, the more this shrinks the Hessian toward its diagonal.
    fn shrunk(mut self) -> Self {
        let trust = self.rows as f32 / (self.rows + self.squares.dims()[0]) as f32;
        self.hessian = self
            .hessian
            .map(|hessian| hessian.clone() * trust + diagonal_part(hessian) * (1.0 - trust));
        self
    }

    /// Raises the diagonal of the Hessian, and of each expert's.
    #[cfg(all(feature = "llm", feature = "autodiff"))]
    pub fn damped(mut self, damping: Damping) -> Result<Self> {
        let (mut sorted, cols) = (super::download(self.squares.clone())?, self.squares.dims()[0]);
        let median = *sorted.select_nth_unstable_by(cols / 2, f32::total_cmp).1;
        let share = damping.of_itself + damping.for_few * cols as f32 / self.rows.max(1) as f32;
        let added = self.squares.clone() * share + median * damping.of_median;
        self.hessian = self.hessian.map(|hessian| {
            diagonal_part(added.clone().unsqueeze::<2>().expand([cols, cols])) + hessian
        });
        let experts = self.experts.into_iter();
        let experts = experts.map(|expert| expert.map(|sums| sums.damped(damping)).transpose());
        Ok(Self { squares: self.squares + added, experts: experts.collect::<Result<_>>()?, ..self })
    }

    /// Those of this many rows, from their Hessian.
    #[cfg(all(feature = "llm", feature = "autodiff"))]
    pub fn of_hessian(hessian: Tensor<2>, rows: usize) -> Self {
        let needs = Needs { hessian: true, ..Needs::default() };
        let squares = diagonal_part(hessian.clone()).sum_dim(0).flatten(0, 1);
        let empty = Self::new(hessian.dims()[0], needs, &hessian.device());
        Self { rows, squares, hessian: Some(hessian), ..empty }
    }

    /// For an expert, which may get so few tokens that GPTQ would fit those and harm all others.
    pub fn shrunk_if_few(self) -> Self {
        if self.rows < 2 * self.squares.dims()[0] { self.shrunk() } else { self }
    }

    /// For rows that only estimate the inputs. Their peaks say nothing of the inputs'.
    #[cfg(feature = "autodiff")]
    pub fn estimated(self) -> Self {
        Self { peaks: None, ..self.shrunk() }
    }

    /// Those of the same rows after `transform`, less the peaks. A rotation needs the Hessian.
    pub fn transformed(&self, transform: &Transform) -> Self {
        let [hessian, drift] = [&self.hessian, &self.drift]
            .map(|sums| sums.clone().map(|sum| transform.input(transform.input(sum, 0), 1)));
        let squares = match hessian.clone().filter(|_| transform.rotation.is_some()) {
            Some(hessian) => diagonal_part(hessian).sum_dim(0).flatten(0, 1).clamp_min(0.0),
            None => {
                let scales = transform.scales.iter().cloned();
                scales.fold(self.squares.clone(), |squares, scales| squares / scales.square())
            }
        };
        let experts =
            self.experts.iter().map(|expert| Some(expert.as_ref()?.transformed(transform)));
        Self { squares, peaks: None, hessian, drift, experts: experts.collect(), ..*self }
    }

    pub fn check_finite(&self) -> Result<()> {
        let sums = self.drift.iter().cloned().chain([self.squares.clone().unsqueeze()]);
        let sum: Result<f64> = sums.map(total).sum();
        if sum?.is_finite() { Ok(()) } else { Err(Error::NonFiniteActivations) }
    }

    /// The squares over their mean, and above zero where no input ever was.
    pub fn importance(&self) -> Tensor<1> {
        self.squares.clone() / self.squares.clone().mean().clamp_min(f32::MIN_POSITIVE) + 1e-6
    }

    /// The importance of each value in a matrix of this many rows, or one row that serves for all.
    /// An expert with no inputs gets zeros, by which no search finds anything better.
    pub fn importance_of_values(&self, rows: usize) -> Tensor<2> {
        if self.experts.is_empty() {
            return self.importance().unsqueeze();
        }
        let (count, cols) = (self.experts.len(), self.squares.dims()[0]);
        let of_expert = |expert: &Option<Self>| {
            expert.as_ref().map_or_else(|| self.squares.zeros_like(), Self::importance)
        };
        let each = Tensor::cat(self.experts.iter().map(of_expert).collect(), 0);
        each.reshape([count, 1, cols]).expand([count, rows / count, cols]).reshape([rows, cols])
    }
}
