impl Model {
    /// Loads the weights that the import wrote, or those of `save_quantized`.
    ///
    /// # Errors
    ///
    /// Those of `load_quantized`.
    pub fn from_file(
        path: impl AsRef<std::path::Path>,
        device: &Device,
    ) -> burn_cubequant::Result<Self> {
        use burn_cubequant::{QuantizeModule, QuantizedFile};

        let model = Self::new(device).load_quantized(path)?;
        // Rounding an input again would change the codes that the graph gives to the next ones.
        Ok(if ROUNDS_ACTIVATIONS { model.set_exact_matmul(true) } else { model })
    }
}

impl Default for Model {
    fn default() -> Self {
        Self::from_file(WEIGHTS, &Device::default()).unwrap_or_else(|error| panic!("{error}"))
    }
}
