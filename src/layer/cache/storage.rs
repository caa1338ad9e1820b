//! A cache's buffers, which its steps share.

use std::sync::{Mutex, MutexGuard, PoisonError};

use burn::{
    backend::Dispatch,
    tensor::{DType, Device, Int, StreamId, Tensor},
};
use cubequant::{KvLayout, Layout};

use super::progress::{Progress, Span};
use crate::{
    Error, Result,
    ops::{
        Attended, Buffers, CacheBuffers,
        check::{self, Target},
    },
};

/// Positions are 32-bit integers.
const MOST_ELEMENTS: usize = i32::MAX as usize;

#[derive(Debug)]
pub(crate) struct Storage {
    pub layout: KvLayout,
    pub device: Device,
    layer_count: usize,
    /// An operation takes a layer out, as the only owner may write in place, and puts it back.
    layers: Mutex<Vec<Option<CacheBuffers<Dispatch>>>>,
    /// The stream that wrote to it last.
    stream: Mutex<StreamId>,
    progress: Mutex<Progress>,
}

impl Storage {
    pub fn new(layout: KvLayout, layer_count: usize, device: &Device) -> Result<Self> {
        let device = device.clone().without_autodiff();
        for packed in layout.layouts() {
            let elements = packed.shape().iter().product::<usize>();
            if elements > MOST_ELEMENTS {
                let (limit, actual) = (MOST_ELEMENTS as u128, elements as u128);
                let what = "keys' values in a layer";
                return Err(cubequant::Error::too_large("cache", what, limit, actual).into());
            }
            Target::new(&device, packed)?;
        }
        let zeros = |count: usize| {
            Tensor::<1, Int>::zeros([count.max(1)], (&device, DType::I32)).into_dispatch()
        };
        let buffers = |layout: &Layout| Buffers {
            codes: zeros(layout.code_words()),
            params: zeros(layout.param_words()),
        };
        let layer = |_| {
            let [keys, values] = layout.layouts().each_ref().map(buffers);
            Some(CacheBuffers { keys, values })
        };
        let layers = Mutex::new((0..layer_count).map(layer).collect());
        let stream = Mutex::new(StreamId::current());
        let progress = Mutex::new(Progress::new(layer_count));
        Ok(Self { layout, device, layer_count, layers, stream, progress })
    }

    pub(crate) fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn bytes(&self) -> usize {
        self.layer_count * self.layout.layouts().iter().map(Layout::bytes).sum::<usize>()
    }

    /// Each thread has its own queue, and Burn does not order a write in place across queues. So a
    /// thread that takes over waits for the last one's writes.
    pub fn take_over(&self) -> Result<()> {
        let mut last = self.stream.lock().unwrap_or_else(PoisonError::into_inner);
        if *last != StreamId::current() {
            last.executes(|| self.device.sync()).map_err(Error::device)?;
            *last = StreamId::current();
        }
        Ok(())
    }

    /// Runs an operation on a layer's buffers, and returns its output.
    pub(crate) fn update(
        &self,
        layer: usize,
        span: &Span,
        operation: impl FnOnce(CacheBuffers<Dispatch>) -> Attended<Dispatch>,
    ) -> Result<Tensor<3>> {
        check::index("layer", layer, self.layer_count)?;
        self.progress().check(layer, span)?;
        self.take_over()?;
        let mut layers = self.layers.lock().unwrap_or_else(PoisonError::into_inner);
        let lost =
            || Error::device("an earlier call panicked while it had this layer of the cache");
        let Attended { output, cache } = operation(layers[layer].take().ok_or_else(lost)?);
        layers[layer] = Some(cache);
        self.progress().note(layer, span);
        Ok(Tensor::from_dispatch(output))
    }
}
