//! Moving a buffer of words between the host and a Burn device.

use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use crate::{Result, burn_shims::readback::ReadBack};

/// Never tracked by autodiff, so that it mixes with any tensor of its device.
pub(super) type Words = Tensor<1, Int>;

pub(super) fn from_buffer(buffer: burn::backend::DispatchTensor) -> Words {
    Words::from_dispatch(buffer).without_autodiff()
}

pub(super) fn upload(words: Vec<u32>, device: &Device) -> Words {
    let mut words: Vec<i32> = bytemuck::cast_vec(words);
    // Not every backend can hold an empty tensor.
    words.resize(words.len().max(1), 0);
    let shape = [words.len()];
    Words::from_data(
        TensorData::new(words, shape),
        (&device.clone().without_autodiff(), DType::I32),
    )
}

pub(super) async fn download(words: &Words, count: usize) -> Result<Vec<u32>> {
    let words = words.clone().read_vec_async::<i32>().await?;
    Ok(bytemuck::cast_slice(&words[..count]).to_vec())
}

pub(super) fn move_to(words: Words, device: &Device) -> Words {
    words.to_device(&device.clone().without_autodiff())
}
