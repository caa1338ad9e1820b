//! Giving layers their quantizers.

use std::{cmp::Reverse, collections::HashMap, sync::Arc};

use burn::module::Module;

use super::plan::{Goal, Plan};
use crate::{
    ActivationQuant, Error, Recipe, Result,
    burn_shims::{state_access::edit_all, tied::Tied},
    layer::{
        FakeQuantWeight, FloatParam, LayerState, LayerStates, Parts, activation_quantizer,
        declared_params,
    },
    quantizer::Quantizer,
    recipe::WeightRole,
};

/// A state for each layer that the recipe touches, and the plan for packing them.
pub(crate) fn layer_states(
    model: &impl Module,
    recipe: &Recipe,
    trains: bool,
) -> Result<(LayerStates, Plan)> {
    let params = declared_params(model, recipe);
    let plan = Plan::new(&params, if trains { Goal::Train(recipe) } else { Goal::Pack(recipe) })?;
    let (mut states, mut owners) = (HashMap::new(), HashMap::<usize, FakeQuantWeight>::new());
    let shared = Arc::new(recipe.clone());
    for param in &params {
        let Some(holder) = plan.holders.get(&param.name) else { continue };
        let row = &plan.report.weights[holder.row];
        let role = WeightRole {
            kind: row.kind,
            swapped: holder.swapped,
            has_qforward: param.role.is_some_and(|role| role.has_qforward),
        };
        let mut parts = || -> Result<Parts> {
            let [input, output] = activations(param, role, recipe)?;
            let fake_quant = match (&row.scheme, owners.get(&holder.row)) {
                (Some(_), _) if trains && row.parameters == 0 => {
                    return Err(Error::Empty { shape: param.shape.clone() });
                }
                (Some(_), Some(owner)) => Some(owner.tied()),
                (Some(scheme), None) => {
                    let settings = if trains {
                        recipe.for_weights(scheme)
                    } else {
                        ActivationQuant::dynamic(scheme.clone())
                    };
                    let prefers_transposed = role.swapped && param.shape.len() == 2;
                    let fake_quant = FakeQuantWeight::new(
                        settings,
                        role.matrix_shape(&param.shape),
                        prefers_transposed,
                        &param.device,
                    )?;
                    Some(owners.entry(holder.row).or_insert(fake_quant).clone())
                }
                (None, _) => None,
            };
            Ok(Parts { faked: fake_quant, input, output, ..Parts::default() })
        };
        let parts = parts().map_err(|error| error.of_weight(&param.name))?;
        if parts.faked.is_some() || parts.input.is_some() || parts.output.is_some() {
            states.insert(param.name.clone(), LayerState::new(role, Some(shared.clone()), parts));
        }
    }
    if states.is_empty() && !has_other_work(model, recipe) {
        let mut bare = Vec::from_iter(params.iter().filter(|param| param.is_bare()));
        bare.sort_by_key(|param| Reverse(param.shape.iter().product::<usize>()));
        let undeclared = bare.into_iter().map(|param| param.name.clone()).collect();
        return Err(Error::NothingQuantized { undeclared });
    }
    Ok((LayerStates(states), plan))
}

/// A recipe with no scheme may be there for its steps' folds, or for the model's `FakeQuant` layers.
fn has_other_work(model: &impl Module, recipe: &Recipe) -> bool {
    let mut has_quantizers = false;
    edit_all(model.clone(), |_, _: &mut Quantizer| has_quantizers = true);
    !recipe.has_scheme() && (has_quantizers || !recipe.steps.is_empty())
}

fn activations(
    param: &FloatParam,
    role: WeightRole,
    recipe: &Recipe,
) -> Result<[Option<Tied<Quantizer>>; 2]> {
    let [input, output] = recipe.for_activations(&param.name, role).map(|settings| {
        settings.map(|settings| activation_quantizer(settings, &param.device)).transpose()
    });
    Ok([input?, output?])
}

/// Checks that every weight that was prepared beside the others still is.
pub(super) fn check_none_lost(params: &[FloatParam]) -> Result<()> {
    let recipes = || params.iter().filter_map(|param| param.state.as_ref()?.recipe.as_ref());
    let is_lost = |param: &&FloatParam| {
        let is_weight =
            param.role.is_some() || recipes().any(|recipe| recipe.role_for(&param.name).is_some());
        let last = (is_weight && param.state.is_none()).then(&param.last_recipe).flatten();
        last.is_some_and(|last| recipes().any(|recipe| Arc::ptr_eq(recipe, &last)))
    };
    params.iter().find(is_lost).map_or(Ok(()), |param| {
        let actual = "one whose quantizer `Param::map` or `Param::set_require_grad` has dropped; \
                      prepare it again, and freeze its layer with `no_grad`";
        Err(Error::setting("convert", "a prepared weight", actual.into()).of_weight(&param.name))
    })
}
