//! Restating dynamic quantization as float operators on `DequantizeLinear`s, so that the later
//! rules have one form to know.

use onnx_ir::{NodeProto, TensorProto};

use crate::graph::{Constant, Graph, Node, node, with_int};

pub fn rule(graph: &Graph, last: &NodeProto) -> Option<Vec<NodeProto>> {
    if last.is("DynamicQuantizeMatMul") {
        return Some(dynamic_matmul(last));
    }
    if last.is("DequantizeLinear") {
        return Some(moved_up(graph, last.clone()));
    }
    last.is("Mul").then(|| integer_product(graph, last))?
}

fn dequantize(operands: [&str; 3], axis: i64, output: &str) -> NodeProto {
    with_int(node("DequantizeLinear", &operands, output), "axis", axis)
}

fn is_one_scale(graph: &Graph, name: &str) -> bool {
    graph.scalar(name).is_some() || graph.made_by(name, "DynamicQuantizeLinear").is_some()
}

/// Moves a `DequantizeLinear` of one scale ahead of the nodes that only rearrange its codes.
fn moved_up(graph: &Graph, mut dequantize: NodeProto) -> Vec<NodeProto> {
    let movers = ["Gather", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"];
    let mut nodes = Vec::new();
    while let Some(mover) =
        movers.iter().find_map(|mover| graph.made_by(dequantize.input(0), mover))
        && is_one_scale(graph, dequantize.input(1))
        && !mover.input.is_empty()
    {
        let floats = format!("{}/before", dequantize.output(0));
        let output = std::mem::replace(&mut dequantize.output, vec![floats.clone()]);
        let mut mover = NodeProto { output, ..mover.clone() };
        dequantize.input[0] = std::mem::replace(&mut mover.input[0], floats);
        nodes.push(mover);
    }
    nodes.push(dequantize);
    nodes.reverse();
    nodes
}

/// `Cast(MatMulInteger(a, b)) * (a's scale * b's scale)`, or the same with `ConvInteger`.
fn integer_product(graph: &Graph, last: &NodeProto) -> Option<Vec<NodeProto>> {
    let (cast, scales) = last
        .either_way()
        .into_iter()
        .find_map(|[sums, scales]| graph.made_by(sums, "Cast").zip(graph.made_by(scales, "Mul")))?;
    let (product, operator, axis) = match graph.made_by(cast.input(0), "MatMulInteger") {
        Some(product) => (product, "MatMul", -1),
        None => (graph.made_by(cast.input(0), "ConvInteger")?, "Conv", 0),
    };
    if graph.constant(product.input(2)).is_some_and(|zero_points| zero_points.elements() != 1) {
        return None;
    }
    // The scales multiply the output, so only a matmul's weight can have one for each column.
    let is_by_column = |scale: &TensorProto| operator == "MatMul" && scale.shape().len() == 1;
    let belongs = |scale: &str, zero_point: &str| {
        let quantize = graph.made_by(scale, "DynamicQuantizeLinear");
        quantize.is_none_or(|quantize| quantize.output(2) == zero_point)
    };
    let [a_scale, b_scale] = scales.either_way().into_iter().find(|&[a, b]| {
        let b_fits = is_one_scale(graph, b) || graph.constant(b).is_some_and(is_by_column);
        is_one_scale(graph, a)
            && b_fits
            && belongs(a, product.input(2))
            && belongs(b, product.input(3))
    })?;
    let [a, b] = ["input", "weight"].map(|part| format!("{}/{part}", last.output(0)));
    let (name, attribute) = (product.name.clone(), product.attribute.clone());
    let nodes = [
        moved_up(graph, dequantize([product.input(0), a_scale, product.input(2)], 0, &a)),
        moved_up(graph, dequantize([product.input(1), b_scale, product.input(3)], axis, &b)),
        vec![NodeProto { name, attribute, ..node(operator, &[&a, &b], last.output(0)) }],
    ];
    Some(nodes.concat())
}

/// The one node that onnxruntime's optimizer makes of a dynamic matmul.
fn dynamic_matmul(fused: &NodeProto) -> Vec<NodeProto> {
    let [codes, scale, zero_point, a, b, product] =
        ["codes", "scale", "zero_point", "input", "weight", "product"]
            .map(|part| format!("{}/{part}", fused.output(0)));
    let output = vec![codes.clone(), scale.clone(), zero_point.clone()];
    vec![
        NodeProto { output, ..node("DynamicQuantizeLinear", &[fused.input(0)], &codes) },
        dequantize([&codes, &scale, &zero_point], 0, &a),
        dequantize([fused.input(1), fused.input(2), fused.input(3)], -1, &b),
        NodeProto { name: fused.name.clone(), ..node("MatMul", &[&a, &b], &product) },
        match fused.input(4) {
            "" => node("Identity", &[&product], fused.output(0)),
            bias => node("Add", &[&product, bias], fused.output(0)),
        },
    ]
}
