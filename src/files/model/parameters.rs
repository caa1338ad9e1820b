//! Lists every parameter of a model, of any kind, without initializing lazy ones.

use std::{collections::HashMap, sync::Arc};

use burn::{
    module::{Module, ModuleVisitor, Param, ParamId},
    tensor::{Bool, DType, Device, Int, Tensor, TensorData},
};

use crate::{
    LayerKind, Result,
    burn_shims::load_probe::saves_transposed,
    burn_shims::readback::ReadBack,
    layer::{FloatParam, float_params},
    recipe::WeightRole,
};

const NORMS: [&str; 4] = ["BatchNorm", "GroupNorm", "LayerNorm", "RmsNorm"];

/// Takes whether to swap the first two axes, and gives the parameter's type and a reader of its
/// data.
type Open = Box<dyn Fn(bool) -> (DType, Arc<dyn Fn() -> Result<TensorData> + Send + Sync>)>;

pub struct Parameter {
    pub name: String,
    pub id: ParamId,
    pub shape: Vec<usize>,
    pub device: Device,
    /// What the survey found, for a float parameter.
    pub float: Option<FloatParam>,
    /// Whether it is the weight of a `Linear`, which files have as `[outputs, inputs]`.
    pub is_linear: bool,
    /// Whether it is the weight of one of Burn's layers.
    pub is_in_stock_layer: bool,
    /// Whether Burn's store also has it as `[outputs, inputs]`.
    pub saves_transposed: Box<dyn Fn() -> bool>,
    /// Whether it is a `gamma` that `BurnToPyTorchAdapter` renames.
    pub is_norm_gamma: bool,
    pub open: Open,
}

impl Parameter {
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
    parameters: Vec<Parameter>,
}

pub fn parameters(model: &impl Module) -> Vec<Parameter> {
    let floats = float_params(model).into_iter().map(|found| (found.name.clone(), found)).collect();
    let mut lister = Lister { path: Vec::new(), floats, parameters: Vec::new() };
    model.visit(&mut lister);
    lister.parameters
}

/// A macro, because no public trait can read all of Burn's kinds of tensors.
macro_rules! parameter {
    ($lister:ident, $param:ident) => {{
        let param = $param.clone();
        let open: Open = Box::new(move |swapped| {
            let values = param.base().without_autodiff();
            let dtype = values.dtype();
            let read = move || {
                let values = if swapped { values.clone().swap_dims(0, 1) } else { values.clone() };
                values.read_data()
            };
            (dtype, Arc::new(read))
        });
        Parameter {
            name: Vec::from_iter($lister.path.iter().map(|step| &step.0[..])).join("."),
            id: $param.id,
            shape: $param.lazy_shape().to_vec(),
            device: $param.lazy_device(),
            float: None,
            is_linear: false,
            is_in_stock_layer: false,
            saves_transposed: Box::new(|| false),
            is_norm_gamma: false,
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
        let (parameter, weight) = (parameter!(self, param), param.clone());
        let role =
            self.path.last().and_then(|(field, container)| WeightRole::of(container, field, D));
        let is_norm_gamma = self.path.last().is_some_and(|(field, container)| {
            field == "gamma" && NORMS.contains(&container.trim_start_matches("Struct:"))
        });
        let float = self.floats.remove(&parameter.name);
        // A custom layer may have the name of one of Burn's.
        let role = role.filter(|_| float.as_ref().is_none_or(|float| float.declared.is_none()));
        self.parameters.push(Parameter {
            shape: float.as_ref().map_or(parameter.shape.clone(), |found| found.shape.clone()),
            float,
            is_linear: role.is_some_and(|role| role.kind == LayerKind::Linear),
            is_in_stock_layer: role.is_some(),
            saves_transposed: Box::new(move || saves_transposed(&weight)),
            is_norm_gamma,
            ..parameter
        });
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.parameters.push(parameter!(self, param));
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.parameters.push(parameter!(self, param));
    }
}
