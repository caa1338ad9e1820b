//! Fake-quant with state: observed ranges, learned scales and a schedule.

mod finite;
mod histogram;
mod layer;
mod learning;
mod module;
mod observer;
mod padding;
mod settings;

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use burn::{
    module::{Flag, Param, ParamId},
    tensor::{DType, Device, Tensor},
};
use cubequant::{Layout, Scheme};

use self::observer::Observed;
pub(crate) use self::{
    finite::non_finite,
    module::{COUNTERS, LoadedCounters, with_autodiff},
    padding::Padding,
};
pub use self::{
    layer::FakeQuant,
    settings::{ActivationQuant, Learned, Observer},
};
use crate::{
    Error, PackedTensor, QuantizeTensor, Result, Scales, burn_shims::readback::ReadBack,
    burn_shims::tied::Tied, ops::check, tensor::check_same_blocks,
};

#[derive(Debug, Clone)]
pub(crate) struct Quantizer {
    pub settings: Arc<ActivationQuant>,
    /// The layout that its scales are for, if it keeps any.
    layout: Option<Layout>,
    /// What the optimizer has added to the state's start. Weight decay draws it back there.
    learned: Option<Param<Tensor<1>>>,
    /// Clones share it, as they do a batch norm's statistics, so replicas cannot drift apart.
    state: Arc<Mutex<State>>,
    ids: [ParamId; 5],
    training: Param<Flag>,
    device: Device,
    pub is_enabled: bool,
    pub is_frozen: bool,
    /// While this is set, it observes outside training too, and passes values through.
    pub is_calibrating: bool,
}

/// What a quantizer is given.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Values {
    Weight,
    Activations,
}

/// What a forward pass changes. None of it is tracked by autodiff.
#[derive(Debug, Clone, Default)]
struct State {
    /// Counted only while the schedule waits for them.
    passes: u32,
    /// Whether a model has trained with it in this process, which fixes it to its device.
    is_in_use: bool,
    has_observed: bool,
    seen: Option<Observed>,
    has_started: bool,
    /// The scales and any zero points or offsets that learning starts from.
    start: Option<Tensor<1>>,
    /// The scales that `seen` gives, once they were asked for.
    cached_scales: Option<Scales>,
}

impl Quantizer {
    /// `shape` is that of a tensor with as many blocks as those to come.
    pub fn new(settings: ActivationQuant, shape: &[usize], device: &Device) -> Result<Tied<Self>> {
        settings.check()?;
        let layout =
            settings.is_static().then(|| Layout::new(&settings.scheme, shape)).transpose()?;
        let (mut state, mut learned, plain) =
            (State::default(), None, device.clone().without_autodiff());
        if let Some(layout) = &layout {
            let (blocks, floats) = (layout.grid().iter().product(), layout.param_floats()?);
            if blocks == 0 {
                return Err(Error::Empty { shape: shape.to_vec() });
            }
            state.seen =
                settings.observer.map(|observer| Observed::empty(observer, blocks, &plain));
            state.start = settings.learn.map(|_| Tensor::zeros([floats], (&plain, DType::F32)));
            let count = |kind| if kind == Learned::Scale { blocks } else { floats };
            learned = settings
                .learn
                .map(|kind| Param::from_tensor(Tensor::zeros([count(kind)], (device, DType::F32))));
        }
        Ok(Tied::new(Self {
            settings: Arc::new(settings),
            layout,
            learned,
            state: Arc::new(Mutex::new(state)),
            ids: std::array::from_fn(|_| ParamId::new()),
            training: Param::from_bool(true),
            device: device.clone(),
            is_enabled: true,
            is_frozen: false,
            is_calibrating: false,
        }))
    }

    /// Fake-quantizes, and observes if it is training or calibrating.
    pub fn forward<const D: usize>(&self, input: Tensor<D>, kind: Values) -> Result<Tensor<D>> {
        if !self.step(&input, kind)? {
            return Ok(input);
        }
        match self.scales(&input.device())? {
            Some(scales) => input.fake_quantize_with(&scales),
            None => input.fake_quantize(self.scheme()),
        }
    }

    /// The same, but an infinity passes through and does not count toward a dynamic scale, where it
    /// would round all other values to zero.
    pub fn forward_activations<const D: usize>(&self, input: Tensor<D>) -> Result<Tensor<D>> {
        let is_dynamic = !self.settings.is_static() && input.dtype().is_float();
        match is_dynamic.then(|| non_finite(&input)).flatten() {
            None => self.forward(input, Values::Activations),
            Some(marks) => {
                let finite = input.clone().mask_fill(marks.clone(), 0.0);
                Ok(self.forward(finite, Values::Activations)?.mask_where(marks, input))
            }
        }
    }

    /// Observes all but the padding, if it is calibrating on a batch whose mask fits `values`, which
    /// then pass through. `channels` is an axis, and `view` gives the shape that it quantizes in.
    pub fn observes_unpadded<const D: usize, const E: usize>(
        &self,
        values: &Tensor<D>,
        channels: usize,
        view: impl FnOnce(Tensor<D>) -> Tensor<E>,
    ) -> Result<bool> {
        let is_observing = self.is_calibrating && self.settings.observer.is_some();
        let applies = is_observing && values.dtype().is_float() && !values.dims().contains(&0);
        match applies.then(|| padding::hidden(values, channels)).flatten() {
            Some(unpadded) => self.step(&view(unpadded), Values::Activations).map(|_| true),
            None => Ok(false),
        }
    }

    /// [`forward`](Self::forward), packed. It is `None` where `forward` would pass the values through.
    pub fn quantize<const D: usize>(&self, input: Tensor<D>) -> Result<Option<PackedTensor<D>>> {
        if !self.step(&input, Values::Activations)? {
            return Ok(None);
        }
        Ok(Some(match self.scales(&input.device())? {
            Some(scales) => input.quantize_with(&scales)?,
            None => input.quantize_to(self.scheme())?,
        }))
    }

    /// Its learned or observed scales, whether or not it is switched on. With `None`, each input
    /// chooses its own.
    pub fn scales(&self, device: &Device) -> Result<Option<Scales>> {
        let mut state = self.state();
        Ok(match (&self.learned, &state.start, &self.layout) {
            (Some(learned), Some(start), Some(layout)) if state.has_started => {
                check::same_device("input", device.clone(), learned.lazy_device())?;
                let start = start.clone().to_device(&device.clone().without_autodiff());
                let floats =
                    learning::floats(&self.settings, start, learned.val().cast(DType::F32));
                let scales = Scales::from_floats(floats, layout.clone())?;
                let is_clipping = self.settings.learn == Some(Learned::Clipping);
                Some(if is_clipping { scales.with_gradient_factor(1.0) } else { scales })
            }
            (.., Some(layout)) if self.settings.observer.is_some() => {
                let scales = match state.cached_scales.take() {
                    Some(scales) => scales,
                    None => {
                        let [low, high] = self.range_of(&state)?;
                        Scales::from_range(self.scheme(), layout.shape().to_vec(), low, high)?
                    }
                };
                state.cached_scales = Some(scales.clone());
                Some(scales.moved(device))
            }
            _ => None,
        })
    }

    /// Checks that an observer has seen finite values in every block. This waits for the device.
    pub fn check_calibrated(&self) -> Result<()> {
        let state = self.state();
        let Some(Observed { low, high, .. }) = state.seen.clone() else { return Ok(()) };
        if !state.has_observed {
            return Err(Error::Uncalibrated);
        }
        let is_sound: bool = low.lower_equal(high).all().read_scalar()?;
        if is_sound { Ok(()) } else { Err(Error::NonFinite) }
    }

    /// Switches it on for good, with the scales that it has.
    pub fn settle(&mut self) {
        let state = State { passes: u32::MAX, ..self.state().clone() };
        self.state = Arc::new(Mutex::new(state));
        self.learned = self.learned.take().map(|learned| learned.set_require_grad(false));
        self.training = self.training.clone().with_value(false);
        (self.is_enabled, self.is_frozen) = (true, true);
    }

    pub fn is_settled(&self) -> bool {
        self.state().passes == u32::MAX
    }

    /// Its scheme, if all that it ever does is to round each input by that input's own scales.
    pub fn stateless_scheme(&self) -> Option<&Scheme> {
        let is_on = self.is_enabled && !self.is_calibrating && self.is_settled();
        (is_on && !self.settings.is_static()).then(|| self.scheme())
    }

    pub fn scheme(&self) -> &Scheme {
        &self.settings.scheme
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` if it has no observer.
    pub fn is_observing(&self) -> Option<bool> {
        self.settings.observer.map(|_| self.can_observe(&self.state()))
    }

    fn can_observe(&self, state: &State) -> bool {
        !self.is_frozen && !state.has_started
    }

    fn range_of(&self, state: &State) -> Result<[Tensor<1>; 2]> {
        let found = self.settings.observer.zip(state.seen.as_ref()).filter(|_| state.has_observed);
        let (observer, seen) = found.ok_or(Error::Uncalibrated)?;
        seen.range(observer, self.scheme())
    }

    /// Counts a call, and observes its input. Returns whether that is to be quantized.
    fn step<const D: usize>(&self, input: &Tensor<D>, kind: Values) -> Result<bool> {
        let (settings, values) = (&self.settings, input.clone().without_autodiff());
        let layout = self.layout_of(&values)?;
        if values.shape().num_elements() == 0 {
            return Ok(false);
        }
        // A frozen layer is part of the run too, and starts with the others.
        let is_pass = self.device.is_autodiff() && input.is_autodiff() && !self.is_calibrating;
        let is_training = is_pass && self.training.is_enabled();
        let mut state = self.state();
        let is_early = settings.start_after.is_some_and(|start| state.passes < start);
        let is_late = settings.freeze_after.is_some_and(|end| state.passes >= end);
        state.passes +=
            u32::from(is_pass && (is_early || (settings.freeze_after.is_some() && !is_late)));
        state.is_in_use |= is_pass;
        if let Some(observer) = settings.observer
            && (self.is_calibrating || (is_training && !is_late))
            && self.can_observe(&state)
        {
            state.seen = state
                .seen
                .take()
                .map(|seen| seen.updated(values.clone(), observer, layout.clone()));
            (state.has_observed, state.cached_scales) = (true, None);
        }
        let is_waiting =
            settings.observer.is_some() && (self.is_calibrating || !state.has_observed);
        if !self.is_enabled || is_early || is_waiting {
            return Ok(false);
        }
        let starts_learning = is_training && settings.learn.is_some() && !state.has_started;
        drop(state);
        // Activations of zeros, as a recurrent layer's first state is, say nothing of the range to come.
        let is_zero = || values.clone().equal_elem(0.0).all().read_scalar().unwrap_or(false);
        // Both read back, but only until a batch passes them.
        let is_calibrated = || match self.check_calibrated() {
            Err(error @ Error::Unavailable { .. }) => Err(error),
            checked => Ok(checked.is_ok()),
        };
        if starts_learning && is_calibrated()? && (kind == Values::Weight || !is_zero()) {
            self.start_learning(values, &layout)?;
        }
        Ok(true)
    }

    fn start_learning<const D: usize>(&self, values: Tensor<D>, layout: &Layout) -> Result<()> {
        let floats = match self.scales(&values.device())? {
            Some(scales) => scales.floats()?,
            None => learning::start(values, layout)?,
        };
        let mut state = self.state();
        // Another replica may have come first.
        if !state.has_started {
            (state.has_started, state.start) = (true, Some(floats));
        }
        Ok(())
    }

    fn layout_of<const D: usize>(&self, input: &Tensor<D>) -> Result<Layout> {
        let layout = check::layout(input, self.scheme())?;
        self.layout.iter().try_for_each(|kept| check_same_blocks(kept, &layout)).map(|()| layout)
    }
}

impl fmt::Display for Quantizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.scheme().fmt(f)
    }
}
