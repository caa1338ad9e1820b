//! A case's figures, as a row of the table or as JSON.

use std::{collections::BTreeMap, fmt};

use burn::tensor::Device;
use burn_cubequant::BackendKind;
use serde_json::{Value, json};

use crate::case::Case;

/// Times are in seconds.
pub struct Row<'a> {
    pub case: &'a Case,
    pub seconds: f64,
    pub share_of_copy: f64,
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
        self.peers.iter().try_for_each(|(name, &time)| write!(f, "  {name} {}", ratio(time)))
    }
}
