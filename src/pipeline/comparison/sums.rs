//! Summing the differences between two models' outputs, batch by batch.

use burn::tensor::{DType, Tensor, activation::softmax};

use super::Comparison;
use crate::{
    Error, Result,
    algorithms::{download, kl_terms, total},
};

/// Rows whose variance is a smaller share of their energy are too alike to judge by it.
const LEAST_VARIANCE: f64 = 1e-3;

/// Sums over rows. The values are the features, or the probabilities that logits give.
#[derive(Clone, Default)]
pub(super) struct Sums {
    has_logits: bool,
    rows: usize,
    kl: f64,
    /// Of the cosines, or of the rows whose top class agrees.
    similarity: f64,
    squared_error: f64,
    /// Of the float values' squares.
    energy: f64,
    /// Of each column's float values. It is empty once batches differ in width.
    columns: Vec<f64>,
}

impl Sums {
    pub fn of(float: &Tensor<2>, quantized: Tensor<2>, has_logits: bool) -> Result<Self> {
        let (float, quantized) = (float.clone().without_autodiff(), quantized.without_autodiff());
        let [rows, width] = float.dims();
        if quantized.dims() != float.dims() {
            let actual = format!("{:?} and {:?}", float.dims(), quantized.dims());
            return Err(Error::setting("comparing", "outputs of one shape", actual));
        }
        if rows * width == 0 {
            return Ok(Self { has_logits, ..Self::default() });
        }
        let (kl, similarity, float, quantized) = if has_logits {
            if width == 1 {
                let actual = "one; call `features`".into();
                return Err(Error::setting("comparing", "logits of two or more classes", actual));
            }
            let agrees = float.clone().argmax(1).equal(quantized.clone().argmax(1));
            let kl = total(kl_terms(float.clone(), quantized.clone()))?;
            (kl, agrees.float().cast(DType::F32), softmax(float, 1), softmax(quantized, 1))
        } else {
            (0.0, cosines(&float, &quantized), float, quantized)
        };
        let energy = total(float.clone().square())?;
        if !energy.is_finite() {
            return Err(Error::NonFiniteActivations);
        }
        let squared_error = total((quantized - float.clone()).square())?;
        let columns = download(float.sum_dim(0))?.into_iter().map(f64::from).collect();
        let similarity = total(similarity)?;
        let sums = Self { has_logits, rows, kl, similarity, squared_error, energy, columns };
        Ok(match (kl + similarity + squared_error).is_finite() {
            true => sums,
            false => {
                Self { kl: f64::INFINITY, squared_error: f64::INFINITY, similarity: 0.0, ..sums }
            }
        })
    }

    pub fn add(&mut self, other: &Self) {
        if self.rows == 0 {
            *self = other.clone();
        } else if other.rows > 0 {
            self.rows += other.rows;
            self.kl += other.kl;
            self.similarity += other.similarity;
            self.squared_error += other.squared_error;
            self.energy += other.energy;
            if self.columns.len() != other.columns.len() {
                self.columns.clear();
            }
            self.columns.iter_mut().zip(&other.columns).for_each(|(sum, term)| *sum += term);
        }
    }

    /// Whether the two outputs were the very same.
    pub fn is_exact(&self) -> bool {
        self.squared_error == 0.0 && self.kl == 0.0
    }

    /// The mean KL divergence, or the relative error.
    pub fn loss(&self) -> f64 {
        match self.has_logits {
            _ if self.is_exact() => 0.0,
            true => (self.kl / self.rows as f64).max(0.0),
            false => (self.squared_error / self.energy).sqrt(),
        }
    }

    pub fn comparison(&self) -> Result<Comparison> {
        if self.rows == 0 {
            return Err(Error::setting("comparing", "an output with values", "none".into()));
        }
        let (rows, similarity) = (self.rows as f64, self.similarity / self.rows as f64);
        let variance = self.energy - self.columns.iter().map(|sum| sum * sum).sum::<f64>() / rows;
        let varies = !self.columns.is_empty() && variance > LEAST_VARIANCE * self.energy;
        Ok(Comparison {
            rows: self.rows,
            kl: self.has_logits.then(|| self.loss()),
            top1_agreement: self.has_logits.then_some(similarity),
            cosine: (!self.has_logits).then_some(similarity),
            relative_error: (!self.has_logits).then(|| self.loss()),
            unexplained_variance: varies.then(|| self.squared_error / variance),
            costliest: Vec::new(),
        })
    }
}

/// Two rows of zeros have a cosine of 1, and one beside any other row has 0.
fn cosines(a: &Tensor<2>, b: &Tensor<2>) -> Tensor<2> {
    let [a_size, b_size] = [a, b].map(|rows| rows.clone().square().sum_dim(1).sqrt());
    let are_zero = (a_size.clone() + b_size.clone()).equal_elem(0.0);
    let sizes = (a_size * b_size).clamp_min(f32::MIN_POSITIVE);
    ((a.clone() * b.clone()).sum_dim(1) / sizes).mask_fill(are_zero, 1.0)
}
