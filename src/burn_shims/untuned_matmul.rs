//! A float matmul that is not autotuned.
//!
//! Burn compiles and times some twenty kernels for each power of two of each size, and again for each
//! chain of operations that it fuses with them. A factorization goes through all those sizes and
//! multiplies only a few times at each, so tuning would take far longer than the work.

use burn::tensor::Tensor;

/// Passes on no gradient.
pub(crate) fn untuned_matmul(left: Tensor<2>, right: Tensor<2>) -> Tensor<2> {
    let [left, right] = [left, right].map(Tensor::without_autodiff);
    #[cfg(feature = "cube")]
    if left.device().identity().is_some() {
        return cube::product(left, right);
    }
    left.matmul(right)
}

#[cfg(feature = "cube")]
mod cube {
    use burn::{
        backend::{Backend, Dispatch, backend_extension, tensor::FloatTensor},
        tensor::Tensor,
    };
    use burn_cubecl::{
        CubeBackend,
        kernel::matmul::{MatmulStrategy, matmul},
        tensor::CubeTensor,
    };

    #[backend_extension(Cube, Fusion)]
    trait UntunedOps: Backend {
        #[fusion(dtype = left, shape = [left[0], right[1]].into())]
        fn untuned_matmul(left: FloatTensor<Self>, right: FloatTensor<Self>) -> FloatTensor<Self>;
    }

    impl UntunedOps for CubeBackend {
        fn untuned_matmul(left: CubeTensor, right: CubeTensor) -> CubeTensor {
            // `Cube` is made for GPUs.
            let strategy = match left.client.properties().hardware.num_cpu_cores {
                Some(_) => MatmulStrategy::default(),
                None => MatmulStrategy::Cube,
            };
            let dtype = left.dtype;
            matmul(left, right, None, strategy, dtype).expect("it falls back to plain arithmetic")
        }
    }

    pub fn product(left: Tensor<2>, right: Tensor<2>) -> Tensor<2> {
        Tensor::from_dispatch(Dispatch::untuned_matmul(left.into_dispatch(), right.into_dispatch()))
    }
}
