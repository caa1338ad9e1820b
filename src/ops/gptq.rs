//! The steps of GPTQ that CubeCL's runtimes have kernels for. They pass on no gradient.

use burn::backend::{
    Backend, backend_extension,
    tensor::{FloatTensor, IntTensor},
};
use cubequant::Layout;

use super::Buffers;

#[backend_extension(Cube, Fusion)]
pub(crate) trait GptqOps: Backend {
    #[fusion(dtype = matrix, shape = [matrix[0], 2 * matrix[0]].into())]
    fn factor_panel(matrix: FloatTensor<Self>, damping: f32) -> FloatTensor<Self>;

    #[fusion(dtype = values, shape = [2 * values[0], values[1]].into())]
    fn round_panel(
        values: FloatTensor<Self>,
        terms: FloatTensor<Self>,
        upper: FloatTensor<Self>,
        columns: IntTensor<Self>,
        #[extension_type] grid: Buffers<Self>,
        layout: Layout,
        first_row: usize,
    ) -> FloatTensor<Self>;
}
