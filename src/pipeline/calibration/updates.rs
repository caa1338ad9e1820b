//! Changing some of a model's float parameters, by their names.

use std::collections::HashMap;

use burn::{
    module::{Module, ModuleMapper, Param},
    tensor::Tensor,
};

use super::job::Layer;
use crate::layer::from_matrix;

/// A trait, as a closure cannot be generic over the rank.
pub(crate) trait Change {
    fn apply<const D: usize>(self, param: Param<Tensor<D>>) -> Param<Tensor<D>>;
}

pub(crate) fn changed<M: Module>(model: M, changes: HashMap<String, impl Change>) -> M {
    model.map(&mut Walk { changes, path: Vec::new() })
}

/// The model with these matrices as some layers' weights.
pub(super) fn with_weights<'a, M: Module>(
    model: M,
    weights: impl IntoIterator<Item = (&'a Layer, Tensor<2>)>,
) -> M {
    let changes = weights.into_iter().flat_map(|(layer, matrix)| {
        layer.holders.iter().map(move |holder| {
            (holder.name.clone(), Replacement { matrix: matrix.clone(), swapped: holder.swapped })
        })
    });
    changed(model, changes.collect())
}

/// A parameter's new values as a matrix, and whether it has its axes swapped.
struct Replacement {
    matrix: Tensor<2>,
    swapped: bool,
}

impl Change for Replacement {
    fn apply<const D: usize>(self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Self { matrix, swapped } = self;
        Param::initialized(param.id, from_matrix(matrix.cast(param.dtype()), param.dims(), swapped))
    }
}

struct Walk<C> {
    changes: HashMap<String, C>,
    path: Vec<String>,
}

impl<C: Change> ModuleMapper for Walk<C> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        match self.changes.remove(&self.path.join(".")) {
            Some(change) => change.apply(param),
            None => param,
        }
    }
}
