//! The calls that take the place of ONNX nodes, and the weights that they use.

use std::collections::{HashMap, HashSet};

use burn::tensor::TensorData;
use burn_cubequant::{Packed, Stored};
use onnx_ir::NodeProto;

use crate::{
    Result,
    graph::{Graph, Node, node, with_int},
    weights::{Matrix, Source},
};

/// The domain and the operator of the nodes that stand for calls.
pub const DOMAIN: &str = "cubequant";
pub const OPERATOR: &str = "Call";
/// The attribute with a node's index in [`Plan::calls`].
pub const INDEX: &str = "index";

pub enum Call {
    Linear(Linear),
    /// Looks up rows of a table.
    Lookup(Layer),
    /// Decodes a weight to this shape, for an operator that needs floats.
    Decode(Layer, Vec<usize>),
    /// Rounds to a multiple of `scale`, with so many steps below and above zero.
    FakeQuantize {
        scale: f32,
        steps: [f32; 2],
    },
    /// Rounds to `uint8`, with the tensor's own range.
    FakeQuantizeDynamic,
    /// Its inputs are the values, the gain and the bias.
    LayerNorm {
        epsilon: f32,
    },
    Gelu,
}

pub struct Linear {
    pub layer: Layer,
    pub bias: Option<TensorData>,
    /// Whether its input is first rounded as by [`Call::FakeQuantizeDynamic`].
    pub quantizes_input: bool,
    pub has_gelu: bool,
}

/// A field of the model.
pub struct Layer {
    pub name: String,
    /// Its index in [`Plan::weights`].
    pub weight: usize,
}

#[derive(Default)]
pub struct Plan {
    pub calls: Vec<Call>,
    pub weights: Vec<Matrix>,
    /// The index of each weight, by its key.
    known: HashMap<String, usize>,
    names: HashSet<String>,
}

impl Call {
    pub fn layer(&self) -> Option<&Layer> {
        match self {
            Self::Linear(Linear { layer, .. }) | Self::Lookup(layer) | Self::Decode(layer, _) => {
                Some(layer)
            }
            _ => None,
        }
    }
}

impl Plan {
    /// A node that stands for the call.
    pub fn call(&mut self, call: Call, inputs: &[&str], output: &str) -> NodeProto {
        self.calls.push(call);
        let node = NodeProto { domain: DOMAIN.into(), ..node(OPERATOR, inputs, output) };
        with_int(node, INDEX, self.calls.len() as i64 - 1)
    }

    /// The call that a node stands for.
    pub fn call_of(&self, node: &NodeProto) -> Option<&Call> {
        self.calls.get(node.int(INDEX, -1) as usize).filter(|_| node.domain == DOMAIN)
    }

    /// A field that is named after `node`.
    pub fn layer(&mut self, graph: &Graph, node: &NodeProto, source: Source<'_>) -> Result<Layer> {
        let weight = *self.known.entry(source.key(graph)).or_insert(self.weights.len());
        if weight == self.weights.len() {
            self.weights.push(source.read(graph)?);
        }
        let stem = identifier(if node.name.is_empty() { &node.op_type } else { &node.name });
        let mut name = stem.clone();
        // With an underscore, it is neither a keyword nor the name of one of burn-onnx's fields.
        for count in 1.. {
            if name.contains('_') && self.names.insert(name.clone()) {
                break;
            }
            name = format!("{stem}_{count}");
        }
        Ok(Layer { name, weight })
    }

    /// The calls that use a weight.
    pub fn users(&self, weight: usize) -> impl Iterator<Item = &Call> {
        let uses = move |call: &&Call| call.layer().is_some_and(|layer| layer.weight == weight);
        self.calls.iter().filter(uses)
    }

    /// The layer's weight, if the layer itself can round its input, and so multiply in integers.
    pub fn integer_weight(&self, linear: &Linear) -> Option<&Packed> {
        let Stored::Packed(packed) = &self.weights[linear.layer.weight].stored else { return None };
        (linear.quantizes_input && self.users(linear.layer.weight).count() == 1).then_some(packed)
    }

    /// Whether a weight's fields are `Embedding`s. Only a weight that is always multiplied is a `Linear`.
    pub fn is_table(&self, weight: usize) -> bool {
        self.users(weight).any(|call| !matches!(call, Call::Linear(_)))
    }
}

fn identifier(name: &str) -> String {
    let words = name.split(|letter: char| !letter.is_ascii_alphanumeric());
    let name = Vec::from_iter(words.filter(|word| !word.is_empty())).join("_").to_lowercase();
    match name.starts_with(|letter: char| letter.is_ascii_alphabetic()) {
        true => name,
        false => format!("layer_{name}"),
    }
}
