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
        Ok(burn_cubequant::QuantizedFile::load_quantized(Self::new(device), path)?)
    }
}

impl Default for Model {
    fn default() -> Self {
        Self::from_file(WEIGHTS, &Device::default()).unwrap_or_else(|error| panic!("{error}"))
    }
}
