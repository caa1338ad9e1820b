//! `compare`: how far each tensor of one file is from its namesake in another.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use burn_cubequant::{Checkpoint, TensorInfo};
use rayon::prelude::*;
use serde::Serialize;

use crate::print::{self, Bar};

#[derive(Serialize, Default)]
pub struct Comparison {
    pub tensors: Vec<Row>,
    pub only_in_a: Vec<String>,
    pub only_in_b: Vec<String>,
    pub skipped: Vec<Skipped>,
}

#[derive(Serialize)]
pub struct Skipped {
    name: String,
    reason: String,
}

/// A figure that is not finite is `null` in JSON.
#[derive(Serialize)]
pub struct Row {
    pub name: String,
    shape: Vec<usize>,
    scheme_a: String,
    scheme_b: String,
    pub max_abs_error: f64,
    rmse: f64,
    /// `‖b - a‖ / ‖a‖`.
    pub relative_error: f64,
    sqnr_db: f64,
    /// The values that differ where one is NaN or an infinity. No other figure counts them.
    pub non_finite: usize,
    /// The largest finite magnitude in either file.
    #[serde(skip)]
    pub extent: f64,
}

#[derive(Default, Clone, Copy)]
struct Sums {
    signal: f64,
    noise: f64,
    max_error: f64,
    extent: f64,
    non_finite: usize,
}

impl Sums {
    fn of((&a, &b): (&f32, &f32)) -> Self {
        if !(a.is_finite() && b.is_finite()) {
            let is_same = a == b || (a.is_nan() && b.is_nan());
            return Self { non_finite: (!is_same).into(), ..Self::default() };
        }
        let (a, b) = (f64::from(a), f64::from(b));
        let (max_error, extent) = ((b - a).abs(), a.abs().max(b.abs()));
        Self { signal: a * a, noise: max_error * max_error, max_error, extent, non_finite: 0 }
    }

    fn and(self, other: Self) -> Self {
        Self {
            signal: self.signal + other.signal,
            noise: self.noise + other.noise,
            max_error: self.max_error.max(other.max_error),
            extent: self.extent.max(other.extent),
            non_finite: self.non_finite + other.non_finite,
        }
    }
}

/// What `measure` gives for each piece of a tensor that has one shape in both files.
pub fn by_piece<T: Send>(
    [a, b]: &[Checkpoint; 2],
    name: &str,
    measure: impl Fn(&[f32], &[f32]) -> T + Sync,
) -> burn_cubequant::Result<Vec<T>> {
    let (a, b) = (a.decoder(name)?, b.decoder(name)?);
    let (count, size) = (a.elements(), a.piece_len().max(b.piece_len()));
    let piece = |start: usize| {
        let range = start..count.min(start + size);
        Ok(measure(&a.read(range.clone())?, &b.read(range)?))
    };
    (0..count).into_par_iter().step_by(size).map(piece).collect()
}

impl Row {
    pub const TITLES: [&str; 7] = ["tensor", "A", "B", "max error", "RMSE", "relative", "SQNR dB"];

    fn new(files: &[Checkpoint; 2], a: TensorInfo, b: TensorInfo) -> Result<Self> {
        ensure!(a.shape == b.shape, "its shape is {:?} in A and {:?} in B", a.shape, b.shape);
        let sum =
            |a: &[f32], b: &[f32]| a.iter().zip(b).map(Sums::of).fold(Sums::default(), Sums::and);
        let sums = by_piece(files, &a.name, sum)?.into_iter().fold(Sums::default(), Sums::and);
        let relative_error =
            if sums.noise == 0.0 { 0.0 } else { (sums.noise / sums.signal).sqrt() };
        Ok(Self {
            rmse: (sums.noise / a.shape.iter().product::<usize>().max(1) as f64).sqrt(),
            name: a.name,
            shape: a.shape,
            scheme_a: a.encoding,
            scheme_b: b.encoding,
            max_abs_error: sums.max_error,
            relative_error,
            sqnr_db: -20.0 * relative_error.log10(),
            non_finite: sums.non_finite,
            extent: sums.extent,
        })
    }

    pub fn cells(&self) -> [String; 7] {
        [
            self.name.clone(),
            self.scheme_a.clone(),
            self.scheme_b.clone(),
            format!("{:.3e}", self.max_abs_error),
            format!("{:.3e}", self.rmse),
            format!("{:.3}%", 100.0 * self.relative_error),
            format!("{:.1}", self.sqnr_db),
        ]
    }
}

impl Comparison {
    pub fn new(files @ [a, b]: &[Checkpoint; 2]) -> Result<Self> {
        let [in_a, in_b] =
            [a, b].map(|file| file.tensors().map(|tensor| tensor.name).collect::<HashSet<_>>());
        let only = |file: &Checkpoint, others: &HashSet<String>| {
            file.tensors().map(|tensor| tensor.name).filter(|name| !others.contains(name)).collect()
        };
        let mut all =
            Self { only_in_a: only(a, &in_b), only_in_b: only(b, &in_a), ..Self::default() };
        let mut bar = Bar::new();
        for (tensor, done) in a.tensors().zip(0..).filter(|(tensor, _)| in_b.contains(&tensor.name))
        {
            let name = tensor.name.clone();
            bar.show(&name, done, in_a.len() as u64);
            match Row::new(files, tensor, b.info(&name)?) {
                Ok(row) => all.tensors.push(row),
                Err(error) => all.skipped.push(Skipped { name, reason: error.to_string() }),
            }
        }
        let cause = all.remarks().next().unwrap_or_else(|| "both files are empty".into());
        ensure!(
            !all.tensors.is_empty(),
            "expected a tensor that both files have, got none: {cause}"
        );
        Ok(all)
    }

    /// A sentence for each thing that the figures leave out.
    pub fn remarks(&self) -> impl Iterator<Item = String> {
        let skipped = self
            .skipped
            .iter()
            .map(|row| format!("`{}` is not compared: {}", row.name, row.reason));
        let unsound = self.tensors.iter().filter(|row| row.non_finite > 0).map(|row| {
            format!(
                "`{}` differs in {} values where one is NaN or an infinity",
                row.name, row.non_finite
            )
        });
        let only = [("A", &self.only_in_a), ("B", &self.only_in_b)].into_iter();
        let only = only.flat_map(|(file, names)| {
            names.iter().map(move |name| format!("`{name}` is only in {file}"))
        });
        skipped.chain(unsound).chain(only)
    }

    pub fn print(&self, as_json: bool) -> Result<()> {
        if as_json {
            return print::json(self);
        }
        print::table(Row::TITLES, 3, self.tensors.iter().map(Row::cells))?;
        Ok(self.remarks().try_for_each(|remark| print::line(&remark))?)
    }
}
