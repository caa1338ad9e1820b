//! Reading the operands of each operator that defines a quantized tensor.

use onnx_ir::{NodeProto, TensorProto};

use super::quantized::Quantized;
use crate::{
    Error, Result,
    graph::{Constant, Graph, IntType, Node, UINT8},
};

fn required<'a>(graph: &'a Graph, node: &NodeProto, index: usize) -> Result<&'a TensorProto> {
    let name = node.input(index);
    let reason = || format!("its input {index}, `{name}`, is not a constant");
    graph.constant(name).ok_or_else(|| Error::unsupported(node, reason()))
}

fn optional<'a>(
    graph: &'a Graph,
    node: &NodeProto,
    index: usize,
) -> Result<Option<&'a TensorProto>> {
    (!node.input(index).is_empty()).then(|| required(graph, node, index)).transpose()
}

fn code_type(node: &NodeProto, data_type: i32) -> Result<IntType> {
    let reason = || format!("its codes have ONNX's type {data_type}, and only integers are read");
    IntType::of(data_type).ok_or_else(|| Error::unsupported(node, reason()))
}

fn size(node: &NodeProto, name: &str, default: i64) -> Result<usize> {
    let value = node.int(name, default);
    let size = i32::try_from(value).ok().filter(|&size| size > 0).map(|size| size as usize);
    size.ok_or_else(|| Error::malformed(&node.name, format!("a positive `{name}`"), value))
}

fn axis(node: &NodeProto, name: &str, rank: usize) -> Result<usize> {
    let (axis, rank) = (node.int(name, 1), rank as i64);
    match (-rank..rank).contains(&axis) {
        true => Ok(axis.rem_euclid(rank) as usize),
        false => Err(Error::malformed(&node.name, format!("`{name}` to be one of {rank}"), axis)),
    }
}

fn check_count(tensor: &TensorProto, count: usize) -> Result<()> {
    match tensor.elements() == count {
        true => Ok(()),
        false => Err(Error::malformed(&tensor.name, format!("{count} values"), tensor.elements())),
    }
}

fn as_floats(codes: Vec<i32>) -> Vec<f32> {
    codes.into_iter().map(|code| code as f32).collect()
}

/// Blocks that run along one axis.
fn groups(node: &NodeProto, shape: &[usize], axis: usize, default: i64) -> Result<Vec<usize>> {
    let mut block = vec![1; shape.len()];
    block[axis] = size(node, "block_size", default)?.min(shape[axis]);
    Ok(block)
}

/// Has no codes yet, and zero points of 0.
fn with_scales(
    shape: Vec<usize>,
    block: Vec<usize>,
    code_type: IntType,
    scales: &TensorProto,
) -> Result<Quantized> {
    let grid = shape.iter().zip(&block).map(|(size, block)| size.div_ceil(*block));
    check_count(scales, grid.fold(1, usize::saturating_mul))?;
    let (values, dtype) = (scales.floats()?, scales.data()?.dtype());
    if let Some(scale) = values.iter().find(|scale| !scale.is_finite()) {
        return Err(Error::malformed(&scales.name, "finite scales", scale));
    }
    let (codes, zero_points) = (Vec::new(), vec![0.0; values.len()]);
    Ok(Quantized { shape, block, code_type, codes, dtype, scales: values, zero_points })
}

/// The type of the codes that a `QuantizeLinear` makes.
pub fn output_type(graph: &Graph, node: &NodeProto) -> Result<IntType> {
    let declared = Some(node.int("output_dtype", 0) as i32).filter(|&declared| declared != 0);
    let of_zero_point = optional(graph, node, 2)?.map(|zero_point| zero_point.data_type);
    code_type(node, of_zero_point.or(declared).unwrap_or(UINT8))
}

/// The qparams of a `QuantizeLinear` or a `DequantizeLinear`.
pub fn linear_qparams(
    graph: &Graph,
    node: &NodeProto,
    shape: Vec<usize>,
    code_type: IntType,
) -> Result<Quantized> {
    let (scales, mut block) = (required(graph, node, 1)?, shape.clone());
    if node.int("output_dtype", 0) != 0 && node.is("DequantizeLinear") {
        return Err(Error::unsupported(node, "`output_dtype` is not read"));
    }
    if node.int("block_size", 0) != 0 {
        block = groups(node, &shape, axis(node, "axis", shape.len())?, 0)?;
    } else if scales.elements() != 1 {
        block[axis(node, "axis", shape.len())?] = 1;
    }
    let mut quantized = with_scales(shape, block, code_type, scales)?;
    if let Some(zero_points) = optional(graph, node, 2)? {
        let count = quantized.scales.len();
        quantized.zero_points = match as_floats(zero_points.ints()?) {
            // `MatMulInteger` may have one for all the scales.
            values if values.len() == 1 => values.repeat(count),
            values => check_count(zero_points, count).map(|()| values)?,
        };
    }
    Ok(quantized)
}

/// A `DequantizeLinear` of codes, or of the `QuantizeLinear` of floats that QAT exports.
pub fn dequantize_linear(graph: &Graph, node: &NodeProto) -> Result<Quantized> {
    let (shape, code_type, codes) = match graph.made_by(node.input(0), "QuantizeLinear") {
        Some(quantize) => {
            let (weight, code_type) =
                (required(graph, quantize, 0)?, output_type(graph, quantize)?);
            let (values, [low, high]) = (weight.floats()?, code_type.range());
            let qparams = linear_qparams(graph, quantize, weight.shape(), code_type)?;
            let code = |(value, block): (f32, usize)| {
                let rounded = (value / qparams.scales[block]).round_ties_even();
                ((rounded + qparams.zero_points[block]) as i32).clamp(low, high)
            };
            (
                weight.shape(),
                code_type,
                values.into_iter().zip(qparams.blocks()).map(code).collect(),
            )
        }
        None => {
            let codes = required(graph, node, 0)?;
            (codes.shape(), code_type(node, codes.data_type)?, codes.ints()?)
        }
    };
    Ok(Quantized { codes, ..linear_qparams(graph, node, shape, code_type)? })
}

/// Reads `rows` rows of `cols` codes each, where a row is padded to `padded` codes and then to a byte.
fn packed_rows(
    tensor: &TensorProto,
    code_type: IntType,
    [rows, cols]: [usize; 2],
    padded: usize,
) -> Result<Vec<i32>> {
    let row_bytes = (padded * usize::from(code_type.bits)).div_ceil(8);
    if tensor.data_type != UINT8 {
        return Err(Error::malformed(&tensor.name, "uint8", format!("type {}", tensor.data_type)));
    }
    check_count(tensor, rows.saturating_mul(row_bytes))?;
    let row = |bytes| code_type.unpack(bytes).into_iter().take(cols);
    Ok(tensor.bytes()?.chunks(row_bytes).flat_map(row).collect())
}

/// onnxruntime's own layout: a matrix of unsigned codes in bytes, with groups along its rows.
fn in_bytes(
    graph: &Graph,
    node: &NodeProto,
    mut quantized: Quantized,
    codes: &TensorProto,
    padded: usize,
) -> Result<Quantized> {
    let ([rows, cols], code_type) = ([quantized.shape[0], quantized.shape[1]], quantized.code_type);
    let groups = cols.div_ceil(quantized.block[1]);
    quantized.codes = packed_rows(codes, code_type, [rows, cols], padded)?;
    quantized.zero_points = match optional(graph, node, 3)? {
        None => vec![f32::from(1u8 << (code_type.bits - 1)); rows * groups],
        Some(floats) if floats.float_type().is_some() => {
            check_count(floats, rows * groups).and_then(|()| floats.floats())?
        }
        Some(packed) => as_floats(packed_rows(packed, code_type, [rows, groups], groups)?),
    };
    Ok(quantized)
}

fn unsigned_bits(node: &NodeProto) -> Result<IntType> {
    match node.int("bits", 4) {
        bits @ (2 | 4 | 8) => Ok(IntType { bits: bits as u8, is_signed: false }),
        bits => Err(Error::unsupported(node, format!("it has {bits} bits, and not 2, 4 or 8"))),
    }
}

/// The shape of a `MatMulNBits`'s weight, with its outputs first.
pub fn nbits_shape(node: &NodeProto) -> Result<Vec<usize>> {
    Ok(vec![size(node, "N", 0)?, size(node, "K", 0)?])
}

pub fn matmul_nbits(graph: &Graph, node: &NodeProto) -> Result<Quantized> {
    if !node.input(4).is_empty() {
        return Err(Error::unsupported(node, "its groups are reordered by `g_idx`"));
    }
    if node.int("weight_prepacked", 0) != 0 {
        return Err(Error::unsupported(node, "its weight is prepacked for one device"));
    }
    let shape = nbits_shape(node)?;
    let padded = shape[1].next_multiple_of(size(node, "block_size", 0)?);
    let (block, scales) = (groups(node, &shape, 1, 0)?, required(graph, node, 2)?);
    let quantized = with_scales(shape, block, unsigned_bits(node)?, scales)?;
    in_bytes(graph, node, quantized, required(graph, node, 1)?, padded)
}

pub fn gather_block_quantized(graph: &Graph, node: &NodeProto) -> Result<Quantized> {
    let (codes, scales) = (required(graph, node, 0)?, required(graph, node, 2)?);
    let (mut shape, axis) = (codes.shape(), axis(node, "quantize_axis", 2)?);
    let is_in_bytes = codes.data_type == UINT8;
    let is_table = shape.len() == 2 && codes.elements() > 0 && node.int("gather_axis", 0) % 2 == 0;
    if !is_table || (is_in_bytes && axis != 1) {
        return Err(Error::unsupported(node, "it does not look up the rows of a matrix"));
    }
    let code_type = code_type(node, codes.data_type)?;
    let values = codes.ints()?;
    if is_in_bytes {
        let code_type = unsigned_bits(node)?;
        shape[1] *= usize::from(8 / code_type.bits);
        let (block, cols) = (groups(node, &shape, axis, 128)?, shape[1]);
        return in_bytes(graph, node, with_scales(shape, block, code_type, scales)?, codes, cols);
    }
    let block = groups(node, &shape, axis, 128)?;
    let mut quantized =
        Quantized { codes: values, ..with_scales(shape, block, code_type, scales)? };
    if let Some(zero_points) = optional(graph, node, 3)? {
        check_count(zero_points, quantized.scales.len())?;
        quantized.zero_points = as_floats(zero_points.ints()?);
    }
    Ok(quantized)
}
