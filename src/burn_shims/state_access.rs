//! Lets this crate's visitors and mappers reach a reparameterization's own state.
//!
//! Burn shows a visitor only tensors and names. So a module puts its state in a thread-local slot
//! while it enters an empty child, and a visitor that knows that child's name takes it from there.

use std::{any::Any, cell::Cell};

use burn::module::{Module, ModuleMapper, ModuleVisitor};

const CHILD: &str = "QuantizationState";

thread_local! {
    static SLOT: Cell<Option<Box<dyn Any>>> = const { Cell::new(None) };
}

fn lend<T: Any>(state: T, during: impl FnOnce()) -> T {
    // A visitor may visit another model meanwhile.
    let outer = SLOT.replace(Some(Box::new(state)));
    during();
    *SLOT
        .replace(outer)
        .and_then(|state| state.downcast().ok())
        .expect("`with` puts the state back")
}

/// For `Module::visit`.
pub(crate) fn show<T: Any + Clone>(state: &T, visitor: &mut impl ModuleVisitor) {
    lend(state.clone(), || visitor.enter_module(CHILD, CHILD));
    visitor.exit_module(CHILD, CHILD);
}

/// For `Module::map`. The mapper may change the state.
pub(crate) fn offer<T: Any>(state: T, mapper: &mut impl ModuleMapper) -> T {
    let state = lend(state, || mapper.enter_module(CHILD, CHILD));
    mapper.exit_module(CHILD, CHILD);
    state
}

/// For `enter_module`: calls `with` if the module that is entered shows a `T`.
pub(crate) fn with<T: Any>(container: &str, with: impl FnOnce(&mut T)) {
    if let Some(mut state) = (container == CHILD).then(|| SLOT.take()).flatten() {
        state.downcast_mut().map(with);
        SLOT.set(Some(state));
    }
}

/// Calls `edit` on each `T` of a model, with the dotted path of its module.
pub(crate) fn edit_all<M: Module, T: Any>(model: M, mut edit: impl FnMut(&str, &mut T)) -> M {
    struct Editor<'a, T>(Vec<String>, &'a mut dyn FnMut(&str, &mut T));

    impl<T: Any> ModuleMapper for Editor<'_, T> {
        fn enter_module(&mut self, name: &str, container: &str) {
            with(container, |state| self.1(&self.0.join("."), state));
            self.0.push(name.into());
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.0.pop();
        }
    }

    model.map(&mut Editor(Vec::new(), &mut edit))
}
