//! Moving one quantized layer at a time into the float model.

use std::{
    any::Any,
    collections::{BTreeSet, HashMap},
    rc::Rc,
};

use burn::{
    module::{Module, ModuleVisitor, Param},
    tensor::Tensor,
};

use crate::{
    Calibration, Error, Result,
    layer::{FloatParam, LayerState, LayerStates, float_params},
    pipeline::{
        batch_norms::pairs::{bias_name, changed_pairs},
        calibration::{
            folds::find_groups,
            job::by_name,
            updates::{Change, changed},
        },
    },
};

/// A parameter of any rank, without its state.
#[derive(Clone)]
struct AnyParam(Rc<dyn Any>);

impl Change for AnyParam {
    fn apply<const D: usize>(self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.0.downcast_ref().cloned().unwrap_or(param)
    }
}

#[derive(Default)]
struct Collector {
    path: Vec<String>,
    params: HashMap<String, AnyParam>,
}

impl ModuleVisitor for Collector {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.params.insert(self.path.join("."), AnyParam(Rc::new(param.clone())));
    }
}

/// A quantized weight, with all the parameters that make sense only together with it.
pub(super) struct QuantizedLayer {
    /// There is at least one.
    pub states: Vec<(String, LayerState)>,
    params: HashMap<String, AnyParam>,
}

impl QuantizedLayer {
    pub fn put_into<M: Module>(&self, float: &M) -> M {
        // `valid` also parts a norm's statistics from those of its clones.
        let model = changed(float.valid(), self.params.clone());
        LayerStates(self.states.iter().cloned().collect()).attach(model)
    }
}

pub(super) fn quantized_layers<M: Module>(
    quantized: &M,
    float: &M,
    data: &Calibration<'_, M>,
) -> Result<Vec<QuantizedLayer>> {
    let (params, mut collector) = (float_params(quantized), Collector::default());
    quantized.visit(&mut collector);
    let weights = Vec::from_iter(params.iter().filter(|param| param.state.is_some()));
    check_same_weights(&weights, float)?;

    let mut sets = Vec::new();
    for weight in &weights {
        let tied = weights.iter().filter(|other| other.id == weight.id);
        join(&mut sets, tied.map(|tied| tied.name.clone()).chain(bias_name(&weight.name)));
    }
    // A fold leaves a weight in another basis, which only its folded neighbour gives or undoes.
    if let Some(recipe) = weights.iter().find_map(|param| param.state.as_ref()?.recipe.as_ref()) {
        let float_params = by_name(float, recipe);
        let rotations = recipe.hadamard().map(|step| &step.folds);
        for folds in rotations.into_iter().chain([&recipe.folds]) {
            // The patterns match nothing if the file was loaded under other names.
            for group in find_groups(&float_params, folds).unwrap_or_default() {
                join(&mut sets, group.producers.into_iter().chain(group.readers));
            }
        }
    }
    for (norm, layer) in changed_pairs(float, quantized, data)? {
        join(&mut sets, norm.names().into_iter().chain([layer.weight]));
    }

    let layer = |names: BTreeSet<String>| {
        let held = weights.iter().filter(|param| names.contains(&param.name));
        let states = held.filter_map(|param| Some((param.name.clone(), param.state.clone()?)));
        let states = Vec::from_iter(states);
        let params = names.into_iter().filter_map(|name| collector.params.remove_entry(&name));
        Some(QuantizedLayer { states, params: params.collect() })
            .filter(|layer| !layer.states.is_empty())
    };
    Ok(sets.into_iter().filter_map(layer).collect())
}

/// Adds a set of names, merged with each set that shares one of them.
fn join(sets: &mut Vec<BTreeSet<String>>, names: impl Iterator<Item = String>) {
    let names = BTreeSet::from_iter(names);
    let met = Vec::from_iter(sets.extract_if(.., |set| !set.is_disjoint(&names)).flatten());
    sets.push(names.into_iter().chain(met).collect());
}

fn check_same_weights(weights: &[&FloatParam], float: &impl Module) -> Result<()> {
    let floats = float_params(float).into_iter().map(|param| (param.name, param.shape));
    let floats = HashMap::<_, _>::from_iter(floats);
    let odd = weights.iter().find(|weight| floats.get(&weight.name) != Some(&weight.shape));
    odd.map_or(Ok(()), |weight| {
        let found = floats.get(&weight.name).map_or("none".into(), |shape| format!("{shape:?}"));
        let actual = format!("{found} for {:?}", weight.shape);
        let error = Error::setting("comparing", "the same weight in the float model", actual);
        Err(error.of_weight(&weight.name))
    })
}
