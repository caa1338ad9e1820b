//! Reading a tensor back, with an error where Burn would panic: a browser cannot wait for its GPU.

use burn::tensor::{Element, Tensor, TensorData, kind::Basic, try_read_sync};

use crate::{Error, Result};

/// Runs `work` to its end on this thread.
pub(crate) fn wait<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    try_read_sync(work).unwrap_or_else(|| {
        let reason = "this call waits for the GPU, which a browser does not allow; \
                      use its `_async` form if it has one, or else Flex";
        Err(Error::Unavailable { backend: "wgpu".into(), reason: reason.into() })
    })
}

pub(crate) trait ReadBack: Sized {
    async fn read_data_async(self) -> Result<TensorData>;

    async fn read_vec_async<E: Element>(self) -> Result<Vec<E>> {
        let data = self.read_data_async().await?.try_cast_as::<E>().map_err(Error::device)?;
        data.try_into_vec().map_err(Error::device)
    }

    fn read_data(self) -> Result<TensorData> {
        wait(self.read_data_async())
    }

    fn read_vec<E: Element>(self) -> Result<Vec<E>> {
        wait(self.read_vec_async())
    }

    /// Its only value.
    fn read_scalar<E: Element>(self) -> Result<E> {
        self.read_data()?.iter().next().ok_or_else(|| Error::device("a scalar came back empty"))
    }
}

impl<const D: usize, K: Basic + 'static> ReadBack for Tensor<D, K> {
    async fn read_data_async(self) -> Result<TensorData> {
        let read = self.into_data_async();
        #[cfg(all(feature = "wgpu", target_family = "wasm"))]
        let read = super::webgpu::Uncancelled::new(read);
        read.await.map_err(Error::device)
    }
}
