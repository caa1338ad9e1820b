//! Between a Burn model and a checkpoint.

mod axes;
mod load;
mod name_map;
mod parameters;
mod save;
mod sources;

pub use self::{
    axes::mark_transposed_in_burn, load::load_model, name_map::NameMap, parameters::parameters,
    save::model_contents,
};
