//! Activations that are quantized and at once dequantized. They stay floats here, since not every
//! backend has 8-bit tensors.

use onnx_ir::NodeProto;

use crate::{
    Result,
    graph::{Graph, Node, node},
    plan::{Call, Plan},
    weights::{Source, linear_qparams, output_type},
};

pub fn rule(
    plan: &mut Plan,
    graph: &Graph,
    last: &NodeProto,
    is_exact: bool,
) -> Result<Option<Vec<NodeProto>>> {
    if !last.is("DequantizeLinear") || Source::of(graph, last.output(0)).is_some() {
        return Ok(None);
    }
    if let Some(quantize) = graph.made_by(last.input(0), "DynamicQuantizeLinear")
        && last.input == quantize.output
    {
        let (input, output) = ([quantize.input(0)], last.output(0));
        return Ok(Some(vec![match is_exact {
            true => plan.call(Call::FakeQuantizeDynamic, &input, output),
            false => node("Identity", &input, output),
        }]));
    }
    let Some(quantize) = graph.made_by(last.input(0), "QuantizeLinear") else { return Ok(None) };
    let has_fixed_scale = |node: &NodeProto| {
        graph.scalar(node.input(1)).is_some()
            && node.int("block_size", 0) == 0
            && (node.input(2).is_empty() || graph.constant(node.input(2)).is_some())
    };
    if !has_fixed_scale(quantize) || !has_fixed_scale(last) {
        return Ok(None);
    }
    let code_type = output_type(graph, quantize)?;
    let qparams = |node| {
        linear_qparams(graph, node, Vec::new(), code_type)
            .map(|qparams| (qparams.scales[0], qparams.zero_points[0]))
    };
    let (scale, zero_point) = qparams(quantize)?;
    if qparams(last)? != (scale, zero_point) {
        return Ok(None);
    }
    let steps = code_type.range().map(|code| code as f32 - zero_point);
    let call = Call::FakeQuantize { scale, steps };
    Ok(Some(vec![plan.call(call, &[quantize.input(0)], last.output(0))]))
}
