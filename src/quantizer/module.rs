//! A quantizer as a Burn module: saved, loaded and moved with its model.

use std::sync::{Arc, Mutex};

use burn::{
    module::{Devices, Module, ModuleMapper, ModuleVisitor, Param},
    tensor::{DType, Device, Int, Tensor},
};

use super::{Quantizer, State};
use crate::{burn_shims::readback::ReadBack, burn_shims::state_access};

const CONTAINER: &str = "Struct:Quantizer";
const TENSORS: [&str; 4] = ["low", "high", "histogram", "start"];
pub(crate) const COUNTERS: &str = "counters";

/// Our loader hands over the counters that it has just loaded, as a browser could not read them back.
pub(crate) struct LoadedCounters(pub Option<Vec<i32>>);

impl State {
    fn move_to(&mut self, device: &Device) {
        let plain = device.clone().without_autodiff();
        self.tensors()
            .into_iter()
            .flatten()
            .for_each(|values| *values = values.clone().to_device(&plain));
        self.cached_scales = None;
    }

    fn tensors(&mut self) -> [Option<&mut Tensor<1>>; 4] {
        match &mut self.seen {
            Some(seen) => [
                Some(&mut seen.low),
                Some(&mut seen.high),
                seen.counts.as_mut(),
                self.start.as_mut(),
            ],
            None => [None, None, None, self.start.as_mut()],
        }
    }
}

impl Quantizer {
    /// The counter and the switches, which live on the host, as a lazy parameter. Only a visitor or
    /// a loader initializes it, so finding it initialized after a mapper means that a record was
    /// loaded.
    fn counters(&self, state: &State) -> Param<Tensor<1, Int>> {
        let flags = [state.has_observed, state.has_started, self.is_enabled, self.is_frozen];
        let mut values = [&[state.passes as i32][..], &flags.map(i32::from)].concat();
        values[4] |= self.fingerprint() << 1;
        let (shape, device) = ([values.len()].into(), self.device.clone().without_autodiff());
        let init = move |device: &Device, _| Tensor::from_data(&values[..], (device, DType::I32));
        Param::uninitialized(self.ids[4], init, device, false, shape)
    }

    /// Tells schemes and kinds of learning apart, in 30 bits beside a switch. A record of version 1
    /// has 0 there. This is FNV-1a, as the standard library's hash may change between releases.
    fn fingerprint(&self) -> i32 {
        let text = serde_json::json!([self.scheme(), self.settings.learn]).to_string();
        let mix = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        (text.bytes().fold(0x811c_9dc5, mix) >> 2).max(1) as i32
    }

    /// A mapper cannot return an error, so this makes the loader miss a tensor whose name is the
    /// cause.
    fn refuse_record(&self, mapper: &mut impl ModuleMapper, cause: &str) {
        map_field(mapper, cause, self.counters(&State::default()));
    }

    /// Data-parallel training expects every float of a model in training to have autodiff.
    fn shown(&self, index: usize, values: &Tensor<1>) -> Param<Tensor<1>> {
        let values = if self.device.is_autodiff() {
            Tensor::from_inner(values.clone())
        } else {
            values.clone()
        };
        Param::initialized(self.ids[index], values)
    }

    fn on(self, device: &Device, learned: Option<Param<Tensor<1>>>) -> Self {
        let device = device.clone().without_autodiff();
        Self {
            device: if self.device.is_autodiff() { with_autodiff(device) } else { device },
            learned,
            ..self
        }
    }
}

impl Module for Quantizer {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        let mut state = self.state().clone();
        let mut field = |name: &str, visit: &dyn Fn(&mut V)| {
            visitor.enter_module(name, CONTAINER);
            visit(visitor);
            visitor.exit_module(name, CONTAINER);
        };
        field("learned", &|visitor| self.learned.visit(visitor));
        field("training", &|visitor| self.training.visit(visitor));
        field(COUNTERS, &|visitor| visitor.visit_int(&self.counters(&state)));
        for (index, values) in state.tensors().into_iter().enumerate() {
            if let Some(values) = values {
                field(TENSORS[index], &|visitor| visitor.visit_float(&self.shown(index, values)));
            }
        }
    }

    fn map<M: ModuleMapper>(mut self, mapper: &mut M) -> Self {
        let mut state = self.state().clone();
        let learned = map_field(mapper, "learned", self.learned.clone());
        self.training = map_field(mapper, "training", self.training);
        let counters = map_field(mapper, COUNTERS, self.counters(&state));
        let LoadedCounters(on_host) = state_access::offer(LoadedCounters(None), mapper);
        for (index, values) in state.tensors().into_iter().enumerate() {
            if let Some(values) = values {
                let mapped = map_field(mapper, TENSORS[index], self.shown(index, values));
                *values = mapped.into_value().without_autodiff().cast(DType::F32);
            }
        }
        let read = || on_host.map_or_else(|| counters.val().read_vec(), Ok);
        let Ok(loaded) = counters.is_initialized().then(read).transpose() else {
            self.refuse_record(mapper, "a_record_cannot_be_read_back_from_this_device");
            return state_access::offer(self, mapper);
        };
        if loaded
            .iter()
            .flat_map(|counters| counters.get(4))
            .any(|last| ![0, self.fingerprint()].contains(&(last >> 1)))
        {
            self.refuse_record(
                mapper,
                &format!("the_record_is_not_for_this_recipes_{}", self.scheme()),
            );
            return state_access::offer(self, mapper);
        }
        self.learned = learned;
        if let Some(&[passes, has_observed, has_started, is_enabled, is_frozen]) = loaded.as_deref()
        {
            (state.passes, state.cached_scales) = (passes as u32, None);
            (state.has_observed, state.has_started) = (has_observed != 0, has_started != 0);
            (self.is_enabled, self.is_frozen) = (is_enabled != 0, is_frozen & 1 != 0);
            self.state = Arc::new(Mutex::new(state));
        }
        state_access::offer(self, mapper)
    }

    fn to_device(self, device: &Device) -> Self {
        let mut state = self.state().clone();
        state.move_to(device);
        let learned = self.learned.clone().to_device(device);
        Self { state: Arc::new(Mutex::new(state)), ..self.on(device, learned) }
    }

    /// Replicas are forks, so the state stays shared. It moves only until training uses it.
    fn fork(self, device: &Device) -> Self {
        let mut state = self.state();
        if !state.is_in_use {
            state.move_to(device);
        }
        drop(state);
        let learned = self.learned.clone().fork(device);
        self.on(device, learned)
    }

    fn collect_devices(&self, mut devices: Devices) -> Devices {
        if !devices.contains(&self.device) {
            devices.push(self.device.clone());
        }
        devices
    }

    fn train(self) -> Self {
        let device = with_autodiff(self.device);
        Self { learned: self.learned.train(), training: self.training.train(), device, ..self }
    }

    fn valid(&self) -> Self {
        let snapshot = || Arc::new(Mutex::new(self.state().clone()));
        Self {
            state: if self.is_calibrating { self.state.clone() } else { snapshot() },
            learned: self.learned.valid(),
            training: self.training.valid(),
            device: self.device.clone().without_autodiff(),
            ..self.clone()
        }
    }

    fn materialize(self) -> Self {
        self
    }
}

fn map_field<T: Module>(mapper: &mut impl ModuleMapper, name: &str, field: T) -> T {
    mapper.enter_module(name, CONTAINER);
    let field = field.map(mapper);
    mapper.exit_module(name, CONTAINER);
    field
}

pub(crate) fn with_autodiff(device: Device) -> Device {
    #[cfg(feature = "autodiff")]
    if !device.is_autodiff() {
        return device.autodiff();
    }
    device
}
