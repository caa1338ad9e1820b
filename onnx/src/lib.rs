#![doc = include_str!("../README.md")]

mod codegen;
mod error;
mod graph;
mod plan;
mod rewrite;
mod weights;

use std::{
    env, fs,
    path::{Path, PathBuf},
};

pub use error::{Error, Result};

/// The import of one ONNX file. It writes `NAME.rs` and `NAME.safetensors` for `NAME.onnx`.
///
/// ```no_run
/// // In build.rs:
/// burn_cubequant_onnx::Import::new("model.onnx").run_from_script()?;
/// # Ok::<(), burn_cubequant_onnx::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Import {
    path: PathBuf,
    exact_activations: bool,
}

impl Import {
    /// An import of this file, which may be in floats or already quantized.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), exact_activations: false }
    }

    /// Whether `DynamicQuantizeLinear` rounds as in onnxruntime, with one scale for the whole batch.
    /// By default its input goes to the packed matmul as it is, which is faster and loses less.
    ///
    /// ```no_run
    /// # use burn_cubequant_onnx::Import;
    /// Import::new("model_quantized.onnx").exact_activations(true).run_from_script()?;
    /// # Ok::<(), burn_cubequant_onnx::Error>(())
    /// ```
    pub fn exact_activations(self, exact_activations: bool) -> Self {
        Self { exact_activations, ..self }
    }

    /// Writes the two files to a build script's `OUT_DIR`, and has Cargo watch the model's files.
    ///
    /// # Errors
    ///
    /// Those of [`write_to`](Self::write_to), and [`Error::Io`] outside a build script.
    pub fn run_from_script(&self) -> Result<()> {
        let unset = || Error::io("OUT_DIR")(std::io::Error::other("only a build script has it"));
        for path in self.import(Path::new(&env::var_os("OUT_DIR").ok_or_else(unset)?))? {
            println!("cargo::rerun-if-changed={}", path.display());
        }
        Ok(())
    }

    /// Writes the two files to a folder, in place of any of their names.
    ///
    /// ```no_run
    /// burn_cubequant_onnx::Import::new("model.onnx").write_to("src/generated")?;
    /// # Ok::<(), burn_cubequant_onnx::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] or [`Error::Generator`] for a node that cannot run,
    /// [`Error::Malformed`] for a damaged file, and [`Error::Io`] or [`Error::Weights`] if reading
    /// or writing fails.
    pub fn write_to(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.import(folder.as_ref()).map(drop)
    }

    /// Returns the files that it read.
    fn import(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        let (mut model, files) = graph::read(&self.path)?;
        let plan = rewrite::rewrite(&mut model, self.exact_activations)?;
        let folder = std::path::absolute(folder).map_err(Error::io(folder))?;
        let output = folder.join(self.path.file_name().unwrap_or_default());
        let [code, weights] =
            ["rs", "safetensors"].map(|extension| output.with_extension(extension));
        let (source, checkpoint) = codegen::generate(&model, plan, &weights.to_string_lossy())?;

        fs::create_dir_all(&folder).map_err(Error::io(&folder))?;
        checkpoint.check_keeps(&Vec::from_iter(files.iter().map(PathBuf::as_path)), &weights)?;
        checkpoint.save(&weights)?;
        fs::write(&code, source).map_err(Error::io(&code))?;
        Ok(files)
    }
}
