//! Imports the float and the int8 file, from the folder that `MINILM` names.

use burn_cubequant_onnx::Import;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-env-changed=MINILM");
    let folder =
        std::env::var("MINILM").or(Err("set MINILM to the absolute path of the model's files"))?;
    Import::new(format!("{folder}/model.onnx")).run_from_script()?;
    Import::new(format!("{folder}/model_quantized.onnx")).run_from_script()?;
    Ok(())
}
