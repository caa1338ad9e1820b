//! Lists a model's float parameters, with their names and the layers that hold them.

use std::sync::Arc;

use burn::{
    module::{Module, ModuleVisitor, Param, ParamId},
    tensor::{Device, Tensor},
};

use super::{matrix::as_matrix, packed_weight::PackedWeight, state::LayerState};
use crate::{
    LayerKind, Recipe,
    burn_shims::{
        load_probe::{saves_transposed, tag_of},
        placeholder::Base,
        state_access,
        weight_registry::RegisteredWeight,
    },
    ops::check::is_host,
    recipe::WeightRole,
};

pub(crate) struct FloatParam {
    pub name: String,
    pub id: ParamId,
    pub shape: Vec<usize>,
    pub role: Option<WeightRole>,
    /// The name of the parameter's reparameterization.
    pub reparameterized: Option<String>,
    pub state: Option<LayerState>,
    pub device: Device,
    /// Its values by [`as_matrix`]. A lazy parameter stays uninitialized until this is called.
    pub matrix: Box<dyn Fn(bool) -> Tensor<2>>,
    pub bytes: Box<dyn Fn() -> usize>,
    /// The recipe that last gave it a state, even if it has lost that state.
    pub last_recipe: Box<dyn Fn() -> Option<Arc<Recipe>>>,
    /// Whether its own tensor is a packed weight's placeholder, on Flex.
    pub is_placeholder: Box<dyn Fn() -> bool>,
    /// Applies [`LayerState::parts_for`] to a state of this parameter.
    settle: Box<dyn Fn(&LayerState) -> LayerState>,
}

impl FloatParam {
    pub fn packed(&self) -> Option<&PackedWeight> {
        self.state.as_ref()?.parts.packed.as_ref()
    }
}

#[derive(Default)]
struct Collector {
    /// Each field that leads here, with the type that has it.
    path: Vec<(String, String)>,
    params: Vec<FloatParam>,
}

/// The parameters come in the order in which a mapper meets them.
pub(crate) fn float_params(model: &impl Module) -> Vec<FloatParam> {
    let mut collector = Collector::default();
    model.visit(&mut collector);
    collector.params
}

impl ModuleVisitor for Collector {
    fn enter_module(&mut self, name: &str, container: &str) {
        // Burn visits a reparameterization right after its parameter.
        if let Some(last) = self.params.last_mut() {
            if container == "Reparameterization" {
                last.reparameterized = Some(name.into());
            }
            state_access::with(container, |state: &mut LayerState| {
                (last.role, last.state) = (Some(state.role), Some((last.settle)(state)));
            });
        }
        self.path.push((name.into(), container.into()));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let fields: Vec<_> = self.path.iter().map(|(field, _)| &field[..]).collect();
        let [values, sized, loaded, held, base] = [(); 5].map(|()| param.clone());
        let role =
            self.path.last().and_then(|(field, container)| WeightRole::of(container, field, D));
        let mut shape = param.lazy_shape().to_vec();
        // A lazy weight reports the shape that it is saved in.
        let is_linear = role.is_some_and(|role| role.kind == LayerKind::Linear);
        if is_linear && !param.is_initialized() && saves_transposed(param) {
            shape.swap(0, 1);
        }
        self.params.push(FloatParam {
            name: fields.join("."),
            id: param.id,
            shape,
            role,
            reparameterized: None,
            state: None,
            device: param.lazy_device(),
            matrix: Box::new(move |swapped| as_matrix(values.val().without_autodiff(), swapped)),
            bytes: Box::new(move || sized.shape().num_elements() * sized.dtype().size()),
            last_recipe: Box::new(move || tag_of(&loaded)),
            is_placeholder: Box::new(move || {
                let is_its_placeholder = |weight: &Arc<RegisteredWeight>| {
                    weight.placeholders.inspect(&held) == Base::Placeholder
                };
                // Elsewhere, reading it fails.
                held.is_initialized()
                    && is_host(&held.device())
                    && RegisteredWeight::all().iter().any(is_its_placeholder)
            }),
            settle: Box::new(move |state| match state.parts.packed {
                Some(_) => state.with_parts(state.parts_for(&base).clone()),
                None => state.clone(),
            }),
        });
    }
}
