//! The tensors of a safetensors file, as `f32`.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use burn::{prelude::*, tensor::DType};
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};

pub struct Weights {
    path: PathBuf,
    bytes: Mmap,
    pub device: Device,
}

impl Weights {
    pub fn open(path: &Path, device: &Device) -> Result<Self> {
        // SAFETY: nothing here writes to the file.
        let bytes = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
        let bytes = bytes.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { path: path.into(), bytes, device: device.clone() })
    }

    /// A vector also serves as a matrix of one row.
    pub fn get<const D: usize>(&self, name: &str, shape: [usize; D]) -> Result<Tensor<D>> {
        let tensor = SafeTensors::deserialize(&self.bytes).and_then(|tensors| tensors.tensor(name));
        let tensor = tensor.with_context(|| format!("cannot read {}", self.path.display()))?;
        let fits = tensor.shape() == shape || (shape[0] == 1 && tensor.shape() == &shape[1..]);
        ensure!(fits, "{name}: expected shape {shape:?}, got {:?}", tensor.shape());
        let dtype = match tensor.dtype() {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => bail!("{name}: expected f32, f16 or bf16, got {other}"),
        };
        let data = TensorData::from_bytes_vec(tensor.data().to_vec(), shape, dtype);
        Ok(Tensor::from_data(data.convert::<f32>(), &self.device))
    }
}
