//! Layer norm and GELU, which exporters spell out in nine and five nodes. Run that way, they would
//! take longer than the packed matmuls between them.

use std::f32::consts::{FRAC_1_SQRT_2, SQRT_2};

use onnx_ir::NodeProto;

use crate::{
    graph::{Constant, Graph, Node},
    plan::{Call, Plan},
};

pub fn rule(plan: &mut Plan, graph: &Graph, last: &NodeProto) -> Option<Vec<NodeProto>> {
    let (call, inputs) = layer_norm(graph, last)
        .or_else(|| gelu(graph, last).map(|input| (Call::Gelu, vec![input])))?;
    Some(vec![plan.call(call, &inputs, last.output(0))])
}

/// The other operand of `operator(value, constant)`, in either order if it commutes.
fn with_constant<'a>(graph: &'a Graph, name: &str, operator: &str, value: f32) -> Option<&'a str> {
    let orders = graph.made_by(name, operator)?.either_way();
    let count = if matches!(operator, "Add" | "Mul") { 2 } else { 1 };
    // Exporters round the constants, to `f16` at the most.
    let is_value = |name| graph.scalar(name).is_some_and(|x| (x / value - 1.0).abs() < 2e-4);
    orders[..count].iter().find(|operands| is_value(operands[1])).map(|operands| operands[0])
}

/// The input of `x * (1 + erf(x / √2)) * 0.5`, with its factors in any order.
fn gelu<'a>(graph: &'a Graph, last: &'a NodeProto) -> Option<&'a str> {
    if last.is("Gelu") {
        let is_exact = last.attribute("approximate").is_none_or(|kind| &kind.s[..] == b"none");
        return is_exact.then(|| last.input(0));
    }
    let gated = |gate| {
        let scaled = graph.made_by(with_constant(graph, gate, "Add", 1.0)?, "Erf")?.input(0);
        with_constant(graph, scaled, "Div", SQRT_2)
            .or_else(|| with_constant(graph, scaled, "Mul", FRAC_1_SQRT_2))
    };
    let outer = last.is("Mul").then(|| last.either_way())?;
    outer.into_iter().find_map(|[inner, third]| {
        let inner = graph.made_by(inner, "Mul")?;
        let factors = [inner.input(0), inner.input(1), third];
        let input = factors.into_iter().find_map(gated)?;
        let has_half = factors.iter().any(|factor| graph.scalar(factor) == Some(0.5));
        (has_half && factors.contains(&input)).then_some(input)
    })
}

/// The values whose mean over the last axis this is.
fn mean_of<'a>(graph: &'a Graph, name: &str) -> Option<&'a str> {
    let mean = graph.made_by(name, "ReduceMean").filter(|mean| mean.int("keepdims", 1) == 1)?;
    let axes = match mean.attribute("axes") {
        Some(axes) => axes.ints.clone(),
        None => graph.constant(mean.input(1))?.data().ok()?.iter::<i64>().collect(),
    };
    (axes == [-1]).then(|| mean.input(0))
}

/// `centered / sqrt(mean(centered²) + epsilon) * gain + bias`.
fn layer_norm<'a>(graph: &'a Graph, last: &'a NodeProto) -> Option<(Call, Vec<&'a str>)> {
    let with_vector = |node: &'a NodeProto| {
        node.either_way().into_iter().find_map(|[values, vector]| {
            let [length] = graph.constant(vector)?.dims[..] else { return None };
            (length > 1).then_some((values, vector, length))
        })
    };
    let (scaled, bias, length) = with_vector(last).filter(|_| last.is("Add"))?;
    let (normed, gain, _) = with_vector(graph.made_by(scaled, "Mul")?).filter(|x| x.2 == length)?;
    let divide = graph.made_by(normed, "Div")?;
    let sum = graph.made_by(graph.made_by(divide.input(1), "Sqrt")?.input(0), "Add")?;
    let (variance, epsilon) = (sum.either_way().into_iter())
        .find_map(|[variance, epsilon]| Some((variance, graph.scalar(epsilon)?)))?;
    let centered = with_constant(graph, mean_of(graph, variance)?, "Pow", 2.0)?;
    let subtract = graph.made_by(centered, "Sub").filter(|_| centered == divide.input(0))?;
    let input = mean_of(graph, subtract.input(1)).filter(|&input| input == subtract.input(0))?;
    Some((Call::LayerNorm { epsilon }, vec![input, gain, bias]))
}
