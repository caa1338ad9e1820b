//! Giving layers their quantizers.

use std::{collections::HashMap, sync::Arc};

use burn::{
    module::{Module, Param, Reparameterizer},
    tensor::{Device, Tensor},
};
use cubequant::Granularity;

use super::{
    Recipe, Role,
    faked::FakedWeight,
    matrix::matrix_shape,
    plan::{Goal, Plan},
    state::{LayerState, Parts},
    survey::{Found, survey},
    watch::saves_transposed,
};
use crate::{
    Error, Quantization, Result,
    quantizer::{Quantizer, Tied},
};

/// A state for each layer that a recipe touches, by name. Making them changes nothing yet.
pub(crate) struct States(pub HashMap<String, LayerState>);

impl States {
    /// Also returns the plan for packing them.
    pub(super) fn new(model: &impl Module, recipe: &Recipe, trains: bool) -> Result<(Self, Plan)> {
        let found = survey(model);
        let plan = Plan::new(&found, Goal::Follow(recipe))?;
        let (mut states, mut owners) = (HashMap::new(), HashMap::<usize, FakedWeight>::new());
        let shared = Arc::new(recipe.clone());
        for param in &found {
            let Some(holder) = plan.holders.get(&param.name) else { continue };
            let row = &plan.report.weights[holder.row];
            let role = Role {
                kind: row.kind,
                swapped: holder.swapped,
                has_call: param.role.is_some_and(|role| role.has_call),
            };
            let mut parts = || -> Result<Parts> {
                let [input, output] = activations(param, role, recipe)?;
                let faked = match (&row.scheme, owners.get(&holder.row)) {
                    (Some(_), _) if trains && row.parameters == 0 => {
                        return Err(Error::Empty { shape: param.shape.clone() });
                    }
                    (Some(_), Some(owner)) => Some(owner.tied()),
                    (Some(scheme), None) => {
                        let settings = if trains {
                            recipe.for_weights(scheme)
                        } else {
                            Quantization::dynamic(scheme.clone())
                        };
                        let prefers_transposed = role.swapped && param.shape.len() == 2;
                        let faked = FakedWeight::new(
                            settings,
                            matrix_shape(&param.shape, role.swapped),
                            prefers_transposed,
                            &param.device,
                        )?;
                        Some(owners.entry(holder.row).or_insert(faked).clone())
                    }
                    (None, _) => None,
                };
                Ok(Parts { faked, input, output, ..Parts::default() })
            };
            let parts = parts().map_err(|error| error.of_weight(&param.name))?;
            if parts.faked.is_some() || parts.input.is_some() || parts.output.is_some() {
                states
                    .insert(param.name.clone(), LayerState::new(role, Some(shared.clone()), parts));
            }
        }
        Ok((Self(states), plan))
    }

    pub fn attach<M: Module>(self, model: M) -> M {
        model.apply_reparameterization(self)
    }
}

fn activations(param: &Found, role: Role, recipe: &Recipe) -> Result<[Option<Tied<Quantizer>>; 2]> {
    let [input, output] = recipe
        .for_activations(&param.name, role)
        .map(|settings| settings.map(|settings| activation(settings, &param.device)).transpose());
    Ok([input?, output?])
}

pub(crate) fn activation(settings: Quantization, device: &Device) -> Result<Tied<Quantizer>> {
    if settings.is_static() && *settings.scheme.granularity() != Granularity::Tensor {
        return Err(Error::setting(
            "observed or learned activations",
            "a scheme with one scale",
            format!("`{}`", settings.scheme),
        ));
    }
    cubequant::Layout::new(&settings.scheme, &[1, 1])?;
    Quantizer::new(settings, &[1, 1], device)
}

impl Reparameterizer for States {
    type Reparam = LayerState;

    fn reparameterize<const D: usize>(
        &mut self,
        name: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<LayerState>) {
        let Some(mut state) = self.0.remove(name) else { return (param, None) };
        let param = if state.parts.faked.is_some() { loadable(param) } else { param };
        (state.watch(name, param), Some(state))
    }
}

/// Burn checks a record against the shape of a weight that is made, and only then transposes it for
/// `LinearLayout::Col`. Preparing has made the weight, so such a one becomes lazy again.
fn loadable<const D: usize>(param: Param<Tensor<D>>) -> Param<Tensor<D>> {
    if !cfg!(feature = "autodiff") || D != 2 || !param.is_initialized() || !saves_transposed(&param)
    {
        return param;
    }
    let trains =
        if param.is_autodiff() { param.clone() } else { param.clone().train() }.is_require_grad();
    let (id, values, loader) = param.consume();
    let (mut shape, device, saver) = (values.dims(), values.device(), loader.clone());
    shape.swap(0, 1);
    let init =
        move |device: &Device, trains| values.to_device(device).detach().set_require_grad(trains);
    Param::uninitialized(id, init, device, trains, shape.into())
        .load_mapper(move |values| loader.on_load(values))
        .save_mapper(move |values| saver.on_save(values))
}

/// Checks that every weight that was prepared beside the others still is.
pub(super) fn check_none_lost(found: &[Found]) -> Result<()> {
    let recipes = || found.iter().filter_map(|param| param.state.as_ref()?.recipe.as_ref());
    let is_lost = |param: &&Found| {
        let last =
            (param.role.is_some() && param.state.is_none()).then(&param.last_recipe).flatten();
        last.is_some_and(|last| recipes().any(|recipe| Arc::ptr_eq(recipe, &last)))
    };
    found.iter().find(is_lost).map_or(Ok(()), |param| {
        let actual = "one whose quantizer `Param::map` or `Param::set_require_grad` has dropped; \
                      prepare it again, and freeze its layer with `no_grad`";
        Err(Error::setting("convert", "a prepared weight", actual.into()).of_weight(&param.name))
    })
}
