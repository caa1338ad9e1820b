//! A browser's GPU, which Burn opens only once and only asynchronously, and reads from it.

use std::{
    pin::Pin,
    sync::OnceLock,
    task::{Context, Poll, ready},
};

use burn::tensor::Device;
use burn_cubecl::kernel::matmul::MatmulStrategy;
use cubecl::wgpu::wgpu::Features;

use crate::{Error, Result};

static OPENED: OnceLock<Device> = OnceLock::new();

pub(crate) async fn open() -> Result<()> {
    let unavailable = |reason: String| Error::Unavailable { backend: "wgpu".into(), reason };
    if OPENED.get().is_some() {
        return Ok(());
    }
    // It tries kernels that need subgroups, and a browser reports their failure too late to skip them.
    if !matches!(MatmulStrategy::default(), MatmulStrategy::Cube) {
        return Err(unavailable(
            "Burn's feature `autotune` is on, and its float matmul would panic in a browser; \
             depend on `burn` with `default-features = false`"
                .into(),
        ));
    }
    match Device::wgpu_options().init_with_setup_async().await {
        // CubeCL would panic at the first operation.
        Ok((_, setup)) if !setup.device.features().contains(Features::TIMESTAMP_QUERY) => {
            Err(unavailable("CubeCL needs WebGPU's feature `timestamp-query`".into()))
        }
        Ok((device, _)) => {
            _ = OPENED.set(device);
            Ok(())
        }
        // Another call opened it meanwhile.
        Err(_) if OPENED.get().is_some() => Ok(()),
        Err(error) => Err(unavailable(error.to_string())),
    }
}

pub(crate) fn opened() -> Option<Device> {
    OPENED.get().cloned()
}

/// A read that goes on to its end if it is dropped. CubeCL would else reuse a staging buffer that is
/// still being mapped, and later reads would fail.
pub(crate) struct Uncancelled<F: Future + 'static>(Option<Pin<Box<F>>>);

impl<F: Future> Uncancelled<F> {
    pub fn new(read: F) -> Self {
        Self(Some(Box::pin(read)))
    }
}

impl<F: Future> Future for Uncancelled<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let output = ready!(self.0.as_mut().expect("it has not finished").as_mut().poll(context));
        self.0 = None;
        Poll::Ready(output)
    }
}

impl<F: Future> Drop for Uncancelled<F> {
    fn drop(&mut self) {
        if let Some(read) = self.0.take() {
            wasm_bindgen_futures::spawn_local(async { _ = read.await });
        }
    }
}
