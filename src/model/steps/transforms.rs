//! The steps that change the basis of a layer's inputs, and leave the float function as it is.

use std::collections::{HashMap, HashSet};

use burn::module::Module;

use super::{Hadamard, Step, job::Job, neighbours::Group};
use crate::{
    Result,
    algorithms::{
        scaling::{self, Reader},
        statistics::Needs,
        transform::Transform,
    },
};

impl<M: Module> Job<'_, M> {
    pub(super) fn transform(&mut self) -> Result<()> {
        self.rotate()?;
        match self.recipe.steps().iter().find(|step| step.scales_inputs()) {
            Some(step) => self.scale(step),
            None => Ok(()),
        }
    }

    /// The `Linear` layers that are in none of `groups`, unless the recipe leaves those alone.
    pub(super) fn at_run_time(&self, groups: &[Group]) -> Vec<usize> {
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

    pub(super) fn rotate(&mut self) -> Result<()> {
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

    fn scale(&mut self, step: &Step) -> Result<()> {
        let groups = self.groups(self.recipe.folds())?;
        let indices: HashMap<_, _> =
            self.layers.iter().enumerate().map(|(at, own)| (own.name(), at)).collect();
        // By its first layer, whose inputs are those of all: the layers, and any fold for them.
        let mut sets = HashMap::<_, (Vec<_>, _)>::from_iter(
            self.at_run_time(&groups).into_iter().map(|index| (index, (vec![index], None))),
        );
        for group in groups {
            let own = Vec::from_iter(
                group.readers.iter().filter_map(|own| indices.get(&own[..]).copied()),
            );
            sets.extend(own.first().copied().map(|first| (first, (own, Some(group)))));
        }
        let (mut firsts, mut folds) = (Vec::from_iter(sets.keys().copied()), Vec::new());
        firsts.sort_unstable();
        let needs = Needs { peaks: *step != Step::Awq, gram: *step == Step::Awq, drift: false };
        self.for_inputs(step.name(), &firsts, (needs, false), &mut |job, first, inputs| {
            let Some((layers, group)) = sets.remove(&first) else { return Ok(()) };
            let readers = layers.iter().map(|&index| &job.layers[index]).map(|own| Reader {
                weight: job.weight(own),
                scheme: own.scheme(),
                transform: &own.transform,
            });
            let readers = Vec::from_iter(readers);
            let scales = Some(match step {
                Step::SmoothQuant(own) => scaling::smooth(&readers, inputs, own.strength),
                _ => scaling::activation_aware(&readers, inputs)?,
            });
            match group {
                Some(group) => folds.push((group, Transform { scales, rotation: None })),
                None => job.layers[first].transform.scales = scales,
            }
            Ok(())
        })?;
        self.fold(folds)
    }
}
