//! Reading and making nodes.

use onnx_ir::{AttributeProto, AttributeType, GraphProto, NodeProto};

/// The domain of onnxruntime's own operators.
pub const MICROSOFT: &str = "com.microsoft";

pub trait Node {
    /// Whether it is this operator of ONNX or of onnxruntime.
    fn is(&self, operator: &str) -> bool;
    /// The name of an input, which is empty if it is left out.
    fn input(&self, index: usize) -> &str;
    fn output(&self, index: usize) -> &str;
    fn attribute(&self, name: &str) -> Option<&AttributeProto>;
    fn subgraphs(&self) -> impl Iterator<Item = &GraphProto>;
    /// Every value that it or its subgraphs read.
    fn reads(&self) -> Vec<&str>;

    fn int(&self, name: &str, default: i64) -> i64 {
        self.attribute(name).map_or(default, |attribute| attribute.i)
    }

    fn float(&self, name: &str, default: f32) -> f32 {
        self.attribute(name).map_or(default, |attribute| attribute.f)
    }

    /// The two operands of an operator that commutes, in both orders.
    fn either_way(&self) -> [[&str; 2]; 2] {
        [[self.input(0), self.input(1)], [self.input(1), self.input(0)]]
    }
}

impl Node for NodeProto {
    fn is(&self, operator: &str) -> bool {
        self.op_type == operator && matches!(&self.domain[..], "" | "ai.onnx" | MICROSOFT)
    }

    fn input(&self, index: usize) -> &str {
        self.input.get(index).map_or("", String::as_str)
    }

    fn output(&self, index: usize) -> &str {
        self.output.get(index).map_or("", String::as_str)
    }

    fn attribute(&self, name: &str) -> Option<&AttributeProto> {
        self.attribute.iter().find(|attribute| attribute.name == name)
    }

    fn subgraphs(&self) -> impl Iterator<Item = &GraphProto> {
        self.attribute.iter().flat_map(|attribute| attribute.g.iter().chain(&attribute.graphs))
    }

    fn reads(&self) -> Vec<&str> {
        let mut names: Vec<_> = self.input.iter().map(String::as_str).collect();
        for graph in self.subgraphs() {
            names.extend(graph.node.iter().flat_map(Node::reads));
            names.extend(graph.output.iter().map(|output| &output.name[..]));
        }
        names.retain(|name| !name.is_empty());
        names
    }
}

/// A standard node that is named after its output.
pub fn node(operator: &str, inputs: &[&str], output: &str) -> NodeProto {
    NodeProto {
        name: output.into(),
        op_type: operator.into(),
        input: inputs.iter().map(|&input| input.into()).collect(),
        output: vec![output.into()],
        ..NodeProto::default()
    }
}

pub fn with_ints(mut node: NodeProto, name: &str, ints: Vec<i64>) -> NodeProto {
    let type_ = AttributeType::INTS.into();
    node.attribute.push(AttributeProto { name: name.into(), type_, ints, ..Default::default() });
    node
}

pub fn with_int(mut node: NodeProto, name: &str, i: i64) -> NodeProto {
    let type_ = AttributeType::INT.into();
    node.attribute.push(AttributeProto { name: name.into(), type_, i, ..Default::default() });
    node
}
