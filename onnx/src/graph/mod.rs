//! An ONNX graph that can be searched and edited.

mod file;
mod node;
mod tensor;

use std::collections::{BTreeMap, HashMap, HashSet};

use onnx_ir::{GraphProto, NodeProto, TensorProto};

pub use self::{
    file::read,
    node::{Node, node, with_int, with_ints},
    tensor::{Constant, IntType, UINT8, float_constant},
};
use crate::{Error, Result};

pub struct Graph {
    nodes: Vec<NodeProto>,
    /// The initializers, and the values of `Constant` nodes.
    constants: BTreeMap<String, TensorProto>,
    outputs: Vec<String>,
    /// For each value, the index of the node that makes it.
    producers: HashMap<String, usize>,
    /// For each value, the indices of the nodes that read it.
    readers: HashMap<String, Vec<usize>>,
}

impl Graph {
    /// Takes the nodes and the initializers out of `graph`, until [`Self::put_back`].
    pub fn take(graph: &mut GraphProto) -> Result<Self> {
        let initializers = graph.initializer.drain(..).map(|tensor| (tensor.name.clone(), tensor));
        let mut constants: BTreeMap<_, _> = initializers.collect();
        graph.input.retain(|input| !constants.contains_key(&input.name));
        let mut known: HashSet<_> = constants.keys().map(String::as_str).chain([""]).collect();
        known.extend(graph.input.iter().map(|input| &input.name[..]));
        // With this order checked, no search for a value's source can loop.
        for node in &graph.node {
            if let Some(input) = node.input.iter().find(|input| !known.contains(&input[..])) {
                return Err(Error::malformed(input, "a value that is made before its use", "none"));
            }
            let mut outputs = node.output.iter().filter(|output| !output.is_empty());
            if let Some(output) = outputs.find(|output| !known.insert(output)) {
                return Err(Error::malformed(output, "one value of this name", "two"));
            }
        }
        for node in graph.node.iter().filter(|node| node.is("Constant")) {
            if let Some(value) = node.attribute("value").and_then(|value| value.t.as_ref()) {
                let name = node.output(0).to_owned();
                constants.insert(name.clone(), TensorProto { name, ..value.clone() });
            }
        }
        let (nodes, outputs) = (std::mem::take(&mut graph.node), graph.output.iter());
        let outputs = outputs.map(|output| output.name.clone()).collect();
        let (producers, readers) = Default::default();
        let mut graph = Self { nodes, constants, outputs, producers, readers };
        graph.prune();
        Ok(graph)
    }

    pub fn put_back(mut self, graph: &mut GraphProto) {
        let is_used =
            |name: &String| self.readers.contains_key(name) || self.outputs.contains(name);
        self.constants.retain(|name, _| is_used(name) && !self.producers.contains_key(name));
        graph.value_info.retain(|value| self.producers.contains_key(&value.name));
        (graph.node, graph.initializer) = (self.nodes, self.constants.into_values().collect());
    }

    /// Offers each node to `rule`, which may give the nodes that take its place. The rule sees the
    /// graph as it was. Nodes whose outputs are then unused are dropped.
    pub fn rewrite(
        &mut self,
        mut rule: impl FnMut(&Self, &NodeProto) -> Result<Option<Vec<NodeProto>>>,
    ) -> Result<()> {
        let mut nodes = Vec::new();
        for node in &self.nodes {
            nodes.extend(rule(self, node)?.unwrap_or_else(|| vec![node.clone()]));
        }
        self.nodes = nodes;
        self.prune();
        Ok(())
    }

    fn prune(&mut self) {
        let mut used: HashSet<_> = self.outputs.iter().cloned().collect();
        for node in std::mem::take(&mut self.nodes).into_iter().rev() {
            if node.output.iter().any(|output| used.contains(output)) {
                used.extend(node.reads().into_iter().map(String::from));
                self.nodes.push(node);
            }
        }
        self.nodes.reverse();
        (self.producers, self.readers) = Default::default();
        for (index, node) in self.nodes.iter().enumerate() {
            let outputs = node.output.iter().filter(|output| !output.is_empty());
            self.producers.extend(outputs.map(|output| (output.clone(), index)));
            for name in node.reads() {
                self.readers.entry(name.into()).or_default().push(index);
            }
        }
    }

    pub fn nodes(&self) -> &[NodeProto] {
        &self.nodes
    }

    pub fn add_constant(&mut self, tensor: TensorProto) {
        self.constants.insert(tensor.name.clone(), tensor);
    }

    /// The value that `name` is a copy of.
    pub fn original<'a>(&'a self, mut name: &'a str) -> &'a str {
        while let Some(copy) = self.producer(name).filter(|node| node.is("Identity")) {
            name = copy.input(0);
        }
        name
    }

    pub fn producer(&self, name: &str) -> Option<&NodeProto> {
        self.producers.get(name).map(|&index| &self.nodes[index])
    }

    /// The node that makes a value, if it is this operator.
    pub fn made_by(&self, name: &str, operator: &str) -> Option<&NodeProto> {
        self.producer(self.original(name)).filter(|node| node.is(operator))
    }

    /// The node that reads a value, if nothing else needs it.
    pub fn only_reader(&self, name: &str) -> Option<&NodeProto> {
        let [index] = self.readers.get(name)?[..] else { return None };
        self.outputs.iter().all(|output| output != name).then(|| &self.nodes[index])
    }

    pub fn constant(&self, name: &str) -> Option<&TensorProto> {
        self.constants.get(self.original(name))
    }

    /// The value of a constant that is one float, and cannot add axes to a tensor.
    pub fn scalar(&self, name: &str) -> Option<f32> {
        let tensor = self.constant(name).filter(|tensor| matches!(tensor.dims[..], [] | [1]))?;
        tensor.floats().ok()?.pop()
    }
}
