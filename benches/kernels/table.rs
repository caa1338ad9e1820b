//! A case's figures, as a row of the table or as JSON.

use std::{collections::BTreeMap, fmt};

use burn::tensor::Device;
use burn_cubequant::{BackendKind, Scheme};
use serde_json::{Value, json};

use crate::case::{Case, Op};

/// Times are in seconds.
pub struct Row<'a> {
    pub case: &'a Case,
    pub seconds: f64,
    pub share_of_copy: f64,
    /// The integer scheme nearest in size, and our bytes a second over its.
    pub integer: Option<(&'a Scheme, f64)>,
    pub stock_quantized: Option<f64>,
    pub stock_dense: Option<f64>,
    pub peers: BTreeMap<&'static str, f64>,
}

pub fn print_header(backend: BackendKind, device: &Device, copy_rate: f64) {
    let threads = || format!("{} threads", rayon::current_num_threads());
    let name = device.identity().map_or_else(threads, |identity| identity.name);
    println!("{backend} on {name}; a copy moves {:.1} GB/s", copy_rate / 1e9);
    println!("Ratios are the other's time over ours.\n");
    println!(
        "{:<42}{:>10}{:>9}{:>12}{:>12}  peers",
        "case", "µs", "of copy", "Burn quant", "Burn float"
    );
}

/// Compares a format's matmul with those of the integer schemes that were timed before it.
pub fn nearest_integer<'a>(
    case: &Case,
    share_of_copy: f64,
    earlier: &[Row<'a>],
) -> Option<(&'a Scheme, f64)> {
    let work = |case: &Case| (case.op, case.dtype, case.shape.clone());
    let distance = |row: &Row<'_>| (row.case.bits_per_weight() - case.bits_per_weight()).abs();
    let alike = earlier.iter().filter(|row| row.case.is_baseline() && work(row.case) == work(case));
    let nearest = alike.min_by(|a, b| distance(a).total_cmp(&distance(b)))?;
    let is_compared = case.is_format() && case.op == Op::Matmul;
    is_compared.then_some((&nearest.case.scheme, share_of_copy / nearest.share_of_copy))
}

impl Row<'_> {
    pub fn json(&self, backend: BackendKind) -> Value {
        let micro = |seconds: f64| 1e6 * seconds;
        let peers: BTreeMap<_, _> =
            self.peers.iter().map(|(name, &time)| (name, micro(time))).collect();
        json!({
            "op": self.case.op.name(),
            "backend": backend.to_string(),
            "scheme": self.case.scheme,
            "dtype": self.case.dtype.name(),
            "shape": self.case.shape,
            "microseconds": micro(self.seconds),
            "share_of_copy": self.share_of_copy,
            "nearest_integer": self.integer.map(|integer| integer.0),
            "share_of_nearest_integer": self.integer.map(|integer| integer.1),
            "burn_quantized_microseconds": self.stock_quantized.map(micro),
            "burn_float_microseconds": self.stock_dense.map(micro),
            "peer_microseconds": peers,
        })
    }
}

impl fmt::Display for Row<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ratio = |other: f64| format!("{:.2}x", other / self.seconds);
        let [quantized, dense] =
            [self.stock_quantized, self.stock_dense].map(|time| time.map_or("-".into(), ratio));
        let (micro, percent) = (1e6 * self.seconds, 100.0 * self.share_of_copy);
        write!(f, "{:<42}{micro:>10.1}{percent:>8.0}%{quantized:>12}{dense:>12}", self.case)?;
        if let Some((scheme, share)) = self.integer {
            write!(f, "  {:.0}% of the bytes a second of {scheme}", 100.0 * share)?;
        }
        self.peers.iter().try_for_each(|(name, &time)| write!(f, "  {name} {}", ratio(time)))
    }
}
