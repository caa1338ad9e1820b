//! LoRA adapters over packed weights.

use burn::{
    module::{Lora, Module, Param, Reparameterizer},
    tensor::Tensor,
};

use super::{
    LayerKind,
    edit::{Editor, edit_layers},
    matrix::as_matrix,
    placeholder,
    plan::check_finite,
    state::LayerState,
    survey::{Found, survey},
    weight::PackedWeight,
};
use crate::{Error, QuantizeTensor, Rejected, Result};

fn takes_adapter(state: &LayerState) -> bool {
    state.parts.packed.is_some() && state.role.kind == LayerKind::Linear && state.role.swapped
}

fn check(found: &[Found], lora: &Lora) -> Result<()> {
    if lora.rank == 0 || !lora.alpha.is_finite() {
        let actual = format!("{} and {}", lora.rank, lora.alpha);
        return Err(Error::setting("LoRA", "a rank of 1 or more and a finite alpha", actual));
    }
    if let Some(spread) = lora.init_std.filter(|own| !own.is_finite()) {
        return Err(Error::setting("LoRA", "a finite `init_std`", spread.to_string()));
    }
    let states = || found.iter().filter_map(|param| Some((param, param.state.as_ref()?)));
    if let Some((param, _)) = states().find(|(_, state)| state.parts.lora.is_some()) {
        return Err(Error::setting("LoRA", "a weight with no adapter", "one that has".into())
            .of_weight(&param.name));
    }
    if states().any(|(param, state)| {
        takes_adapter(state) && lora.param_group.matches(&param.id, Some(&param.name))
    }) {
        return Ok(());
    }
    Err(Error::setting(
        "LoRA",
        "a packed `Linear` in its group",
        "none; quantize the model first".into(),
    ))
}

pub(super) fn add<M: Module>(model: M, lora: &Lora) -> Result<M, Rejected<M>> {
    match check(&survey(&model), lora) {
        Ok(()) => edit_layers(model.no_grad(), &mut lora.clone()),
        Err(error) => Err(Rejected::new(error, model)),
    }
}

impl Editor for Lora {
    fn edit<const D: usize>(
        &mut self,
        name: &str,
        param: &Param<Tensor<D>>,
        state: &mut LayerState,
    ) -> Result<Param<Tensor<D>>> {
        if takes_adapter(state) {
            state.parts.lora = self.reparameterize(name, param.clone()).1;
        }
        Ok(param.clone())
    }
}

pub(super) fn merge<M: Module>(model: M) -> Result<M, Rejected<M>> {
    let check = |param: &Found| {
        let adapter = param.state.iter().filter_map(|state| state.parts.lora.as_ref());
        let mut factors = adapter.flat_map(|adapter| [adapter.a.val(), adapter.b.val()]);
        factors.try_for_each(check_finite).map_err(|error| error.of_weight(&param.name))
    };
    match survey(&model).iter().try_for_each(check) {
        Ok(()) => edit_layers(model, &mut Merger),
        Err(error) => Err(Rejected::new(error, model)),
    }
}

struct Merger;

impl Editor for Merger {
    fn edit<const D: usize>(
        &mut self,
        _: &str,
        param: &Param<Tensor<D>>,
        state: &mut LayerState,
    ) -> Result<Param<Tensor<D>>> {
        let (Some(packed), Some(adapter)) = (&state.parts.packed, state.parts.lora.take()) else {
            return Ok(param.clone());
        };
        let merged =
            as_matrix(packed.adapted(&adapter.valid(), param.val().without_autodiff()), true);
        let merged =
            packed.transform.store(merged, 1).quantize_to(packed.matrix.layout().scheme())?;
        let packed = PackedWeight::new(merged).transformed(packed.transform.clone());
        Ok(placeholder::replace(param.clone(), state.parts.packed.insert(packed), true))
    }
}
