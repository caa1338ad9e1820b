//! The steps that change the basis of a layer's inputs, and leave the float function as it is.

use std::collections::{BTreeMap, HashMap, HashSet};

use burn::{module::Module, tensor::Tensor};

use super::{folds::Group, job::Job};
use crate::{
    Error, Hadamard, Recipe, Result, Step,
    algorithms::{
        scaling::{self, Reader},
        statistics::{Needs, Statistics},
        total,
        transform::Transform,
    },
};

/// Rounding a fold to 16-bit floats moves a layer's inputs by far less.
const MOST_CHANGE: f64 = 0.03;

pub(crate) fn scaling_step(recipe: &Recipe) -> Option<&Step> {
    recipe.steps().iter().find(|step| step.scales_inputs())
}

pub(crate) fn scaling_needs(step: &Step) -> Needs {
    Needs { peaks: *step != Step::Awq, gram: *step == Step::Awq, drift: false }
}

impl<M: Module> Job<'_, M> {
    pub(crate) fn scaled_at_run_time(&self) -> Result<Vec<usize>> {
        let layers = |_| Ok(self.at_run_time(&self.groups(self.recipe.folds())?));
        scaling_step(self.recipe).map_or(Ok(Vec::new()), layers)
    }

    /// The `Linear` layers that are in none of `groups`, unless the recipe leaves those alone.
    fn at_run_time(&self, groups: &[Group]) -> Vec<usize> {
        let folded: HashSet<_> =
            groups.iter().flat_map(|own| &own.readers).map(String::as_str).collect();
        let takes = |&index: &usize| {
            let layer = &self.layers[index];
            layer.own_id.is_some()
                && !folded.contains(layer.name())
                && !self.recipe.is_folded_only()
        };
        (0..self.layers.len()).filter(takes).collect()
    }

    pub(crate) fn rotate(&mut self) -> Result<()> {
        let own = self.recipe.steps().iter().find(|step| matches!(step, Step::Hadamard(_)));
        let Some(Step::Hadamard(Hadamard { side, folds })) = own else { return Ok(()) };
        let (groups, mut made) = (self.groups(folds)?, Vec::<(_, Transform)>::new());
        let mut rotation = |job: &Self, name: &str| {
            let param = &job.found[name];
            let key = (1 << (param.shape[0] | side).trailing_zeros(), param.device.clone());
            if key.0 > 1 && !made.iter().any(|own| own.0 == key) {
                made.push((key.clone(), Transform::rotating(key.0, &key.1)));
            }
            made.iter().find(|own| own.0 == key).map(|own| own.1.clone()).unwrap_or_default()
        };
        for index in self.at_run_time(&groups) {
            self.layers[index].transform = rotation(self, self.layers[index].name());
        }
        for group in &groups {
            self.check_rotates(group)?;
        }
        let folds = groups.into_iter().map(|own| (rotation(self, &own.readers[0]), own));
        let folds = folds.map(|(transform, group)| (group, transform)).collect();
        self.fold(folds)
    }

    /// What `step` divides the inputs by that `layers` share.
    pub(crate) fn input_scales(
        &self,
        step: &Step,
        layers: &[usize],
        inputs: &Statistics,
    ) -> Result<Tensor<1>> {
        let readers = layers.iter().map(|&index| &self.layers[index]).map(|own| Reader {
            weight: self.weight(own),
            scheme: own.scheme(),
            transform: &own.transform,
        });
        let readers = Vec::from_iter(readers);
        match step {
            Step::SmoothQuant(own) => Ok(scaling::smooth(&readers, inputs, own.strength)),
            _ => scaling::activation_aware(&readers, inputs),
        }
    }

    /// The scales at run time are chosen later, as each layer is rounded.
    pub(crate) fn fold_scales(&mut self) -> Result<()> {
        let Some(step) = scaling_step(self.recipe) else { return Ok(()) };
        let indices: HashMap<_, _> =
            self.layers.iter().enumerate().map(|(at, own)| (own.name(), at)).collect();
        // Each group and its layers, by the first of them, whose inputs are those of all.
        let mut sets = BTreeMap::new();
        for group in self.groups(self.recipe.folds())? {
            let own = Vec::from_iter(
                group.readers.iter().filter_map(|own| indices.get(&own[..]).copied()),
            );
            sets.extend(own.first().copied().map(|first| (first, (own, group))));
        }
        let (firsts, mut folds) = (Vec::from_iter(sets.keys().copied()), Vec::new());
        let mut expected = HashMap::new();
        self.for_inputs(step.name(), &firsts, scaling_needs(step), &mut |job, first, inputs| {
            let Some((layers, group)) = sets.remove(&first) else { return Ok(()) };
            let scales = job.input_scales(step, &layers, inputs)?;
            expected.insert(first, (scales.clone(), inputs.squares.clone().sqrt()));
            folds.push((group, Transform { scales: Some(scales), rotation: None }));
            Ok(())
        })?;
        self.fold(folds)?;
        // A residual connection can hide a wrong fold from the model's output, but not from its layer.
        self.for_inputs("folds", &firsts, Needs::default(), &mut |_, first, inputs| {
            let Some((scales, before)) = expected.remove(&first) else { return Ok(()) };
            check_scaled(before, inputs.squares.clone().sqrt() * scales)
        })
    }
}

/// Compares the sizes of a layer's inputs before a fold with those after it, scaled back.
fn check_scaled(before: Tensor<1>, after: Tensor<1>) -> Result<()> {
    let size = |values: Tensor<1>| total(values.square().unsqueeze());
    let moved = size(after - before.clone())?;
    let change = (moved / size(before)?).sqrt();
    if change > MOST_CHANGE {
        let actual = format!(
            "ones that are off by {:.0}%; its neighbour's output must be in proportion to that \
             one's weights, which it is not for a gain of `1 + weight`",
            100.0 * change
        );
        return Err(Error::setting("folding", "inputs that are only scaled", actual));
    }
    Ok(())
}
