//! The figures that the scripts of `benches/peers` printed.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result};
use burn::tensor::DType;

use crate::case::{Case, Op};

#[derive(serde::Deserialize)]
struct Line {
    name: String,
    shape: Vec<usize>,
    microseconds: f64,
    #[serde(default)]
    gb_per_s: f64,
}

#[derive(Default)]
pub struct Peers(Vec<Line>);

impl Peers {
    /// The script's header and its failed cases have no time, and are passed over.
    pub fn read(path: &Path) -> Result<Self> {
        let text =
            fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        let lines: Vec<_> =
            text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        anyhow::ensure!(!lines.is_empty(), "{} has no timed case", path.display());
        Ok(Self(lines))
    }

    /// In bytes a second, or 0.
    pub fn copy_rate(&self) -> f64 {
        self.0.iter().find(|line| line.name == "copy").map_or(0.0, |line| 1e9 * line.gb_per_s)
    }

    /// The seconds of each peer that does this case's work.
    pub fn of(&self, case: &Case) -> BTreeMap<&'static str, f64> {
        let scheme = case.scheme.to_string();
        let names: &[_] = match (case.op, scheme.as_str()) {
            (Op::Quantize, "int4-g128") => &[("torch.compile", "int4_g128_quantize_pack_compiled")],
            (Op::Dequantize, "int4-g128") => {
                &[("torch.compile", "int4_g128_unpack_dequantize_compiled")]
            }
            (Op::FakeQuant, "int4-g128") => {
                &[("torch.compile", "int4_g128_fake_quantize_compiled")]
            }
            (Op::FakeQuant, "int8") => &[("PyTorch", "fake_quant_per_tensor")],
            (Op::FakeQuant, "int8-channel") => &[("PyTorch", "fake_quant_per_channel_axis0")],
            (Op::FakeQuant, "int8-axis1") => &[("PyTorch", "fake_quant_per_channel_axis1")],
            (Op::Learned, "uint8-channel") => &[("PyTorch", "learnable_per_channel_fwd_bwd")],
            (Op::Experts, "q4_0") => &[("ggml", "experts_q4_0")],
            (Op::IntegerLinear, _) => &[("_int_mm", "int_mm"), ("cuBLAS", "linear")],
            (Op::Matmul, _) if case.dtype == DType::F32 => &[("ggml", scheme.as_str())],
            (Op::Matmul, "int4-g128") => {
                &[("cuBLAS", "linear"), ("tinygemm", "tinygemm"), ("Humming", "humming")]
            }
            (Op::Matmul, _) => &[("cuBLAS", "linear")],
            _ => &[],
        };
        let find = |&(peer, name): &(&'static str, &str)| {
            let line = self.0.iter().find(|line| line.name == name && line.shape == case.shape)?;
            Some((peer, line.microseconds / 1e6))
        };
        names.iter().filter_map(find).collect()
    }
}
