//! Refusing by name what would otherwise fail later, or run from unpacked weights.

use onnx_ir::NodeProto;

use crate::{
    Error, Result,
    graph::{Graph, Node},
    plan::DOMAIN,
};

/// A file cannot bring nodes of our domain, since each is an index into the plan.
pub fn calls(graph: &Graph) -> Result<()> {
    let ours = graph.nodes().iter().find(|node| node.domain == DOMAIN);
    ours.map_or(Ok(()), |node| Err(Error::unsupported(node, "its domain is reserved")))
}

pub fn leftovers(graph: &Graph) -> Result<()> {
    // The last is named, as a product that is not understood keeps its quantizer alive too.
    let mut others = graph.nodes().iter().rev().filter(|node| node.domain != DOMAIN);
    others.try_for_each(|node| check(node, false))
}

fn check(node: &NodeProto, is_nested: bool) -> Result<()> {
    let operator = &node.op_type[..];
    let is_dynamic = matches!(operator, "MatMulInteger" | "ConvInteger" | "DynamicQuantizeLinear");
    let is_quantized = is_dynamic
        || matches!(operator, "DequantizeLinear" | "MatMulNBits" | "GatherBlockQuantized");
    let reason = if is_nested && is_quantized {
        "it is inside an `If`, a `Loop` or a `Scan`, where burn-onnx calls no hooks"
    } else if is_dynamic {
        "it is not in the pattern that onnxruntime's `quantize_dynamic` writes"
    } else if operator.starts_with("QLinear") || operator == "QGemm" {
        "the QOperator format is not read; quantize with `quant_format=QuantFormat.QDQ`"
    } else if !matches!(&node.domain[..], "" | "ai.onnx" | "ai.onnx.ml") {
        &format!("this operator of `{}` is not implemented", node.domain)
    } else {
        let mut nested = node.subgraphs().flat_map(|graph| graph.node.iter().rev());
        return nested.try_for_each(|node| check(node, true));
    };
    Err(Error::unsupported(node, reason))
}
