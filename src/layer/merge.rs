//! Adding LoRA adapters to their packed weights.

use std::collections::BTreeMap;

use burn::{
    module::{Module, Param},
    tensor::{DType, Tensor},
};
use cubequant::Scheme;

use super::{
    edit::{Editor, edit_layers},
    matrix::{as_matrix, from_matrix, leaf_like},
    packed_param::with_placeholder,
    packed_weight::PackedWeight,
    params::{FloatParam, float_params},
    state::LayerState,
};
use crate::{
    QuantizeTensor, Rejected, Result,
    algorithms::{check_finite, total},
};

/// The share of an adapter's squared change that rounding may take, unless loss is asked for.
const MOST_LOSS: f64 = 0.05;

/// Also gives the share that each weight lost.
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
    /// The narrowest packing of `merged` that keeps enough of a change of this squared size.
    fn pack(
        &self,
        old: &PackedWeight,
        merged: &Tensor<2>,
        change: f64,
    ) -> Result<Option<(PackedWeight, f64)>> {
        if change == 0.0 {
            return Ok(Some((old.clone(), 0.0)));
        }
        let own = old.matrix.layout().scheme();
        let bytes: Scheme = if own.is_ggml() { "q8_0" } else { "int8-g32" }.parse()?;
        let wider = [bytes, Scheme::f16()].into_iter().filter(|wider| wider.bits() > own.bits());
        let (stored, size) = (old.stored(merged.clone(), 1), total(merged.clone().square())?);
        for scheme in [own.clone()].into_iter().chain(wider) {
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
    fn edit<const D: usize>(
        &mut self,
        name: &str,
        param: &Param<Tensor<D>>,
        state: &mut LayerState,
    ) -> Result<Param<Tensor<D>>> {
        let Some(adapter) = state.parts.lora.take() else { return Ok(param.clone()) };
        let [down, up] =
            [adapter.a, adapter.b].map(|own| own.val().without_autodiff().cast(DType::F32));
        let change = up.transpose().matmul(down.transpose()) * adapter.scale;
        let merged = change.clone()
            + match &state.parts.packed {
                Some(weight) => weight.decode(DType::F32),
                None => as_matrix(param.val().without_autodiff(), true).cast(DType::F32),
            };
        let change = total(change.square())?;
        let packed = state.parts.packed.as_ref().map(|old| self.pack(old, &merged, change));
        let Some((weight, loss)) = packed.transpose()?.flatten() else {
            (state.parts, state.recipe) = (state.parts.unpacked()?, None);
            self.losses.insert(name.into(), 0.0);
            return Ok(param
                .clone()
                .map(|old| leaf_like(from_matrix(merged, old.dims(), true), &old)));
        };
        self.losses.insert(name.into(), loss);
        let old = state.parts.packed.replace(weight.clone());
        if old.is_some_and(|old| old.registered.layout != weight.registered.layout) {
            state.recipe = None;
        }
        state.watch.moves = 0;
        Ok(with_placeholder(name, param.clone(), &weight, true))
    }
}
