//! Changing some of a model's float parameters, by their names.

use std::collections::HashMap;

use burn::{
    module::{Module, ModuleMapper, Param},
    tensor::Tensor,
};

/// A closure could not take a parameter of any rank.
pub(super) trait Change {
    fn apply<const D: usize>(self, param: Param<Tensor<D>>) -> Param<Tensor<D>>;
}

pub(super) fn changed<M: Module>(model: M, changes: HashMap<String, impl Change>) -> M {
    model.map(&mut Walk { changes, path: Vec::new() })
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
