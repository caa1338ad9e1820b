//! Folding a transform of some layers' input into the norm or `Linear` that produces it.

use std::collections::{BTreeMap, HashMap};

use burn::{
    module::{Module, Param},
    tensor::Tensor,
};

use super::{
    job::{Job, by_name},
    updates::{Change, changed},
};
use crate::{
    Error, Fold, LayerKind, Layers, Result,
    algorithms::{total, transform::Transform},
    layer::{FloatParam, leaf_like},
};

/// The parameters of a norm or a `Linear` that have an axis for its outputs.
const PRODUCER_FIELDS: [&str; 4] = ["weight", "bias", "gamma", "beta"];

/// The parameters of one norm or `Linear`, and the weights that read its output.
pub(crate) struct Group {
    pub producers: Vec<String>,
    pub readers: Vec<String>,
    pub width: usize,
}

fn is_linear(param: &FloatParam) -> bool {
    param.role.is_some_and(|role| role.kind == LayerKind::Linear)
}

/// The axis that runs over the inputs, in a weight that they are multiplied by.
fn input_axis(param: &FloatParam) -> Option<usize> {
    let role =
        param.role.filter(|role| matches!(role.kind, LayerKind::Linear | LayerKind::Experts));
    role.map(|role| if role.swapped { 0 } else { param.shape.len() - 1 })
}

pub(super) fn inputs_of(param: &FloatParam) -> usize {
    param.shape[input_axis(param).unwrap_or(0)]
}

/// The axis that runs over a producer's outputs.
fn output_axis(param: &FloatParam) -> usize {
    usize::from(input_axis(param) == Some(0))
}

/// Whether its floats have under 32 bits.
pub(crate) fn is_narrow(param: &FloatParam) -> bool {
    (param.bytes)() < 4 * param.shape.iter().product::<usize>()
}

/// The names of those of `params` that a pattern matches, in order.
fn matching<'a>(pattern: &str, params: &[&'a FloatParam]) -> Result<Vec<&'a str>> {
    let (layers, kind) = (Layers::from(pattern), LayerKind::Linear);
    layers.check_matches(params.iter().map(|param| (&param.name[..], kind)))?;
    Ok(params
        .iter()
        .map(|param| &param.name[..])
        .filter(|name| layers.matches(name, kind))
        .collect())
}

pub(crate) fn find_groups(all: &HashMap<String, FloatParam>, folds: &[Fold]) -> Result<Vec<Group>> {
    let mut params = Vec::from_iter(all.values());
    params.sort_by_key(|param| &param.name);
    let is_producer = |param: &&FloatParam| {
        (is_linear(param) || param.shape.len() == 1)
            && param.name.rsplit('.').next().is_some_and(|field| PRODUCER_FIELDS.contains(&field))
    };
    let producers = Vec::from_iter(params.iter().copied().filter(is_producer));
    let linears =
        Vec::from_iter(params.iter().copied().filter(|param| input_axis(param).is_some()));
    let (mut groups, mut taken) = (Vec::new(), HashMap::new());
    for fold in folds {
        let mut modules = BTreeMap::<&str, Group>::new();
        for name in matching(&fold.into, &producers)? {
            let width = all[name].shape[output_axis(&all[name])];
            let empty = Group { producers: Vec::new(), readers: Vec::new(), width };
            let module = name.rsplit_once('.').map_or("", |(module, _)| module);
            modules.entry(module).or_insert(empty).producers.push(name.into());
        }
        for pattern in &fold.layers {
            for name in matching(pattern, &linears)? {
                let module = nearest(name, modules.keys().copied())
                    .map_err(|error| error.of_weight(name))?;
                if let Some(other) = taken.insert(name, module) {
                    let actual = format!("`{other}` and `{module}`");
                    return Err(Error::setting("a fold", "one neighbour", actual).of_weight(name));
                }
                modules.entry(module).and_modify(|group| group.readers.push(name.into()));
            }
        }
        groups.extend(modules.into_values().filter(|group| !group.readers.is_empty()));
    }
    groups.iter().try_for_each(|group| check_group(all, group)).map(|()| groups)
}

fn check_group(params: &HashMap<String, FloatParam>, group: &Group) -> Result<()> {
    let readers = group.readers.iter().map(|name| (name, inputs_of(&params[name])));
    let outputs = |name| params[name].shape[output_axis(&params[name])];
    for (name, width) in readers.chain(group.producers.iter().map(|name| (name, outputs(name)))) {
        let param = &params[name];
        let is_tied = params.values().any(|other| other.id == param.id && other.name != *name);
        let (expected, actual) = match &param.reparameterized {
            Some(found) => {
                return Err(Error::Reparameterized { found: found.clone() }.of_weight(name));
            }
            None if is_tied => ("a parameter of its own", "a tied one".into()),
            None if width != group.width => (
                "as many inputs as the neighbour has outputs",
                format!("{width} for the {} of `{}`", group.width, group.producers[0]),
            ),
            None => continue,
        };
        return Err(Error::setting("a fold", expected, actual).of_weight(name));
    }
    Ok(())
}

/// A rotation mixes outputs, which a norm's weights cannot do.
pub(super) fn check_rotates<M: Module>(job: &Job<'_, M>, group: &Group) -> Result<()> {
    if group.producers.iter().any(|name| is_linear(&job.params[name])) {
        return Ok(());
    }
    let actual = format!("`{}`", group.producers[0]);
    Err(Error::setting("a rotation's fold", "a `Linear` as the neighbour", actual))
}

/// With data, it also checks that the model's output stays the same.
pub(super) fn apply_folds<M: Module>(
    job: &mut Job<'_, M>,
    folds: Vec<(Group, Transform)>,
) -> Result<()> {
    if folds.is_empty() {
        return Ok(());
    }
    let mut changes = HashMap::<_, Vec<_>>::new();
    for (Group { producers, readers, .. }, transform) in folds {
        let producers = producers.into_iter().map(|name| (name, true));
        for (name, is_producer) in producers.chain(readers.into_iter().map(|name| (name, false))) {
            let param = &job.params[&name];
            let axis = input_axis(param).filter(|_| !is_producer).unwrap_or(output_axis(param));
            let fold = FoldInto { is_producer, axis, transform: transform.clone() };
            changes.entry(name).or_default().push(fold);
        }
    }
    let folded = changed(job.model.clone(), changes);
    if let Some(data) = job.calibration {
        let [before, after] = [&job.model, &folded].map(|model| data.run.output(&model.valid(), 0));
        let (before, after) = (before?, after?);
        let spread = match data.has_logits {
            true => before.clone() - before.clone().mean_dim(1),
            false => before.clone(),
        };
        let spread = total(spread.square())?;
        let moved = total((after - before).square())?;
        if !(moved + spread).is_finite() {
            return Err(Error::NonFiniteActivations);
        }
        let change = (moved / spread).sqrt();
        // A wrong neighbour changes it by far more than rounding does.
        if change > if job.params.values().any(is_narrow) { 0.1 } else { 0.01 } {
            let actual = format!(
                "one that moves by {:.0}%; name all that read each neighbour, with nothing between",
                100.0 * change
            );
            return Err(Error::setting("folding", "an output that stays the same", actual));
        }
    }
    (job.params, job.model) = (by_name(&folded, job.recipe), folded);
    Ok(())
}

/// The module whose path starts most like `name`.
fn nearest<'a>(name: &str, modules: impl Iterator<Item = &'a str>) -> Result<&'a str> {
    let shared =
        |module: &&str| module.split('.').zip(name.split('.')).take_while(|(a, b)| a == b).count();
    let mut modules = Vec::from_iter(modules);
    modules.sort_by_cached_key(shared);
    match modules[..] {
        [.., second, first] if shared(&second) == shared(&first) => {
            let actual = format!("`{second}` and `{first}`");
            Err(Error::setting("a fold", "one nearest neighbour", actual))
        }
        _ => Ok(modules.last().copied().unwrap_or_default()),
    }
}

/// A transform that goes into one parameter.
struct FoldInto {
    /// Whether that produces the transformed values, and does not read them.
    is_producer: bool,
    /// The axis that runs over those values.
    axis: usize,
    transform: Transform,
}

impl Change for Vec<FoldInto> {
    fn apply<const D: usize>(self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|old| {
            let change = |values, fold: &FoldInto| match fold.is_producer {
                true => fold.transform.input(values, fold.axis),
                false => fold.transform.store(values, fold.axis),
            };
            let values = self.iter().fold(old.clone().without_autodiff(), change);
            leaf_like(values.flatten::<1>(0, D - 1).reshape(old.dims()), &old)
        })
    }
}
