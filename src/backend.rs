//! Opening a device by name, with an error where Burn would panic on first use.

use std::{fmt, str::FromStr};

use burn::tensor::Device;

#[cfg(all(feature = "wgpu", target_family = "wasm"))]
use crate::burn_shims::webgpu;
use crate::{Error, Result};

/// A backend that has our kernels. Its name is that of its Cargo feature.
///
/// ```
/// use burn_cubequant::BackendKind;
/// let device = "flex".parse::<BackendKind>()?.device()?; // or `BackendKind::best()`
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BackendKind {
    /// NVIDIA GPUs.
    Cuda,
    /// Vulkan, Metal or DirectX 12, and WebGPU in a browser.
    Wgpu,
    /// Burn's own CPU backend, with our threaded SIMD kernels.
    Flex,
    /// CubeCL's CPU runtime.
    Cpu,
}

const FASTEST_FIRST: [BackendKind; 4] =
    [BackendKind::Cuda, BackendKind::Wgpu, BackendKind::Flex, BackendKind::Cpu];

impl BackendKind {
    /// A real GPU if there is one, else the CPU. Software Vulkan is chosen only if nothing else is
    /// compiled in.
    pub fn best() -> Self {
        let is_fast = |kind: &Self| kind.device().is_ok_and(|device| !kind.is_emulated(&device));
        let last =
            if cfg!(feature = "cuda") && !cfg!(feature = "wgpu") { Self::Cuda } else { Self::Wgpu };
        FASTEST_FIRST.into_iter().find(is_fast).unwrap_or(last)
    }

    /// The backend's default device.
    ///
    /// Unless the program has its own configuration of CubeCL, this also has compiled kernels kept
    /// on disk, beside the results of tuning, in a cache that no other running process uses.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] if its feature is off, or it finds no adapter. In a browser, wgpu needs
    /// [`device_async`](Self::device_async).
    pub fn device(self) -> Result<Device> {
        let unavailable = |reason: String| Error::Unavailable { backend: self.to_string(), reason };
        #[cfg(all(feature = "cube", not(target_family = "wasm")))]
        if self != Self::Flex {
            crate::burn_shims::disk_cache::configure();
        }
        #[cfg(all(feature = "cube", not(target_family = "wasm")))]
        let open = |found: Result<cubecl::Device, _>| match found {
            Ok(device) => {
                crate::burn_shims::capture_mode::relax(&device);
                Ok(Device::new(burn::backend::DispatchDevice::Cube(device)))
            }
            Err(error) => Err(unavailable(format!("{error}"))),
        };
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda => open(cubecl::Device::cuda(0)),
            #[cfg(all(feature = "wgpu", target_family = "wasm"))]
            Self::Wgpu => webgpu::opened().ok_or_else(|| {
                unavailable("a browser cannot wait for it; open it by `device_async`".into())
            }),
            #[cfg(all(feature = "wgpu", not(target_family = "wasm")))]
            Self::Wgpu => {
                #[cfg(target_os = "linux")]
                quiet_wayland();
                open(cubecl::Device::wgpu(Default::default()))
            }
            #[cfg(feature = "flex")]
            Self::Flex => Ok(Device::flex()),
            #[cfg(feature = "cpu")]
            Self::Cpu => open(cubecl::Device::cpu()),
            #[allow(unreachable_patterns, reason = "it depends on the features")]
            _ => Err(unavailable(format!("build with `--features {self}`"))),
        }
    }

    /// The same without blocking, as a browser needs. It calls [`register_fuser`].
    ///
    /// # Errors
    ///
    /// Those of [`device`](Self::device) and of [`register_fuser`].
    pub async fn device_async(self) -> Result<Device> {
        register_fuser()?;
        #[cfg(all(feature = "wgpu", target_family = "wasm"))]
        if self == Self::Wgpu {
            webgpu::open().await?;
        }
        self.device()
    }

    /// [`best`](Self::best) without blocking. Only this can find a browser's GPU.
    pub async fn best_async() -> Self {
        #[cfg(all(feature = "wgpu", target_family = "wasm"))]
        let _ = Self::Wgpu.device_async().await;
        Self::best()
    }

    #[cfg_attr(not(feature = "wgpu"), expect(unused_variables))]
    fn is_emulated(self, device: &Device) -> bool {
        #[cfg(feature = "wgpu")]
        if self == Self::Wgpu {
            return device.identity().is_none_or(|identity| identity.physical.is_none());
        }
        false
    }
}

/// Lets stock layers run from packed weights on a GPU. It must come before the first tensor operation.
///
/// A native program needs no such call, because it is made before `main`. In a browser, make it if you
/// open the device without [`BackendKind`].
///
/// # Errors
///
/// [`Error::Unavailable`] if a tensor operation came first.
pub fn register_fuser() -> Result<()> {
    #[cfg(feature = "cube")]
    crate::burn_shims::fuser::ensure_registered()?;
    Ok(())
}

/// Mesa looks for a Wayland display whenever adapters are listed. On a machine with no desktop,
/// libwayland would print an error for each look.
#[cfg(all(feature = "wgpu", target_os = "linux"))]
fn quiet_wayland() {
    use std::ffi::{c_char, c_void};

    type Handler = extern "C" fn(*const c_char, *mut c_void);
    extern "C" fn ignore(_: *const c_char, _: *mut c_void) {}

    if std::env::var_os("XDG_RUNTIME_DIR").is_some() {
        return;
    }
    // SAFETY: the library runs nothing when it is loaded, and this is the function's signature.
    unsafe {
        let Ok(library) = libloading::Library::new("libwayland-client.so.0") else { return };
        if let Ok(set) = library.get::<unsafe extern "C" fn(Handler)>(b"wl_log_set_handler_client")
        {
            set(ignore);
        }
        // It keeps the handler only while it stays loaded.
        std::mem::forget(library);
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for BackendKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let is_named = |kind: &Self| kind.to_string().eq_ignore_ascii_case(name.trim());
        FASTEST_FIRST.into_iter().find(is_named).ok_or_else(|| Error::Unavailable {
            backend: name.into(),
            reason: "expected `flex`, `wgpu`, `cuda` or `cpu`".into(),
        })
    }
}
