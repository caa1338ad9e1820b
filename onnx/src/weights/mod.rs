//! Finding a graph's weights, and turning them into the tensors of a checkpoint.

mod quantized;
mod read;

use burn::tensor::{DType, TensorData};
use burn_cubequant::Stored;
use onnx_ir::{NodeProto, TensorProto};

use self::quantized::Quantized;
pub use self::read::{dequantize_linear, linear_qparams, output_type};
use crate::{
    Error, Result,
    graph::{Constant, Graph, Node},
};

/// Where a weight's values come from. It does not hold them, so it is cheap to find.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    origin: Origin<'a>,
    is_transposed: bool,
}

#[derive(Clone, Copy)]
enum Origin<'a> {
    Floats(&'a TensorProto),
    /// A `DequantizeLinear`, and the constant behind it.
    Dequantized(&'a NodeProto, &'a TensorProto),
    MatMulNBits(&'a NodeProto),
    GatherBlockQuantized(&'a NodeProto),
}

/// A weight as a matrix.
pub struct Matrix {
    pub shape: [usize; 2],
    /// The type of its values.
    pub dtype: DType,
    pub stored: Stored,
}

impl<'a> Source<'a> {
    /// The weight that a value is, if it is one.
    pub fn of(graph: &'a Graph, name: &str) -> Option<Self> {
        let origin = if let Some(tensor) = graph.constant(name) {
            tensor.float_type().filter(|_| tensor.elements() > 0).map(|_| Origin::Floats(tensor))?
        } else if let Some(node) = graph.made_by(name, "DequantizeLinear") {
            let quantize = graph.made_by(node.input(0), "QuantizeLinear");
            let tensor = graph.constant(quantize.unwrap_or(node).input(0))?;
            (tensor.elements() > 0).then_some(Origin::Dequantized(node, tensor))?
        } else {
            let node = graph.made_by(name, "Transpose")?;
            let swaps = node.attribute("perm").is_none_or(|perm| perm.ints == [1, 0]);
            return Self::matrix(graph, node.input(0)).filter(|_| swaps).map(Self::transposed);
        };
        Some(Self { origin, is_transposed: false })
    }

    /// The same, if it has two axes.
    pub fn matrix(graph: &'a Graph, name: &str) -> Option<Self> {
        Self::of(graph, name).filter(|source| source.dims().is_some_and(|dims| dims.len() == 2))
    }

    /// The weight inside one of onnxruntime's operators, with a row for each output or index.
    pub fn inside(node: &'a NodeProto) -> Self {
        let origin = match node.is("MatMulNBits") {
            true => Origin::MatMulNBits(node),
            false => Origin::GatherBlockQuantized(node),
        };
        Self { origin, is_transposed: false }
    }

    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    pub fn is_quantized(self) -> bool {
        !matches!(self.origin, Origin::Floats(_))
    }

    /// The shape of the constant, unless that has several codes in each element.
    pub fn dims(self) -> Option<Vec<usize>> {
        match self.origin {
            Origin::Floats(tensor) | Origin::Dequantized(_, tensor) => Some(tensor.shape()),
            _ => None,
        }
    }

    /// Equal for the uses of one weight.
    pub fn key(self, graph: &Graph) -> String {
        let operands = |node: &NodeProto, indices: &[usize]| {
            let names: Vec<_> = indices.iter().map(|&at| graph.original(node.input(at))).collect();
            let settings = node.attribute.iter().map(|setting| (&setting.name, setting.i));
            format!("{names:?} {:?}", Vec::from_iter(settings))
        };
        let origin = match self.origin {
            Origin::Floats(tensor) => format!("{:?}", tensor.name),
            Origin::Dequantized(node, _) => operands(node, &[0, 1, 2]),
            Origin::MatMulNBits(node) => operands(node, &[1, 2, 3]),
            Origin::GatherBlockQuantized(node) => operands(node, &[0, 2, 3]),
        };
        format!("{origin} {}", self.is_transposed)
    }

    pub fn read(self, graph: &Graph) -> Result<Matrix> {
        let (node, quantized): (_, Quantized) = match self.origin {
            Origin::Floats(tensor) => {
                let data = tensor.data()?;
                let data = if self.is_transposed { transposed(&data) } else { data };
                let (shape, dtype) = ([data.shape()[0], data.shape()[1]], data.dtype());
                return Ok(Matrix { shape, dtype, stored: Stored::Plain(data) });
            }
            Origin::Dequantized(node, _) => (node, dequantize_linear(graph, node)?),
            Origin::MatMulNBits(node) => (node, read::matmul_nbits(graph, node)?),
            Origin::GatherBlockQuantized(node) => {
                (node, read::gather_block_quantized(graph, node)?)
            }
        };
        let quantized = if self.is_transposed { quantized.transposed() } else { quantized };
        let reason = "its blocks run along an inner axis of a tensor with over two";
        let matrix = quantized.into_matrix().ok_or_else(|| Error::unsupported(node, reason))?;
        let (shape, dtype) = ([matrix.shape[0], matrix.shape[1]], matrix.dtype);
        let packed = matrix.pack().map_err(|error| Error::unsupported(node, error))?;
        Ok(Matrix { shape, dtype, stored: Stored::Packed(packed) })
    }
}

/// Swaps the axes of a matrix.
pub fn transposed(data: &TensorData) -> TensorData {
    let ([rows, cols], size) = ([data.shape()[0], data.shape()[1]], data.dtype().size());
    let (bytes, mut swapped) = (data.as_bytes(), Vec::with_capacity(data.as_bytes().len()));
    for col in 0..cols {
        for row in 0..rows {
            swapped.extend_from_slice(&bytes[(row * cols + col) * size..][..size]);
        }
    }
    TensorData::from_bytes_vec(swapped, [cols, rows], data.dtype())
}
