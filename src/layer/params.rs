//! Lists a model's float parameters, with their names and the layers that hold them.

use std::sync::Arc;

use burn::{
    module::{Module, ModuleVisitor, Param, ParamId},
    tensor::{Device, Tensor},
};

use super::{matrix::as_matrix, packed_weight::PackedWeight, state::LayerState};
use crate::{
    LayerKind, Recipe, Result, Role,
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
    /// What a `Weight` or a recipe says of it, even if that does not suit it.
    pub declared: Option<Role>,
    /// The name of the parameter's reparameterization.
    pub reparameterized: Option<String>,
    /// Whether it is a part of another parameter's reparameterization.
    is_attached: bool,
    pub state: Option<LayerState>,
    pub device: Device,
    /// Its values by [`as_matrix`].
    values: Box<dyn Fn([usize; 2], bool) -> Tensor<2>>,
    pub bytes: Box<dyn Fn() -> usize>,
    /// The recipe that last gave it a state, even if it has lost that state.
    pub last_recipe: Box<dyn Fn() -> Option<Arc<Recipe>>>,
    /// Whether its own tensor is a packed weight's placeholder, on Flex.
    pub is_placeholder: Box<dyn Fn() -> bool>,
    /// Applies [`LayerState::parts_for`] to a state of this parameter.
    settle: Box<dyn Fn(&LayerState) -> LayerState>,
}

impl FloatParam {
    /// The shape of [`Self::matrix`].
    pub fn matrix_shape(&self, swapped: bool) -> [usize; 2] {
        self.role_with(swapped).matrix_shape(&self.shape)
    }

    /// Its values with a row for each output. A lazy parameter stays uninitialized until now.
    pub fn matrix(&self, swapped: bool) -> Tensor<2> {
        self.matrix_as(self.role_with(swapped))
    }

    pub fn matrix_as(&self, role: WeightRole) -> Tensor<2> {
        (self.values)(role.matrix_shape(&self.shape), role.swapped)
    }

    fn role_with(&self, swapped: bool) -> WeightRole {
        let kind = self.role.map_or(LayerKind::Conv, |role| role.kind);
        WeightRole { kind, swapped, has_qforward: false }
    }

    /// Whether it could be declared a weight. An adapter's factors and a quantizer's state cannot.
    pub fn is_bare(&self) -> bool {
        self.role.is_none() && self.shape.len() > 1 && !self.is_attached
    }

    pub fn packed(&self) -> Option<&PackedWeight> {
        self.state.as_ref()?.parts.packed.as_ref()
    }
}

#[derive(Default)]
struct Collector {
    /// Each field that leads here, with the type that has it.
    path: Vec<(String, String)>,
    /// What a `Weight` has shown, just before its parameter.
    declared: Option<Role>,
    params: Vec<FloatParam>,
}

/// The parameters come in the order in which a mapper meets them.
pub(crate) fn float_params(model: &impl Module) -> Vec<FloatParam> {
    let mut collector = Collector::default();
    model.visit(&mut collector);
    collector.params
}

/// The same, with the roles that a recipe declares.
pub(crate) fn declared_params(model: &impl Module, recipe: &Recipe) -> Vec<FloatParam> {
    let mut params = float_params(model);
    for param in params.iter_mut().filter(|param| param.is_bare() && param.declared.is_none()) {
        param.declared = recipe.role_for(&param.name);
        param.role = param.declared.and_then(|role| role.of_rank(param.shape.len()));
    }
    params
}

/// Checks that each declared role suits its parameter.
pub(crate) fn check_roles(params: &[FloatParam]) -> Result<()> {
    let unsuited = params
        .iter()
        .filter(|param| param.role.is_none())
        .find_map(|param| Some(param.declared?.unsuited(&param.shape).of_weight(&param.name)));
    unsuited.map_or(Ok(()), Err)
}

impl ModuleVisitor for Collector {
    fn enter_module(&mut self, name: &str, container: &str) {
        state_access::with(container, |role: &mut Role| self.declared = Some(*role));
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
        let declared = self.declared.take();
        let stock =
            self.path.last().and_then(|(field, container)| WeightRole::of(container, field, D));
        let role = declared.map_or(stock, |role| role.of_rank(D));
        let mut shape = param.lazy_shape().to_vec();
        // A lazy weight reports the shape that it is saved in.
        let is_linear =
            declared.is_none() && role.is_some_and(|role| role.kind == LayerKind::Linear);
        if is_linear && !param.is_initialized() && saves_transposed(param) {
            shape.swap(0, 1);
        }
        self.params.push(FloatParam {
            name: fields.join("."),
            id: param.id,
            shape,
            role,
            declared,
            reparameterized: None,
            is_attached: self.path.iter().any(|(_, container)| container == "Reparameterization"),
            state: None,
            device: param.lazy_device(),
            values: Box::new(move |shape, swapped| {
                as_matrix(values.val().without_autodiff(), shape, swapped)
            }),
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
