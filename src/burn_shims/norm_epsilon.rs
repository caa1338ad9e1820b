//! Finds each `BatchNorm`'s epsilon, which Burn shows to no visitor, in the model's `Debug` text.

use std::collections::HashMap;

use burn::module::Module;

/// By the id of the norm's `gamma`, as text.
pub(crate) fn epsilons(model: &impl Module) -> HashMap<String, f64> {
    let text = format!("{model:?}");
    let parse = |norm: &str| {
        let (id, rest) = norm.split_once(' ')?;
        let (epsilon, _) = rest.split_once(", epsilon: ")?.1.split_once(' ')?;
        Some((id.to_owned(), epsilon.parse().ok()?))
    };
    text.split("BatchNorm { gamma: Param: ").skip(1).filter_map(parse).collect()
}
