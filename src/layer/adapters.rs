//! LoRA adapters over packed weights.

use burn::module::{Lora, Module, Reparameterizer};

use super::{
    edit::{Edited, Editor, edit_layers},
    params::{FloatParam, float_params},
    state::LayerState,
};
use crate::{Error, LayerKind, Rejected, Result, burn_shims::lora_scale};

fn takes_adapter(state: &LayerState) -> bool {
    state.parts.packed.is_some() && state.role.kind == LayerKind::Linear && state.role.swapped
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
            state.parts.lora = self.reparameterize(name, param.clone()).1.map(lora_scale::into_ids);
        }
        Ok(())
    }
}
