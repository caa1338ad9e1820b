#!/usr/bin/env python3
"""Writes small ONNX files, and onnxruntime's outputs for them: graphs.py FOLDER.

Every graph takes `IDS` and gives floats of three axes. `NAME.txt` has their shape and values.
In `refused/`, it has what the import's error must say instead.
"""

import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import (
    DefaultWeightOnlyQuantConfig,
    MatMulNBitsQuantizer,
)

IDS = np.array([[3, 49, 0, -2, 17], [8, 8, 21, -50, 30]])
ROWS, WIDTH = 50, 64
MICROSOFT = "com.microsoft"

type_of = helper.tensor_dtype_to_np_dtype
Operand = str | NDArray[Any]


class Graph:
    """A graph under construction, with its own random numbers."""

    def __init__(self) -> None:
        """Start with no nodes."""
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.random = np.random.default_rng(0)

    def floats(self, *shape: int) -> NDArray[np.float32]:
        """Give random values."""
        return (self.random.normal(size=shape) / 4).astype(np.float32)

    def bytes(self, *shape: int) -> NDArray[np.uint8]:
        """Give random codes."""
        return self.random.integers(256, size=shape, dtype=np.uint8)

    def name(self, operand: Operand) -> str:
        """Give an operand's name. An array becomes an initializer."""
        if isinstance(operand, str):
            return operand
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(operand, name))
        return name

    def add(self, operator: str, *operands: Operand, **attributes: object) -> str:
        """Add a node, and give its output."""
        name, inputs = f"/block.{len(self.nodes)}/{operator}", [self.name(x) for x in operands]
        self.nodes.append(helper.make_node(operator, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def embed(self, width: int = WIDTH) -> str:
        """Look the ids up in a new table."""
        return self.add("Gather", self.floats(ROWS, width), "ids")

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        """Add a matmul and a bias."""
        product = self.add("MatMul", x, self.floats(inputs, outputs))
        return self.add("Add", self.floats(outputs), product)

    def model(self, output: str) -> onnx.ModelProto:
        """Finish the graph."""
        ids = helper.make_tensor_value_info("ids", TensorProto.INT64, ["batch", "length"])
        result = helper.make_tensor_value_info(output, TensorProto.FLOAT, [None] * 3)
        graph = helper.make_graph(self.nodes, "graph", [ids], [result], self.constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def scalar(value: float) -> NDArray[np.float32]:
    """Give a float with no axes."""
    return np.array(value, np.float32)


def norm_and_gelu(g: Graph, *, axis: int, root: float) -> str:
    """Spell out a layer norm, a layer and a GELU. Other constants make them something else."""
    x, axes = g.embed(), g.name(np.array([axis]))
    centered = g.add("Sub", x, g.add("ReduceMean", x, axes))
    variance = g.add("ReduceMean", g.add("Pow", centered, scalar(2)), axes)
    x = g.add("Div", centered, g.add("Sqrt", g.add("Add", variance, scalar(1e-2))))
    x = g.linear(g.add("Add", g.add("Mul", x, g.floats(WIDTH)), g.floats(WIDTH)), WIDTH, 96)
    gate = g.add("Add", g.add("Erf", g.add("Div", x, scalar(root))), scalar(1))
    return g.add("Mul", g.add("Mul", x, gate), scalar(0.5))


def encoder(g: Graph) -> str:
    """Build a transformer's feed-forward block."""
    return g.linear(norm_and_gelu(g, axis=-1, root=2**0.5), 96, 24)


def lookalikes(g: Graph) -> str:
    """Build what must not be fused: near misses, a product with two readers, a 2-D bias."""
    product = g.add("MatMul", norm_and_gelu(g, axis=1, root=1.3), g.floats(96, 8))
    x = g.add("Flatten", g.add("Mul", g.add("Add", product, g.floats(8)), product))
    x = g.add("Gemm", x, g.floats(40, 12), g.floats(2, 12))
    return g.add("Reshape", x, np.array([2, 3, 4]))


def tied(g: Graph) -> str:
    """Build a layer that runs twice, and a head that shares the table."""
    table, weight = g.name(g.floats(ROWS, WIDTH)), g.name(g.floats(WIDTH, WIDTH))
    first = g.add("Gather", g.add("Gather", "ids", np.array(0)), np.array(0))
    x = g.add("Add", g.add("Gather", table, "ids"), g.add("Gather", table, first))
    for _ in range(2):
        x = g.add("Add", g.add("MatMul", x, g.add("Identity", weight)), g.floats(WIDTH))
    head = g.add("MatMul", x, g.add("Transpose", table, perm=[1, 0]))
    return g.add("Add", head, g.floats(ROWS))


def recurrent(g: Graph) -> str:
    """Build an LSTM, whose square weights are in burn-onnx's own fields."""
    weights = g.floats(1, 32, 8), g.floats(1, 32, 8), g.floats(1, 64)
    return g.add("Squeeze", g.add("LSTM", g.embed(8), *weights, hidden_size=8), np.array([1]))


def convolutions(g: Graph) -> str:
    """Build a convolution with a ReLU, which static quantization leaves to the clamp, and Gemms."""
    x = g.add("Reshape", g.embed(), np.array([2, 5, 8, 8]))
    x = g.add("Relu", g.add("Conv", x, g.floats(6, 5, 3, 3), g.floats(6), kernel_shape=[3, 3]))
    x = g.add("Gemm", g.add("Flatten", x), g.floats(40, 216), g.floats(40), transB=1)
    x = g.add("Gemm", x, g.floats(40, 12), g.floats(12))
    return g.add("Reshape", x, np.array([2, 3, 4]))


def odd_qdq(g: Graph) -> str:
    """Build a transposed convolution with scales on axis 1, a scaled Gemm, and signed scales."""
    x = g.add("Reshape", g.embed(), np.array([2, 5, 8, 8]))
    kernel = g.add("DequantizeLinear", g.bytes(5, 3, 2, 2), g.floats(3) / 50, g.bytes(3), axis=1)
    x = g.add("Flatten", g.add("ConvTranspose", x, kernel))
    scales = np.array([0.01, 0, -0.02, 0.005], np.float32)
    weight = g.add("DequantizeLinear", g.bytes(243, 4).view(np.int8), scales, axis=1)
    return g.add("Reshape", g.add("Gemm", x, weight, alpha=0.5), np.array([2, 2, 2]))


def nbits(g: Graph, x: str, shape: tuple[int, int], bits: int, *rest: Operand) -> str:
    """Add a `MatMulNBits` of random codes, in groups of 16."""
    (outputs, inputs), groups = shape, -(-shape[1] // 16)
    operands = g.bytes(outputs, groups, 2 * bits), g.floats(outputs, groups) / 2**bits, *rest
    sizes = {"K": inputs, "N": outputs, "bits": bits, "block_size": 16}
    return g.add("MatMulNBits", x, *operands, domain=MICROSOFT, **sizes)


def odd_nbits(g: Graph) -> str:
    """Build a table in bytes, ragged groups, 2 and 8 bits, float zero points and a bias."""
    operands = g.bytes(ROWS, 24), "ids", g.floats(ROWS, 3), g.bytes(ROWS, 2)
    x = g.add("GatherBlockQuantized", *operands, domain=MICROSOFT, block_size=16, bits=4)
    x = nbits(g, x, (40, 48), 8)
    x = nbits(g, x, (35, 40), 4, g.bytes(35, 2), "", g.floats(35))
    return nbits(g, nbits(g, x, (32, 35), 4, g.floats(32, 3) + 8), (7, 32), 2, g.bytes(7, 1))


def half(g: Graph) -> str:
    """Build a table and a layer of 4 bits that compute in `f16`."""

    def halves(*shape: int) -> NDArray[np.float16]:
        return (g.floats(*shape) / 4).astype(np.float16)

    sizes = {"domain": MICROSOFT, "block_size": 32, "bits": 4}
    x = g.add("GatherBlockQuantized", g.bytes(ROWS, 32), "ids", halves(ROWS, 2), **sizes)
    x = g.add("MatMulNBits", x, g.bytes(8, 2, 16), halves(8, 2), K=WIDTH, N=8, **sizes)
    x = g.add("Mul", g.add("Add", x, halves(8)), halves(8))
    return g.add("Cast", x, to=TensorProto.FLOAT)


def dynamic_fused(g: Graph) -> str:
    """Build the node that onnxruntime's optimizer makes of a dynamic matmul."""
    operands = g.bytes(WIDTH, 9), abs(g.floats(9)) / 50, g.bytes(9), g.floats(9)
    return g.add("DynamicQuantizeMatMul", g.embed(), *operands, domain=MICROSOFT)


def attention(g: Graph) -> str:
    """Build a product of two activations."""
    x = g.embed()
    return g.add("MatMul", g.linear(x, WIDTH, WIDTH), g.add("Transpose", x, perm=[0, 2, 1]))


def build(body: Callable[[Graph], str]) -> onnx.ModelProto:
    """Give the model that a function builds."""
    graph = Graph()
    return graph.model(body(graph))


class Batches:
    """Calibration data. Other ids than `IDS` make some activations clip."""

    def __init__(self) -> None:
        """Hold one batch."""
        self.left = [{"ids": IDS // 2}]

    def get_next(self) -> dict[str, NDArray[Any]] | None:
        """Give the next batch."""
        return self.left.pop() if self.left else None


def in_blocks(model: onnx.ModelProto, **settings: object) -> onnx.ModelProto:
    """Quantize the weights in groups of 32."""
    config = DefaultWeightOnlyQuantConfig(block_size=32, **settings)
    quantizer = MatMulNBitsQuantizer(model, algo_config=config)
    quantizer.process()
    quantizer.model.topological_sort()
    return quantizer.model.model


def write_runnable(folder: Path) -> None:
    """Write the graphs that must run, and their outputs."""
    floats = lookalikes, tied, recurrent, convolutions
    for body in (*floats, odd_qdq, odd_nbits, half, dynamic_fused):
        onnx.save(build(body), folder / f"{body.__name__}.onnx")
    external = {"save_as_external_data": True, "location": "encoder.data", "size_threshold": 256}
    (folder / "encoder.data").unlink(missing_ok=True)
    onnx.save(build(encoder), folder / "encoder.onnx", **external)

    unsigned, dynamic = quantization.QuantType.QUInt8, quantization.quantize_dynamic
    dynamic(build(encoder), folder / "dynamic.onnx", per_channel=True)
    dynamic(build(convolutions), folder / "dynamic_conv.onnx", weight_type=unsigned)
    both = {"MatMulConstBOnly": False}
    dynamic(build(attention), folder / "dynamic_both.onnx", extra_options=both)

    static, pairs = quantization.quantize_static, {"AddQDQPairToWeight": True}
    static(build(convolutions), folder / "qdq.onnx", Batches(), per_channel=True)
    types = {"weight_type": unsigned, "activation_type": unsigned}
    static(build(attention), folder / "qdq_qat.onnx", Batches(), extra_options=pairs, **types)

    tables = {"op_types_to_quantize": ("MatMul", "Gather")}
    for name, settings in {
        "nbits": {"is_symmetric": False, **tables},
        "nbits_symmetric": {"is_symmetric": True, **tables},
        "qdq_blocks": {"is_symmetric": True, "quant_format": quantization.QuantFormat.QDQ},
    }.items():
        onnx.save(in_blocks(build(encoder), **settings), folder / f"{name}.onnx")

    options = onnxruntime.SessionOptions()
    # Its fused kernels round in ways of their own.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for path in folder.glob("*.onnx"):
        [output] = onnxruntime.InferenceSession(path, options).run(None, {"ids": IDS})
        path.with_suffix(".txt").write_text(" ".join(map(str, [*output.shape, *output.flat])))


def nested(g: Graph) -> str:
    """Build an `If` around a quantized matmul."""
    output = nbits(g, g.embed(), (8, WIDTH), 4)
    result = helper.make_tensor_value_info(output, TensorProto.FLOAT, [None] * 3)
    branch = helper.make_graph([g.nodes.pop()], "branch", [], [result])
    return g.add("If", np.array(1, bool), then_branch=branch, else_branch=branch)


def write_refused(folder: Path) -> None:
    """Write the graphs that must be refused, and the words that say why."""

    def times(g: Graph, codes: NDArray[Any], scales: NDArray[Any]) -> str:
        return g.add("MatMul", g.embed(), g.add("DequantizeLinear", codes, scales))

    codes = np.ones((WIDTH, 4), np.int8)
    small_floats = codes.astype(type_of(TensorProto.FLOAT8E4M3FN))
    bodies: dict[str, Callable[[Graph], str]] = {
        "MatMulNBits node `/block.1/MatMulNBits`: its groups are reordered": lambda g: nbits(
            g, g.embed(), (8, WIDTH), 4, "", np.zeros(WIDTH, np.int32)
        ),
        "MatMulNBits node `/block.1/MatMulNBits`: it is inside an `If`": nested,
        "FastGelu node `/block.1/FastGelu`": lambda g: g.add(
            "FastGelu", g.embed(), domain=MICROSOFT
        ),
        "MatMulInteger node `/block.0/MatMulInteger`": lambda g: g.add(
            "MatMulInteger", "ids", codes
        ),
        "its codes have ONNX's type 17": lambda g: times(g, small_floats, scalar(1)),
        "`c2` is malformed: expected 4 values, found 3": lambda g: times(g, codes, g.floats(3)),
        "expected finite scales, found NaN": lambda g: times(g, codes, scalar(np.nan)),
        "64 inputs for `block_1_matmul`": lambda g: g.linear(g.embed(8), WIDTH, 4),
        "MaxRoiPool": lambda g: g.add("MaxRoiPool", g.embed(), g.floats(1, 5)),
    }
    files = {words: build(body).SerializeToString() for words, body in bodies.items()}
    files["expected an ONNX model"] = build(encoder).SerializeToString()[:1000]
    for index, (words, data) in enumerate(files.items()):
        (folder / f"{index}.onnx").write_bytes(data)
        (folder / f"{index}.txt").write_text(words)
    path, form = folder / "qoperator.onnx", quantization.QuantFormat.QOperator
    quantization.quantize_static(build(encoder), path, Batches(), quant_format=form)
    path.with_suffix(".txt").write_text("the QOperator format is not read")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    output_folder = Path(sys.argv[1])
    (output_folder / "refused").mkdir(parents=True, exist_ok=True)
    write_runnable(output_folder)
    write_refused(output_folder / "refused")
