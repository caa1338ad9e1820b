//! Finding the layers and the neighbour that a fold names, and folding a transform into them.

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

/// The parameters of a norm or a `Linear` whose last axis runs over its outputs.
const SOURCE_FIELDS: [&str; 4] = ["weight", "bias", "gamma", "beta"];

/// One neighbour, and the weights that read its output.
pub(crate) struct Group {
    sources: Vec<String>,
    pub readers: Vec<String>,
    pub width: usize,
}

fn is_linear(param: &FloatParam) -> bool {
    param.role.is_some_and(|role| role.kind == LayerKind::Linear && role.swapped)
}

/// The names of those of `params` that a pattern matches, in order.
fn matching<'a>(pattern: &str, params: &[&'a FloatParam]) -> Result<Vec<&'a str>> {
    let (layers, kind) = (Layers::from(pattern), LayerKind::Linear);
    layers.check_matches(params.iter().map(|own| (&own.name[..], kind)))?;
    Ok(params.iter().map(|own| &own.name[..]).filter(|own| layers.matches(own, kind)).collect())
}

impl<M: Module> Job<'_, M> {
    pub(crate) fn groups(&self, folds: &[Fold]) -> Result<Vec<Group>> {
        let mut params = Vec::from_iter(self.found.values());
        params.sort_by_key(|own| &own.name);
        let is_source = |own: &&FloatParam| {
            (is_linear(own) || own.shape.len() == 1)
                && own.name.rsplit('.').next().is_some_and(|field| SOURCE_FIELDS.contains(&field))
        };
        let sources = Vec::from_iter(params.iter().copied().filter(is_source));
        let linears = Vec::from_iter(params.iter().copied().filter(|own| is_linear(own)));
        let (mut groups, mut taken) = (Vec::new(), HashMap::new());
        for fold in folds {
            let mut modules = BTreeMap::<&str, Group>::new();
            for name in matching(&fold.into, &sources)? {
                let width = self.found[name].shape.last().copied().unwrap_or(0);
                let empty = Group { sources: Vec::new(), readers: Vec::new(), width };
                let module = name.rsplit_once('.').map_or("", |own| own.0);
                modules.entry(module).or_insert(empty).sources.push(name.into());
            }
            for pattern in &fold.layers {
                for name in matching(pattern, &linears)? {
                    let module = nearest(name, modules.keys().copied())
                        .map_err(|own| own.of_weight(name))?;
                    if let Some(other) = taken.insert(name, module) {
                        let actual = format!("`{other}` and `{module}`");
                        return Err(
                            Error::setting("a fold", "one neighbour", actual).of_weight(name)
                        );
                    }
                    modules.entry(module).and_modify(|own| own.readers.push(name.into()));
                }
            }
            groups.extend(modules.into_values().filter(|group| !group.readers.is_empty()));
        }
        groups.iter().try_for_each(|group| self.check_group(group)).map(|()| groups)
    }

    fn check_group(&self, group: &Group) -> Result<()> {
        let readers = group.readers.iter().map(|name| (name, self.found[name].shape[0]));
        let outputs = |name| self.found[name].shape.last().copied().unwrap_or(0);
        for (name, width) in readers.chain(group.sources.iter().map(|name| (name, outputs(name)))) {
            let param = &self.found[name];
            let is_tied = self.found.values().any(|own| own.id == param.id && own.name != *name);
            let (expected, actual) = match &param.reparameterized {
                Some(found) => {
                    return Err(Error::Reparameterized { found: found.clone() }.of_weight(name));
                }
                None if is_tied => ("a parameter of its own", "a tied one".into()),
                None if width != group.width => (
                    "as many inputs as the neighbour has outputs",
                    format!("{width} for the {} of `{}`", group.width, group.sources[0]),
                ),
                None => continue,
            };
            return Err(Error::setting("a fold", expected, actual).of_weight(name));
        }
        Ok(())
    }

    /// A norm's weights cannot mix its outputs.
    pub(crate) fn check_rotates(&self, group: &Group) -> Result<()> {
        if group.sources.iter().any(|name| is_linear(&self.found[name])) {
            return Ok(());
        }
        let actual = format!("`{}`", group.sources[0]);
        Err(Error::setting("a rotation's fold", "a `Linear` as the neighbour", actual))
    }

    /// With data, it also checks that the model's output stays the same.
    pub(crate) fn fold(&mut self, folds: Vec<(Group, Transform)>) -> Result<()> {
        if folds.is_empty() {
            return Ok(());
        }
        let mut changes = HashMap::<_, Folded>::new();
        for (Group { sources, readers, .. }, transform) in folds {
            let sources = sources.into_iter().map(|name| (name, true));
            for (name, is_source) in sources.chain(readers.into_iter().map(|name| (name, false))) {
                changes.entry(name).or_default().0.push((is_source, transform.clone()));
            }
        }
        let folded = changed(self.model.clone(), changes);
        if let Some(data) = self.calibration {
            let [before, after] = [&self.model, &folded].map(|own| (data.run)(&own.valid(), 0));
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
            let is_narrow = self
                .found
                .values()
                .any(|own| (own.bytes)() < 4 * own.shape.iter().product::<usize>());
            // A wrong neighbour changes it by far more than rounding does.
            if change > if is_narrow { 0.1 } else { 0.01 } {
                let actual = format!(
                    "one that moves by {:.0}%; name all that read each neighbour, with nothing between",
                    100.0 * change
                );
                return Err(Error::setting("folding", "an output that stays the same", actual));
            }
        }
        (self.found, self.model) = (by_name(&folded), folded);
        Ok(())
    }
}

/// The module whose path starts most like `name`.
fn nearest<'a>(name: &str, modules: impl Iterator<Item = &'a str>) -> Result<&'a str> {
    let shared =
        |own: &&str| own.split('.').zip(name.split('.')).take_while(|(a, b)| a == b).count();
    let mut modules = Vec::from_iter(modules);
    modules.sort_by_cached_key(shared);
    match modules[..] {
        [.., second, first] if shared(&second) == shared(&first) => Err(Error::setting(
            "a fold",
            "one nearest neighbour",
            format!("`{second}` and `{first}`"),
        )),
        _ => Ok(modules.last().copied().unwrap_or_default()),
    }
}

/// The transforms that go into one parameter. Each says whether that is the neighbour's.
#[derive(Default)]
struct Folded(Vec<(bool, Transform)>);

impl Change for Folded {
    fn apply<const D: usize>(self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|old| {
            let change = |values, (is_source, own): &(bool, Transform)| match is_source {
                true => own.input(values, D - 1),
                false => own.store(values, 0),
            };
            let values = self.0.iter().fold(old.clone().without_autodiff(), change);
            leaf_like(values.flatten::<1>(0, D - 1).reshape(old.dims()), &old)
        })
    }
}
