//! The checks as a WebAssembly module, for `checks/browser`.

fn main() {}

#[cfg(target_family = "wasm")]
mod exports {
    use burn_cubequant::BackendKind;
    use conformance::layers;
    use js_sys::{Map, Uint8Array};
    use wasm_bindgen::prelude::*;

    #[wasm_bindgen]
    extern "C" {
        #[wasm_bindgen(js_name = onPanic)]
        fn on_panic(message: &str);
    }

    /// `files` are those of the vectors' folder, by name. It gives the summary as JSON.
    #[wasm_bindgen]
    pub async fn check(backend: &str, files: Map) -> Result<String, JsError> {
        std::panic::set_hook(Box::new(|panic| on_panic(&panic.to_string())));
        let backend: BackendKind = backend.parse()?;
        let (device, is_webgpu) = (&backend.device_async().await?, backend == BackendKind::Wgpu);
        layers::load_calibrated_input(device).await;
        layers::multiply_packed(device, is_webgpu).await;
        layers::generate_by_architecture(device).await;
        if is_webgpu {
            layers::run_floats(device).await;
            layers::refuse_on_webgpu(device);
        }
        let read = |name: &str| Uint8Array::new(&files.get(&name.into())).to_vec();
        Ok(serde_json::to_string(&conformance::run(&read, device).await)?)
    }
}
