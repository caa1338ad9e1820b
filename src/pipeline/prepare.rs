//! Giving layers their quantizers.

use std::{collections::HashMap, sync::Arc};

use burn::module::Module;

use super::plan::{Goal, Plan};
use crate::{
    ActivationQuant, Error, Recipe, Result,
    burn_shims::tied::Tied,
    layer::{
        FakeQuantWeight, FloatParam, LayerState, LayerStates, Parts, activation_quantizer,
        float_params, matrix_shape,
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
    let params = float_params(model);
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
                        matrix_shape(&param.shape, role.swapped),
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
    Ok((LayerStates(states), plan))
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
        let last =
            (param.role.is_some() && param.state.is_none()).then(&param.last_recipe).flatten();
        last.is_some_and(|last| recipes().any(|recipe| Arc::ptr_eq(recipe, &last)))
    };
    params.iter().find(is_lost).map_or(Ok(()), |param| {
        let actual = "one whose quantizer `Param::map` or `Param::set_require_grad` has dropped; \
                      prepare it again, and freeze its layer with `no_grad`";
        Err(Error::setting("convert", "a prepared weight", actual.into()).of_weight(&param.name))
    })
}
