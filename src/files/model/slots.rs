//! Lists every parameter of a model, of floats or not, and makes none that is still lazy.

use std::{collections::HashMap, sync::Arc};

use burn::{
    module::{Module, ModuleVisitor, Param, ParamId},
    tensor::{Bool, DType, Device, Int, Tensor, TensorData},
};

use crate::{
    Error, LayerKind, Result,
    burn_shims::load_probe::saves_transposed,
    layer::{FloatParam, float_params},
    recipe::WeightRole,
};

const NORMS: [&str; 4] = ["BatchNorm", "GroupNorm", "LayerNorm", "RmsNorm"];

/// Gives its type, and a way to read it later, with its first two axes swapped if that is asked.
type Open = Box<dyn Fn(bool) -> (DType, Arc<dyn Fn() -> Result<TensorData> + Send + Sync>)>;

pub(super) struct Slot {
    pub name: String,
    pub id: ParamId,
    pub shape: Vec<usize>,
    pub device: Device,
    /// More about one of floats.
    pub float: Option<FloatParam>,
    /// Whether it is the weight of a `Linear`, which files have as `[outputs, inputs]`.
    pub is_linear: bool,
    /// Whether Burn's own files have it that way round too.
    pub saves_transposed: Box<dyn Fn() -> bool>,
    /// Whether it is a `gamma` that `BurnToPyTorchAdapter` renames.
    pub is_norms_gain: bool,
    pub open: Open,
}

impl Slot {
    /// Its shape in a file.
    pub fn stored_shape(&self, swapped: bool) -> Vec<usize> {
        let mut shape = self.shape.clone();
        if swapped && shape.len() > 1 {
            shape.swap(0, 1);
        }
        shape
    }
}

struct Lister {
    path: Vec<(String, String)>,
    floats: HashMap<String, FloatParam>,
    slots: Vec<Slot>,
}

pub(super) fn slots(model: &impl Module) -> Vec<Slot> {
    let floats = float_params(model).into_iter().map(|found| (found.name.clone(), found)).collect();
    let mut lister = Lister { path: Vec::new(), floats, slots: Vec::new() };
    model.visit(&mut lister);
    lister.slots
}

/// Burn's tensor kinds have no public trait in common that can read them.
macro_rules! slot {
    ($lister:ident, $param:ident) => {{
        let param = $param.clone();
        let open: Open = Box::new(move |swapped| {
            let values = param.base().without_autodiff();
            let dtype = values.dtype();
            let read = move || {
                let values = if swapped { values.clone().swap_dims(0, 1) } else { values.clone() };
                values.try_into_data().map_err(Error::device)
            };
            (dtype, Arc::new(read))
        });
        Slot {
            name: Vec::from_iter($lister.path.iter().map(|own| &own.0[..])).join("."),
            id: $param.id,
            shape: $param.lazy_shape().to_vec(),
            device: $param.lazy_device(),
            float: None,
            is_linear: false,
            saves_transposed: Box::new(|| false),
            is_norms_gain: false,
            open,
        }
    }};
}

impl ModuleVisitor for Lister {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.path.push((name.into(), container.into()));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let (slot, own) = (slot!(self, param), param.clone());
        let role =
            self.path.last().and_then(|(field, container)| WeightRole::of(container, field, D));
        let is_norms_gain = self.path.last().is_some_and(|(field, container)| {
            field == "gamma" && NORMS.contains(&container.trim_start_matches("Struct:"))
        });
        let float = self.floats.remove(&slot.name);
        self.slots.push(Slot {
            shape: float.as_ref().map_or(slot.shape.clone(), |found| found.shape.clone()),
            float,
            is_linear: role.is_some_and(|role| role.kind == LayerKind::Linear),
            saves_transposed: Box::new(move || saves_transposed(&own)),
            is_norms_gain,
            ..slot
        });
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.slots.push(slot!(self, param));
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.slots.push(slot!(self, param));
    }
}
