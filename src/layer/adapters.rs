//! LoRA adapters over packed weights.

use burn::module::{Lora, Module, Param, Reparameterizer};

use super::{
    edit::{Edited, Editor, edit_layers},
    params::{FloatParam, float_params},
    state::LayerState,
};
use crate::{
    Error, LayerKind, Rejected, Result,
    burn_shims::{lora_scale, placeholder},
    recipe::WeightRole,
};

fn takes_adapter(state: &LayerState) -> bool {
    state.parts.packed.is_some() && is_adaptable(state.role)
}

/// A table that is tied to a `Linear` has that kind, but is looked up.
pub(crate) fn is_adaptable(role: WeightRole) -> bool {
    role.kind == LayerKind::Linear && (role.swapped || role.has_qforward)
}

fn check(params: &[FloatParam], lora: &Lora) -> Result<()> {
    if lora.rank == 0 || !lora.alpha.is_finite() {
        let actual = format!("{} and {}", lora.rank, lora.alpha);
        return Err(Error::setting("LoRA", "a rank of 1 or more and a finite alpha", actual));
    }
    if let Some(spread) = lora.init_std.filter(|spread| !spread.is_finite()) {
        return Err(Error::setting("LoRA", "a finite `init_std`", spread.to_string()));
    }
    let states = || params.iter().filter_map(|param| Some((param, param.state.as_ref()?)));
    if let Some((param, _)) = states().find(|(_, state)| state.parts.lora.is_some()) {
        return Err(Error::setting("LoRA", "a weight with no adapter", "one that has".into())
            .of_weight(&param.name));
    }
    if states().any(|(param, state)| {
        takes_adapter(state) && lora.param_group.matches(&param.id, Some(&param.name))
    }) {
        return Ok(());
    }
    let actual = "none; quantize the model first".into();
    Err(Error::setting("LoRA", "a packed `Linear` in its group", actual))
}

pub(crate) fn add<M: Module>(model: M, lora: &Lora) -> Result<M, Rejected<M>> {
    match check(&float_params(&model), lora) {
        Ok(()) => edit_layers(model.no_grad(), &mut lora.clone()),
        Err(error) => Err(Rejected::new(error, model)),
    }
}

impl Editor for Lora {
    fn edit<const D: usize>(&mut self, Edited { name, param, state }: Edited<'_, D>) -> Result<()> {
        if takes_adapter(state) {
            // Burn reads only its shape, and takes that to have the inputs first.
            let [outputs, inputs] = state.role.matrix_shape(&param.dims());
            let empty =
                placeholder::shape_only::<2>(&[inputs, outputs], &param.device(), param.dtype());
            let (_, adapter) = self.reparameterize(name, Param::initialized(param.id, empty));
            state.parts.lora = adapter.map(lora_scale::into_ids);
        }
        Ok(())
    }
}
