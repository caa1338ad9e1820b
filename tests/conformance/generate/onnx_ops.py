"""Run single ONNX operators in onnxruntime."""

import ctypes

import numpy as np
import onnxruntime as ort
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from .cases import Array, Json
from .inputs import IntType


def onnx_model(
    nodes: list[NodeProto], x: Array, outputs: list[str], **constants: Array
) -> ModelProto:
    """Wrap nodes in an opset 21 model whose only input is `x`."""
    graph = helper.make_graph(
        nodes,
        "case",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def ort_session(model: ModelProto) -> ort.InferenceSession:
    """Load a model with optimisations off, so that each operator runs as written."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def qdq_model(x: Array, scale: Array, zero: Array, kind: IntType, **layout: int) -> ModelProto:
    """Build a model that quantizes and dequantizes."""
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"], **layout),
        helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"], **layout),
        helper.make_node("Cast", ["q"], ["codes"], to=TensorProto.INT32),
    ]
    return onnx_model(nodes, x, ["codes", "y"], scale=scale, zero=zero.astype(kind.dtype))


def ort_qdq(x: Array, scale: Array, zero: Array, kind: IntType, **layout: int) -> Json:
    """Run QuantizeLinear and DequantizeLinear."""
    codes, y = ort_session(qdq_model(x, scale, zero, kind, **layout)).run(None, {"x": x})
    return {"codes": codes, "y": y}


def ort_dynamic(x: Array) -> Json:
    """Run DynamicQuantizeLinear and DequantizeLinear."""
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"]),
    ]
    model = onnx_model(nodes, x, ["q", "scale", "zero", "y"])
    q, scale, zero, y = ort_session(model).run(None, {"x": x})
    return {"codes": q.astype("i4"), "scale": scale, "zero_point": zero.astype("i4"), "y": y}


def ort_float8(x: Array, dtype: type, *, saturate: bool) -> Array:
    """Cast to float8, reading the bit patterns from memory since NumPy has no such type."""
    to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    node = helper.make_node("Cast", ["x"], ["q"], to=to, saturate=int(saturate))
    feed = {"x": ort.OrtValue.ortvalue_from_numpy(x)}
    session = ort_session(onnx_model([node], x, ["q"]))
    (value,) = session.run_with_ort_values(["q"], feed)
    return np.frombuffer(ctypes.string_at(value.data_ptr(), x.size), np.uint8).reshape(x.shape)
