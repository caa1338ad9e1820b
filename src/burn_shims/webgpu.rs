//! A browser's GPU, which Burn opens only once and only asynchronously.

use std::sync::OnceLock;

use burn::tensor::Device;
use cubecl::wgpu::wgpu::DeviceType;

use crate::{Error, Result};

/// With whether it runs on the CPU.
static OPENED: OnceLock<(Device, bool)> = OnceLock::new();

pub(crate) async fn open() -> Result<()> {
    if OPENED.get().is_some() {
        return Ok(());
    }
    match Device::wgpu_options().init_with_setup_async().await {
        Ok((device, setup)) => {
            let is_emulated = setup.adapter.get_info().device_type == DeviceType::Cpu;
            _ = OPENED.set((device, is_emulated));
            Ok(())
        }
        // Another call opened it meanwhile.
        Err(_) if OPENED.get().is_some() => Ok(()),
        Err(error) => Err(Error::Unavailable { backend: "wgpu".into(), reason: error.to_string() }),
    }
}

pub(crate) fn opened() -> Option<Device> {
    OPENED.get().map(|(device, _)| device.clone())
}

pub(crate) fn is_emulated() -> bool {
    OPENED.get().is_some_and(|&(_, is_emulated)| is_emulated)
}
