//! Quantization for [Burn](https://burn.dev): packed weights in unmodified models, on wgpu, CUDA
//! and the CPU.
//!
//! ```
//! use burn::{nn::transformer::TransformerEncoderConfig, prelude::*};
//! use burn_cubequant::prelude::*;
//!
//! let model = TransformerEncoderConfig::new(64, 256, 4, 2).init(&Device::flex());
//! let recipe = Recipe::new("uint4-g32".parse()?).skip("layers.0.mha");
//! let (model, report) = model.quantize(&recipe)?;
//! assert_eq!(report.bits_per_weight(), 4.625);
//! # Ok::<(), burn_cubequant::Error>(())
//! ```
//!
//! [`QuantizeModule`] is for models and [`QuantizeTensor`] for single tensors. [`QuantizedFile`]
//! saves and loads a model, and [`Checkpoint`] trades files with other tools. [`Replay`],
//! [`KvCache`] and [`FusedLinear`] make a whole model fast. The kernels are in [`cubequant`], which does not depend on Burn.
//!
//! Running out of memory, on the host or on a device, is not an [`Error`].

#[cfg(not(any(feature = "flex", feature = "wgpu", feature = "cuda", feature = "cpu")))]
compile_error!("enable at least one of the features `flex`, `wgpu`, `cuda` and `cpu`");

mod algorithms;
mod backend;
mod burn_shims;
mod error;
mod files;
mod layer;
mod ops;
mod pipeline;
mod quantizer;
mod recipe;
mod replay;
mod tensor;

pub use backend::BackendKind;
pub use burn_shims::weight_registry::Usage;
pub use cubequant::{
    self, Activation, FloatType, Granularity, Layout, Mapping, Packed, Params, PowerRounding,
    RotaryPairs, ScaleType, Scheme, SchemeBuilder,
};
pub use error::{Error, Rejected, Result};
pub use files::{
    Checkpoint, Decoder, Metadata, NameMap, QuantizedFile, SaveProgress, Saved, Stored, TensorInfo,
};
pub use layer::{
    Attention, FoldBatchNorm, FusedLinear, KvCache, KvCacheConfig, KvStep, PackedConv,
    PackedEmbedding, PackedLinear, Rotary,
};
pub use pipeline::{BlockCall, Budget, Calibration, QuantizeModule, StepProgress};
pub use quantizer::{ActivationQuant, FakeQuant, Learned, Observer};
pub use recipe::{
    Descent, Fold, Gptq, Hadamard, LayerKind, Layers, Recipe, Report, SmoothQuant, Step,
    WeightReport,
};
pub use replay::{Replay, Replayable};
pub use tensor::{LearnedScales, PackedTensor, QuantizeTensor, Scales};

/// The traits, and the types that most programs name.
pub mod prelude {
    pub use crate::{
        ActivationQuant, Calibration, FakeQuant, FoldBatchNorm, LayerKind, Learned, Observer,
        PackedConv, PackedEmbedding, PackedLinear, PackedTensor, QuantizeModule, QuantizeTensor,
        QuantizedFile, Recipe, Scheme, Step,
    };
}

#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/calibration.md")]
    struct Calibration;
    #[doc = include_str!("../docs/files.md")]
    struct Files;
    #[doc = include_str!("../docs/formats.md")]
    struct Formats;
    #[doc = include_str!("../docs/generation.md")]
    struct Generation;
    #[doc = include_str!("../docs/kernels.md")]
    struct Kernels;
    #[doc = include_str!("../docs/training.md")]
    struct Training;
    #[doc = include_str!("../docs/models.md")]
    struct Models;
    #[doc = include_str!("../docs/tensors.md")]
    struct Tensors;
}
