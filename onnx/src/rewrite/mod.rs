//! Replacing the nodes that burn-onnx would run in floats, slowly, or not at all.

mod activations;
mod decomposed;
mod layers;
mod refuse;
mod to_qdq;

use onnx_ir::ModelProto;

use crate::{
    Result,
    graph::Graph,
    plan::{DOMAIN, Plan},
};

/// Leaves a model of standard operators and of the plan's calls.
pub fn rewrite(model: &mut ModelProto, exact_activations: bool) -> Result<Plan> {
    let (mut graph, mut plan) =
        (Graph::take(model.graph.mut_or_insert_default())?, Plan::default());
    refuse::calls(&graph)?;
    graph.rewrite(|graph, node| Ok(to_qdq::rule(graph, node)))?;
    layers::decode_vectors(&mut graph)?;
    graph.rewrite(|graph, node| activations::rule(&mut plan, graph, node, exact_activations))?;
    graph.rewrite(|graph, node| Ok(decomposed::rule(&mut plan, graph, node)))?;
    layers::replace(&mut plan, &mut graph)?;
    refuse::leftovers(&graph)?;
    graph.put_back(model.graph.mut_or_insert_default());

    model.opset_import.push(Default::default());
    if let Some(ours) = model.opset_import.last_mut() {
        (ours.domain, ours.version) = (DOMAIN.into(), 1);
    }
    Ok(plan)
}
