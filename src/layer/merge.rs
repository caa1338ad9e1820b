//! Adding LoRA adapters to their packed weights.

use std::collections::BTreeMap;

use burn::{
    module::Module,
    tensor::{DType, Tensor},
};
use cubequant::Scheme;

use super::{
    edit::{Edited, Editor, edit_layers},
    matrix::{as_matrix, from_matrix, leaf_like},
    packed_param::with_placeholder,
    packed_weight::PackedWeight,
    params::{FloatParam, float_params},
};
use crate::{
    QuantizeTensor, Rejected, Result,
    algorithms::{check_finite, total},
};

/// The share of an adapter's squared change that rounding may take, unless loss is asked for.
const MOST_LOSS: f64 = 0.05;

/// Also returns each weight's squared rounding error over its adapter's squared change.
pub(crate) fn merge_adapters<M: Module>(
    model: M,
    keeps_scheme: bool,
) -> Result<(M, BTreeMap<String, f64>), Rejected<M>> {
    let check = |param: &FloatParam| {
        let adapter = param.state.iter().filter_map(|state| state.parts.lora.as_ref());
        let mut factors = adapter.flat_map(|adapter| [adapter.a.val(), adapter.b.val()]);
        factors.try_for_each(check_finite).map_err(|error| error.of_weight(&param.name))
    };
    let mut merger = Merger { keeps_scheme, losses: BTreeMap::new() };
    match float_params(&model).iter().try_for_each(check) {
        Ok(()) => edit_layers(model, &mut merger).map(|model| (model, merger.losses)),
        Err(error) => Err(Rejected::new(error, model)),
    }
}

struct Merger {
    keeps_scheme: bool,
    losses: BTreeMap<String, f64>,
}

impl Merger {
    /// The narrowest packing of `merged` that loses little of `change`, the squared size of the
    /// update.
    fn pack(
        &self,
        old: &PackedWeight,
        merged: &Tensor<2>,
        change: f64,
    ) -> Result<Option<(PackedWeight, f64)>> {
        if change == 0.0 {
            return Ok(Some((old.clone(), 0.0)));
        }
        let current = old.matrix.layout().scheme();
        let bytes: Scheme = if current.is_ggml() { "q8_0" } else { "int8-g32" }.parse()?;
        let wider =
            [bytes, Scheme::f16()].into_iter().filter(|wider| wider.bits() > current.bits());
        let (stored, size) = (old.stored(merged.clone(), 1), total(merged.clone().square())?);
        for scheme in [current.clone()].into_iter().chain(wider) {
            let weight = old.with_matrix(stored.clone().quantize_to(&scheme)?);
            let loss = weight.relative_error(merged.clone())?.powi(2) * size / change;
            if self.keeps_scheme || loss <= MOST_LOSS {
                return Ok(Some((weight, loss)));
            }
        }
        Ok(None)
    }
}

impl Editor for Merger {
    fn edit<const D: usize>(&mut self, Edited { name, param, state }: Edited<'_, D>) -> Result<()> {
        let Some(adapter) = state.parts.lora.take() else { return Ok(()) };
        let [down, up] =
            [adapter.a, adapter.b].map(|factor| factor.val().without_autodiff().cast(DType::F32));
        let change = up.transpose().matmul(down.transpose()) * adapter.scale;
        let swapped = state.role.swapped;
        let merged = change.clone()
            + match &state.parts.packed {
                Some(weight) => weight.decode(DType::F32),
                None => as_matrix(param.val().without_autodiff(), change.dims(), swapped)
                    .cast(DType::F32),
            };
        let change = total(change.square())?;
        let packed = state.parts.packed.as_ref().map(|old| self.pack(old, &merged, change));
        let Some((weight, loss)) = packed.transpose()?.flatten() else {
            (state.parts, state.recipe) = (state.parts.unpacked()?, None);
            self.losses.insert(name.into(), 0.0);
            *param =
                param.clone().map(|old| leaf_like(from_matrix(merged, old.dims(), swapped), &old));
            return Ok(());
        };
        self.losses.insert(name.into(), loss);
        let old = state.parts.packed.replace(weight.clone());
        if old.is_some_and(|old| old.registered.layout != weight.registered.layout) {
            state.recipe = None;
        }
        state.watch.moves = 0;
        *param = with_placeholder(name, param.clone(), &weight, swapped);
        Ok(())
    }
}
