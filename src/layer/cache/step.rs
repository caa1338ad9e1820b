//! Attending through a cache, for the tokens of one step.

use std::sync::Arc;

use burn::{
    backend::Dispatch,
    tensor::{Int, Tensor},
};
use cubequant::AttentionLayer;

use super::{Rotary, Span, Storage};
use crate::{
    Error, Result,
    ops::{
        AttentionOps, OptionalFloats,
        check::{self, Target},
    },
    replay::{Replayable, Walk, Walker},
};

/// How a layer attends. A token always sees itself and the tokens before it, and none after.
#[derive(Debug, Clone, Copy, Default)]
#[must_use]
pub struct Attention<'a> {
    scale: Option<f32>,
    window: Option<usize>,
    rotary: Option<&'a Rotary>,
}

impl<'a> Attention<'a> {
    /// Over all earlier tokens, with scores divided by the root of the head size.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies scores by this instead.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// A sliding window: a token sees only this many, itself included.
    pub fn with_window(self, tokens: usize) -> Self {
        Self { window: Some(tokens), ..self }
    }

    /// Applies this rotary embedding to queries and keys first.
    pub fn with_rotary(self, rotary: &'a Rotary) -> Self {
        Self { rotary: Some(rotary), ..self }
    }

    fn applied_to(&self, mut layer: AttentionLayer) -> Result<AttentionLayer> {
        layer.scale = self.scale.unwrap_or(layer.scale);
        layer.window = self.window.unwrap_or(layer.window);
        if !layer.scale.is_finite() {
            let actual = layer.scale.to_string();
            return Err(Error::setting("attention's scale", "a finite value", actual));
        }
        if layer.window == 0 {
            return Err(Error::setting("attention's window", "at least one token", "0".into()));
        }
        match self.rotary {
            Some(rotary) => Ok(layer.with_rotary(&rotary.table.dims(), rotary.pairs)?),
            None => Ok(layer),
        }
    }
}

/// The places in a [`KvCache`](super::KvCache) of some new tokens. A model's forward takes it beside
/// those tokens, and so can a [`Replay`](crate::Replay).
#[derive(Debug, Clone)]
pub struct KvStep {
    pub(crate) storage: Arc<Storage>,
    pub(crate) positions: Tensor<2, Int>,
    pub(crate) longest: usize,
    pub(crate) span: Arc<Span>,
}

impl KvStep {
    /// Each token's position in its sequence, as `[sequences, tokens]`. Padding has -1.
    pub fn positions(&self) -> Tensor<2, Int> {
        self.positions.clone()
    }

    /// Stores the tokens' keys and values in this layer of the cache, and gives each query's attention
    /// output, as `[sequences, tokens, query heads * head size]`. Padding gets zeros.
    ///
    /// `projected` is `[sequences, tokens, heads * head size]`: a token's query heads, then its key
    /// heads, then its value heads, as a [`FusedLinear`](crate::FusedLinear) of the three layers
    /// gives them. Consecutive query heads share a key head.
    ///
    /// # Errors
    ///
    /// [`cubequant::Error::Shape`] for a tensor or a [`Rotary`] that does not suit the cache or the
    /// step, [`cubequant::Error::OutOfRange`] for a layer that it lacks, [`Error::WrongDevice`], and
    /// [`Error::Setting`] for a bad option, a tensor that wants a gradient, a void step, or one that
    /// follows a step which this layer missed. Nothing is then stored, and the step can be tried again.
    pub fn attend(
        &self,
        layer: usize,
        projected: Tensor<3>,
        attention: &Attention<'_>,
    ) -> Result<Tensor<3>> {
        const NAME: &str = "queries, keys and values";
        let Storage { layout, device, .. } = &*self.storage;
        let (shape, [sequences, tokens]) = (projected.dims(), self.positions.dims());
        if shape[..2] != [sequences, tokens] {
            let expected = format!("[{sequences}, {tokens}, ..], as the cache was advanced by");
            return Err(cubequant::Error::shape(NAME, expected, &shape).into());
        }
        #[cfg(feature = "autodiff")]
        if projected.is_autodiff() && projected.is_tracked() {
            let expected = "a tensor that needs no gradient, as from a model's `valid`";
            return Err(Error::setting(NAME, expected, "one that does".into()));
        }
        let plain =
            AttentionLayer { longest: self.longest, ..AttentionLayer::new(layout, &shape)? };
        let settings = attention.applied_to(plain)?;
        check::same_device(NAME, projected.device(), device.clone())?;
        let target = Target::new(device, &layout.layouts()[0])?;
        target.floats(NAME, &shape, projected.dtype())?;
        target.floats("queries", &settings.output_shape(), burn::tensor::DType::F32)?;
        let table = attention.rotary.map(|rotary| rotary.table.clone().without_autodiff());
        if let Some(table) = &table {
            check::same_device("rotary table", table.device(), device.clone())?;
            target.floats("rotary table", &table.dims(), table.dtype())?;
        }
        self.storage.update(layer, &self.span, |cache| {
            let (projected, table) = (projected.without_autodiff(), OptionalFloats::new(table));
            let positions = self.positions.clone().into_dispatch();
            Dispatch::packed_attend(projected.into_dispatch(), positions, table, cache, settings)
        })
    }
}

impl Replayable for KvStep {}

impl Walk for KvStep {
    fn walk(self, walker: &mut Walker<'_>) -> Self {
        // A graph writes to the cache without a call of `attend`.
        walker.is_plain |= self.storage.take_over().is_err();
        let (storage, span) = (self.storage.clone(), self.span.clone());
        let layers = storage.progress().used_layers();
        walker.is_plain |=
            layers.iter().any(|&layer| storage.progress().check(layer, &span).is_err());
        walker.after_replay.push(Box::new(move || {
            layers.into_iter().for_each(|layer| storage.progress().note(layer, &span));
        }));
        walker.add_constant(self.longest);
        walker.depend_on(&self.storage);
        Self { positions: self.positions.walk(walker), ..self }
    }
}
