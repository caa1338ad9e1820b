//! Changing each layer's state together with its parameter.

use std::collections::HashMap;

use burn::{
    module::{Module, ModuleMapper, Param},
    tensor::Tensor,
};

use super::{params::float_params, state::LayerState};
use crate::{Error, Rejected, Result, burn_shims::state_access};

pub(crate) struct Edited<'a, const D: usize> {
    pub name: &'a str,
    pub param: &'a mut Param<Tensor<D>>,
    pub state: &'a mut LayerState,
}

pub(crate) trait Editor {
    /// After an error the layer stays as it was.
    fn edit<const D: usize>(&mut self, layer: Edited<'_, D>) -> Result<()>;
}

/// Stops at the first error.
pub(crate) fn edit_layers<M: Module>(model: M, editor: &mut impl Editor) -> Result<M, Rejected<M>> {
    let states = float_params(&model)
        .into_iter()
        .filter_map(|param| Some((param.name, param.state?)))
        .collect();
    let mut walk = Walk { editor, states, path: Vec::new(), edited: None, failure: None };
    let model = model.map(&mut walk);
    match walk.failure {
        Some(error) => Err(Rejected::new(error, model)),
        None => Ok(model),
    }
}

struct Walk<'a, E> {
    editor: &'a mut E,
    /// Burn shows a parameter before its state, so the states are gathered first.
    states: HashMap<String, LayerState>,
    path: Vec<String>,
    edited: Option<LayerState>,
    failure: Option<Error>,
}

impl<E: Editor> ModuleMapper for Walk<'_, E> {
    fn enter_module(&mut self, name: &str, container: &str) {
        state_access::with(container, |state: &mut LayerState| {
            _ = self.edited.take().map(|edited| *state = edited)
        });
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let name = self.path.join(".");
        let Some(mut state) = self.states.remove(&name).filter(|_| self.failure.is_none()) else {
            return param;
        };
        let mut edited = param.clone();
        match self.editor.edit(Edited { name: &name, param: &mut edited, state: &mut state }) {
            Ok(()) => {
                self.edited = Some(state);
                edited
            }
            Err(error) => {
                self.failure = Some(error.of_weight(&name));
                param
            }
        }
    }
}
