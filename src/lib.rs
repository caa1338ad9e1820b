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
//! The [manual] starts at [Getting started](manual::getting_started). [`QuantizeModule`] is for
//! models and [`QuantizeTensor`] for single tensors. [`QuantizedFile`] saves and loads a model, and
//! [`Checkpoint`] trades files with other tools. [`Replay`], [`KvCache`] and [`FusedLinear`] make a
//! whole model fast. The kernels are in [`cubequant`], which does not depend on Burn.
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
#[cfg(feature = "llm")]
pub mod llm;
mod ops;
mod pipeline;
mod quantizer;
mod recipe;
mod replay;
mod tensor;

pub use backend::{BackendKind, register_fuser};
pub use burn_shims::weight_registry::Usage;
pub use cubequant::{
    self, Activation, FloatType, Granularity, Layout, Mapping, Packed, Params, PowerRounding,
    RotaryPairs, ScaleType, Scheme, SchemeBuilder,
};
pub use error::{Error, Rejected, Result};
pub use files::{
    Checkpoint, Decoder, Metadata, Mix, NameMap, OutputFormat, QuantizedFile, SaveProgress, Saved,
    Stored, TensorInfo,
};
pub use layer::{
    Attention, FoldBatchNorm, FusedLinear, KvCache, KvCacheConfig, KvStep, PackedAttention,
    PackedConv, PackedEmbedding, PackedExperts, PackedLinear, PackedMasked, PackedParam,
    PackedRecurrent, Rotary, Weight,
};
pub use pipeline::{
    BlockCall, Budget, Calibration, Comparison, LayerCost, NormReport, QuantizeModule, StepProgress,
};
pub use quantizer::{ActivationQuant, FakeQuant, Learned, Observer};
pub use recipe::{
    Awq, Calibrated, ClipSearch, DataSource, Descent, FloatReport, Fold, Gptq, Hadamard, Hqq,
    IntoStep, LayerKind, Layers, Recipe, Report, Role, SmoothQuant, Step, WeightReport,
};
pub use replay::{Replay, Replayable};
pub use tensor::{PackedTensor, QuantizeTensor, Scales};

/// The traits, and the types that most programs name.
pub mod prelude {
    pub use crate::{
        ActivationQuant, Calibration, FakeQuant, FoldBatchNorm, LayerKind, Learned, Observer,
        PackedAttention, PackedConv, PackedEmbedding, PackedExperts, PackedLinear, PackedMasked,
        PackedParam, PackedRecurrent, PackedTensor, QuantizeModule, QuantizeTensor, QuantizedFile,
        Recipe, Role, Scheme, Step, Weight,
    };
}

/// The manual, which is also the `docs` folder of the repository.
#[cfg(any(doc, doctest))]
pub mod manual {
    /// The pages link to each other by title, and define each title as a file. Markdown takes a
    /// label's first definition, so those that are put before a page here win.
    macro_rules! pages {
        ($($page:ident $file:literal $title:literal,)*) => {
            pages!(concat!($("[", $title, "]: crate::manual::", stringify!($page), "\n",)*); $($page $file)*);
        };
        ($links:expr; $($page:ident $file:literal)*) => {$(
            #[doc = concat!($links, "\n", include_str!(concat!("../docs/", $file, ".md")))]
            pub mod $page {}
        )*};
    }

    pages! {
        getting_started "getting-started" "Getting started",
        models "models" "Models",
        recipes "recipes" "Recipes",
        custom_layers "custom-layers" "Custom layers",
        calibration "calibration" "Calibration",
        generation "generation" "Fast inference",
        llm "llm" "Language models",
        browser "browser" "In the browser",
        activations "activations" "Activations",
        training "training" "Training",
        files "files" "Saving and loading",
        reading "reading" "Reading checkpoints",
        checkpoints "checkpoints" "Other tools' checkpoints",
        onnx "onnx" "ONNX",
        command "command" "The command",
        tensors "tensors" "Tensors",
        formats "formats" "Formats",
        performance "performance" "Performance",
        quality "quality" "Quality",
        kernels "kernels" "Writing kernels",
    }
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
