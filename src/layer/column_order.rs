//! The permuted columns of a packed matrix, as in GPTQ's `desc_act` files.

use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use crate::{Result, burn_shims::readback::ReadBack};

#[derive(Debug, Clone)]
pub(crate) struct ColumnOrder {
    /// The input that each packed column is for.
    inputs: Tensor<1, Int>,
    /// The packed column of each input.
    columns: Tensor<1, Int>,
}

impl ColumnOrder {
    /// `inputs` has each index once.
    pub fn new(inputs: &[u32], device: &Device) -> Self {
        let mut columns = vec![0; inputs.len()];
        inputs.iter().zip(0..).for_each(|(&input, column)| columns[input as usize] = column);
        let [inputs, columns] = [inputs, &columns].map(|indices| {
            let data =
                TensorData::new(bytemuck::cast_slice::<_, i32>(indices).to_vec(), [indices.len()]);
            Tensor::from_data(data, (device, DType::I32))
        });
        Self { inputs, columns }
    }

    pub fn to_host(&self) -> Result<Vec<u32>> {
        self.inputs.clone().read_vec()
    }

    pub fn moved(self, device: &Device) -> Self {
        Self { inputs: self.inputs.to_device(device), columns: self.columns.to_device(device) }
    }

    /// Sorts an axis that runs over the inputs as the packed columns are sorted.
    pub fn sort<const D: usize>(&self, values: Tensor<D>, axis: usize) -> Tensor<D> {
        values.select(axis, self.inputs.clone())
    }

    /// The inverse of [`Self::sort`].
    pub fn restore<const D: usize>(&self, values: Tensor<D>, axis: usize) -> Tensor<D> {
        values.select(axis, self.columns.clone())
    }
}
