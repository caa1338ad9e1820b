//! Lists a model's float parameters, with their names and the layers that hold them.

use burn::{
    module::{Module, ModuleVisitor, Param, ParamId},
    tensor::{Device, Tensor},
};

use super::{LayerKind, Role, matrix::as_matrix, state::LayerState, weight::PackedWeight};
use crate::hook;

pub(crate) struct Found {
    pub name: String,
    pub id: ParamId,
    pub shape: Vec<usize>,
    pub role: Option<Role>,
    /// The name of the parameter's reparameterization.
    pub reparameterized: Option<String>,
    pub state: Option<LayerState>,
    pub device: Device,
    /// Calls [`as_matrix`]. Until then a lazy parameter stays uninitialized.
    pub matrix: Box<dyn Fn(bool) -> Tensor<2>>,
    pub bytes: Box<dyn Fn() -> usize>,
}

impl Found {
    pub fn packed(&self) -> Option<&PackedWeight> {
        self.state.as_ref()?.parts.packed.as_ref()
    }
}

#[derive(Default)]
struct Survey {
    /// Each field that leads here, with the type that has it.
    path: Vec<(String, String)>,
    found: Vec<Found>,
}

/// The parameters come in the order in which a mapper meets them.
pub(crate) fn survey(model: &impl Module) -> Vec<Found> {
    let mut survey = Survey::default();
    model.visit(&mut survey);
    survey.found
}

/// Whether the weight of a `Linear` has `LinearLayout::Col`. A lazy one stays lazy.
pub(crate) fn saves_transposed<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    let probe =
        Tensor::<D>::empty(std::array::from_fn::<_, D, _>(|axis| axis + 1), &param.lazy_device());
    param.clone().transform_for_load(probe, param.id).base().dims()[0] != 1
}

impl ModuleVisitor for Survey {
    fn enter_module(&mut self, name: &str, container: &str) {
        // Burn visits a reparameterization right after its parameter.
        if let Some(last) = self.found.last_mut() {
            if container == "Reparameterization" {
                last.reparameterized = Some(name.into());
            }
            hook::with(container, |state: &mut LayerState| {
                (last.role, last.state) = (Some(state.role), Some(state.clone()));
            });
        }
        self.path.push((name.into(), container.into()));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let fields: Vec<_> = self.path.iter().map(|(field, _)| &field[..]).collect();
        let (values, sized) = (param.clone(), param.clone());
        let role = self.path.last().and_then(|(field, container)| Role::of(container, field, D));
        let mut shape = param.lazy_shape().to_vec();
        // Until it is made, a weight gives the shape that it is saved in.
        let is_linear = role.is_some_and(|role| role.kind == LayerKind::Linear);
        if is_linear && !param.is_initialized() && saves_transposed(param) {
            shape.swap(0, 1);
        }
        self.found.push(Found {
            name: fields.join("."),
            id: param.id,
            shape,
            role,
            reparameterized: None,
            state: None,
            device: param.lazy_device(),
            matrix: Box::new(move |swapped| as_matrix(values.val().without_autodiff(), swapped)),
            bytes: Box::new(move || sized.shape().num_elements() * sized.dtype().size()),
        });
    }
}
