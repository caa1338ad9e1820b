//! `stock FOLDER FILE` imports a file with burn-onnx alone, as the baseline for speed.

use burn_onnx::{LoadStrategy, ModelGen};

fn main() -> Result<(), &'static str> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, folder, file] = &arguments[..] else { return Err("usage: stock FOLDER FILE") };
    ModelGen::new().input(file).out_dir(folder).load_strategy(LoadStrategy::None).run_from_cli();
    Ok(())
}
