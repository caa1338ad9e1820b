//! The nodes that use a weight, which become the model's `Linear` and `Embedding` fields.

use std::collections::HashSet;

use onnx_ir::NodeProto;

use crate::{
    Result,
    graph::{Constant, Graph, Node, float_constant, node, with_ints},
    plan::{Call, Linear, Plan},
    weights::{Source, dequantize_linear},
};

/// Turns quantized biases and other vectors into float constants.
pub fn decode_vectors(graph: &mut Graph) -> Result<()> {
    let mut decoded = Vec::new();
    graph.rewrite(|graph, node| {
        let dims = Source::of(graph, node.output(0)).and_then(Source::dims);
        if !node.is("DequantizeLinear") || dims.is_none_or(|dims| dims.len() > 1) {
            return Ok(None);
        }
        decoded.push(float_constant(node.output(0), &dequantize_linear(graph, node)?.decode()));
        Ok(Some(Vec::new()))
    })?;
    decoded.into_iter().for_each(|tensor| graph.add_constant(tensor));
    Ok(())
}

pub fn replace(plan: &mut Plan, graph: &mut Graph) -> Result<()> {
    // The outputs of the nodes that a layer has taken in.
    let mut absorbed = HashSet::new();
    graph.rewrite(|graph, node| {
        if absorbed.contains(node.output(0)) {
            return Ok(Some(Vec::new()));
        }
        if let Some(source) = table(graph, node) {
            let call = Call::Lookup(plan.layer(graph, node, source)?);
            return Ok(Some(vec![plan.call(call, &[node.input(1)], node.output(0))]));
        }
        let weight = multiplied(graph, node);
        weight.map(|weight| linear(plan, graph, node, weight, &mut absorbed)).transpose()
    })?;
    // What is still dequantized feeds some other operator, such as a convolution.
    graph.rewrite(|graph, node| {
        if let Some(convolution) = with_kernel_shape(graph, node) {
            return Ok(Some(vec![convolution]));
        }
        let source = Source::of(graph, node.output(0)).filter(|_| node.is("DequantizeLinear"));
        let Some((source, shape)) = source.zip(source.and_then(Source::dims)) else {
            return Ok(None);
        };
        let call = Call::Decode(plan.layer(graph, node, source)?, shape);
        Ok(Some(vec![plan.call(call, &[], node.output(0))]))
    })
}

/// burn-onnx can tell a convolution's kernel only from this attribute, or from a constant weight.
fn with_kernel_shape(graph: &Graph, node: &NodeProto) -> Option<NodeProto> {
    let is_convolution = node.is("Conv") || node.is("ConvTranspose");
    let dims = Source::of(graph, node.input(1)).filter(|_| is_convolution)?.dims()?;
    let kernel = dims.iter().skip(2).map(|&size| size as i64).collect();
    node.attribute("kernel_shape")
        .is_none()
        .then(|| with_ints(node.clone(), "kernel_shape", kernel))
}

/// The table whose rows a node looks up.
fn table<'a>(graph: &'a Graph, node: &'a NodeProto) -> Option<Source<'a>> {
    if node.is("GatherBlockQuantized") {
        return Some(Source::inside(node));
    }
    let takes_rows = node.is("Gather") && matches!(node.int("axis", 0), 0 | -2);
    // Fixed rows of floats are a constant, and no embedding.
    let is_table =
        |table: &Source<'_>| table.is_quantized() || graph.constant(node.input(1)).is_none();
    Source::matrix(graph, node.input(0)).filter(|table| takes_rows && is_table(table))
}

/// The weight that a node multiplies by, with a row for each output, and the name of its bias.
fn multiplied<'a>(graph: &'a Graph, node: &'a NodeProto) -> Option<(Source<'a>, &'a str)> {
    if node.is("MatMulNBits") {
        return Some((Source::inside(node), node.input(5)));
    }
    let is_plain_gemm = node.is("Gemm")
        && node.int("transA", 0) == 0
        && node.float("alpha", 1.0) == 1.0
        && (node.float("beta", 1.0) == 1.0 || node.input(2).is_empty());
    let weight =
        Source::matrix(graph, node.input(1)).filter(|_| node.is("MatMul") || is_plain_gemm)?;
    Some((if node.int("transB", 0) == 0 { weight.transposed() } else { weight }, node.input(2)))
}

/// A layer that also takes in the rounding before it, and the bias and the GELU after it.
fn linear<'a>(
    plan: &mut Plan,
    graph: &'a Graph,
    product: &'a NodeProto,
    (weight, own_bias): (Source<'_>, &'a str),
    absorbed: &mut HashSet<String>,
) -> Result<Vec<NodeProto>> {
    let layer = plan.layer(graph, product, weight)?;
    let outputs = plan.weights[layer.weight].shape[0];
    let vector = |name| graph.constant(name).filter(|bias| bias.shape() == [outputs]);
    let rounding = (graph.producer(product.input(0)))
        .filter(|node| matches!(plan.call_of(node), Some(Call::FakeQuantizeDynamic)));
    let (input, mut output) = ([rounding.unwrap_or(product).input(0)], product.output(0));
    let mut linear =
        Linear { layer, bias: None, quantizes_input: rounding.is_some(), has_gelu: false };

    let mut bias = vector(own_bias);
    if bias.is_none() && !own_bias.is_empty() {
        let unbiased = format!("{output}/product");
        let call = plan.call(Call::Linear(linear), &input, &unbiased);
        return Ok(vec![call, node("Add", &[&unbiased, own_bias], output)]);
    }
    if let Some(add) = graph.only_reader(output).filter(|add| add.is("Add") && bias.is_none()) {
        bias = vector(add.input(0)).or_else(|| vector(add.input(1)));
        if bias.is_some() {
            output = add.output(0);
            absorbed.insert(output.into());
        }
    }
    let is_gelu = |node: &&NodeProto| matches!(plan.call_of(node), Some(Call::Gelu));
    if let Some(gelu) = graph.only_reader(output).filter(is_gelu) {
        (linear.has_gelu, output) = (true, gelu.output(0));
        absorbed.insert(output.into());
    }
    linear.bias = bias.map(Constant::data).transpose()?;
    Ok(vec![plan.call(Call::Linear(linear), &input, output)])
}
