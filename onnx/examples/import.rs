//! Imports ONNX files outside a build script: `import [--exact-activations] FOLDER FILE...`

use burn_cubequant_onnx::Import;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1).peekable();
    let is_exact = arguments.next_if_eq("--exact-activations").is_some();
    let folder = arguments.next().ok_or("usage: import [--exact-activations] FOLDER FILE...")?;
    for file in arguments {
        Import::new(file).exact_activations(is_exact).write_to(&folder)?;
    }
    Ok(())
}
