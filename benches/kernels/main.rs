//! Times each kernel beside a copy, stock Burn and the peers. `docs/performance.md` has the method.

mod case;
mod elementwise;
mod experts;
mod matmul;
mod peers;
mod recycle;
mod table;
mod timing;
mod training;

use std::{panic::AssertUnwindSafe, path::PathBuf};

use anyhow::{Context, Result, ensure};
use burn_cubequant::BackendKind;
use clap::Parser;

use crate::{case::Op, peers::Peers, table::Row};

/// Checks and times the kernels.
#[derive(Parser)]
struct Options {
    /// Keep the cases whose label has every word of some FILTER, as in "matmul int4-g128".
    filter: Vec<String>,
    /// flex, wgpu, cuda or cpu [default: a real GPU if there is one, else flex].
    #[arg(long)]
    backend: Option<BackendKind>,
    /// The side of the largest matrices.
    #[arg(long, default_value_t = 8192, value_parser = clap::value_parser!(u32).range(256..=32_768))]
    side: u32,
    /// Leave out stock Burn, which takes minutes to tune its matmuls.
    #[arg(long)]
    no_stock: bool,
    /// The output of `benches/peers/torch_kernels.py` or `ggml_matvec.py` on this machine.
    #[arg(long, value_name = "FILE")]
    peers: Option<PathBuf>,
    /// Print a line of JSON for each case in place of the table.
    #[arg(long)]
    json: bool,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let backend =
        *timing::BACKEND.get_or_init(|| options.backend.unwrap_or_else(BackendKind::best));
    let (device, side) = (&backend.device()?, options.side as usize);
    let peers = options.peers.as_deref().map(Peers::read).transpose()?.unwrap_or_default();
    let mut cases = case::all(device, side);
    cases.retain(|case| options.filter.is_empty() || options.filter.iter().any(|f| case.has(f)));
    ensure!(!cases.is_empty(), "no case matches {:?}", options.filter);

    let copy_rate = timing::copy_rate(backend, device, side).max(peers.copy_rate());
    if !options.json {
        table::print_header(backend, device, copy_rate);
    }
    let mut rows = Vec::new();
    for case in &cases {
        let ours = match case.op {
            Op::Matmul => matmul::ours,
            Op::Experts => experts::ours,
            Op::Learned => training::learned,
            Op::IntegerLinear => training::linear,
            _ => elementwise::ours,
        };
        let (seconds, bytes) = ours(case, device).with_context(|| case.to_string())?;
        // Burn panics on a scheme or a shape that it does not take.
        let stock = |time: &dyn Fn() -> Option<f64>| match options.no_stock {
            true => None,
            false => std::panic::catch_unwind(AssertUnwindSafe(time)).ok().flatten(),
        };
        let (stock_quantized, stock_dense) = match case.op {
            Op::Matmul => (
                stock(&|| matmul::stock_quantized(case, device, copy_rate)),
                stock(&|| matmul::stock_dense(case, device, copy_rate)),
            ),
            Op::Experts | Op::Learned | Op::IntegerLinear => (None, None),
            _ => (stock(&|| elementwise::stock(case, device)), None),
        };
        let share_of_copy = bytes as f64 / seconds / copy_rate;
        let peers = peers.of(case);
        let integer = table::nearest_integer(case, share_of_copy, &rows);
        let row =
            Row { case, seconds, share_of_copy, integer, stock_quantized, stock_dense, peers };
        println!("{}", if options.json { row.json(backend).to_string() } else { row.to_string() });
        rows.push(row);
        device.memory_cleanup();
    }
    Ok(())
}
