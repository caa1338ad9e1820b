//! The steps of GPTQ that CubeCL's runtimes have kernels for. They pass on no gradient.

use burn::backend::{
    Backend, ExtensionType, backend_extension,
    tensor::{FloatTensor, IntTensor},
};
use cubequant::Layout;

use super::{Buffers, spec::TensorSpec};

#[derive(Debug, Clone, ExtensionType)]
#[extension_type(fusion: cfg(feature = "cube"))]
pub(crate) struct RoundedPanel<B: Backend> {
    pub targets: FloatTensor<B>,
    pub errors: FloatTensor<B>,
}

#[backend_extension(Cube, Fusion)]
pub(crate) trait GptqOps: Backend {
    #[fusion(dtype = matrix, shape = [matrix[0], 2 * matrix[0]].into())]
    fn factor_panel(matrix: FloatTensor<Self>, damping: f32) -> FloatTensor<Self>;

    #[fusion(meta = |values: &TensorSpec, _, _, _, _, _, _| RoundedPanelMetadata {
        targets: values.clone(),
        errors: values.clone(),
    })]
    fn round_panel(
        values: FloatTensor<Self>,
        terms: FloatTensor<Self>,
        upper: FloatTensor<Self>,
        columns: IntTensor<Self>,
        #[extension_type] grid: Buffers<Self>,
        layout: Layout,
        first_row: usize,
    ) -> RoundedPanel<Self>;
}
