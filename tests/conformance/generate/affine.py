"""The affine family: integer quantization as ONNX defines it."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from .cases import F32, Array, Json, Shape, Suite, oracle
from .inputs import (
    INT4,
    INT8,
    INT16,
    RANGE_KINDS,
    UINT4,
    UINT8,
    UINT16,
    IntType,
    random_shape,
    sample,
    spread,
    with_dim,
    with_neighbours,
)
from .onnx_ops import ort_dynamic, ort_qdq

X_KINDS = ("random", "tie", "ulp_below_tie", "ulp_above_tie", "extreme")
# The share of ties placed at the ends of the range.
EDGE_SHARE = 0.15


def affine_layouts(rng: Generator) -> Iterator[tuple[str, Shape, Shape, Json]]:
    """Yield (label, tensor shape, scale shape, ONNX attributes)."""
    for rank in range(1, 5):
        yield f"tensor_r{rank}", random_shape(rng, rank), (), {}
    for rank, axis in ((1, 0), (2, 0), (2, 1), (3, 0), (3, 1), (3, -1), (4, 0), (4, 1), (4, 2)):
        shape = random_shape(rng, rank)
        yield f"axis{axis}_r{rank}", shape, (shape[axis],), {"axis": axis}
    for rank, axis, block, ragged in (
        (1, 0, 32, True),
        (2, 1, 32, False),
        (2, 1, 16, True),
        (2, 0, 8, False),
        (2, 0, 4, True),
        (3, 1, 3, True),
        (4, -1, 2, False),
    ):
        size = block * int(rng.integers(2, 5)) + (int(rng.integers(1, block)) if ragged else 0)
        shape = with_dim(random_shape(rng, rank), axis, size)
        label = f"block{block}_axis{axis}_r{rank}" + "_ragged" * ragged
        scales = with_dim(shape, axis, math.ceil(size / block))
        yield label, shape, scales, {"axis": axis, "block_size": block}


def affine_input(rng: Generator, kind: IntType, scale: Array, zero: Array) -> Json:
    """Draw ties, their neighbours, ordinary and extreme values, given per-element parameters."""
    shape, step = scale.shape, scale.astype(np.float64)
    level = rng.integers(kind.qmin - 1, kind.qmax + 1, shape)
    edge = rng.choice([kind.qmin - 1, kind.qmin, kind.qmax - 1, kind.qmax], shape)
    tie = ((np.where(rng.random(shape) < EDGE_SHARE, edge, level) - zero + 0.5) * step).astype(F32)
    margin = (kind.qmax - kind.qmin) / 8
    ordinary = (rng.uniform(kind.qmin - margin, kind.qmax + margin, shape) - zero) * step
    choices = [ordinary, tie, np.nextafter(tie, F32(-np.inf)), np.nextafter(tie, F32(np.inf))]
    x_kind = rng.choice(4, shape, p=[0.4, 0.2, 0.2, 0.2])
    x = np.choose(x_kind, choices).astype(F32)
    extremes = [np.inf, -np.inf, 3e38, -3e38, 1e10, -1e10, 0.0, -0.0]
    places = rng.choice(x.size, len(extremes), replace=False)
    x.flat[places], x_kind.flat[places] = extremes, X_KINDS.index("extreme")
    return {"x": x, "x_kind": x_kind.astype(np.uint8)}


def quantize_linear(suite: Suite, rng: Generator) -> None:
    """Add cases with given scales, for each integer type and layout."""
    source = oracle("onnxruntime", "QuantizeLinear, DequantizeLinear (opset 21)")
    for kind in (INT8, UINT8, INT16, UINT16, INT4, UINT4):
        for index, (label, shape, scales, layout) in enumerate(affine_layouts(rng)):
            # Ties are exactly representable with the first two mantissas, rounded with the third.
            short, full = 1 + rng.integers(1, 64, scales) / 64, rng.uniform(1, 2, scales)
            turn = (np.arange(math.prod(scales)).reshape(scales) + index) % 3
            mantissa = np.choose(turn, [np.ones(scales), short, full])
            scale = np.asarray(mantissa * 2.0 ** rng.integers(-10, 3, scales), F32)
            zero = np.asarray(rng.integers(kind.qmin, kind.qmax + 1, scales), np.int32)
            if index % 4 == 0 and kind.qmin < 0:
                zero = np.zeros_like(zero)
            axis, block = layout.get("axis"), layout.get("block_size")
            data = affine_input(rng, kind, *(spread(p, shape, axis, block) for p in (scale, zero)))
            suite.add(
                f"affine/quantize_linear/{kind.name}_{label}",
                source,
                {**kind.params, "axis": axis, "block_size": block, "x_kinds": X_KINDS},
                {**data, "scale": scale, "zero_point": zero},
                ort_qdq(data["x"], scale, zero, kind, **layout),
            )


def dynamic(suite: Suite, rng: Generator) -> None:
    """Add cases whose scale and zero point come from the input."""
    inputs = {
        name: sample(rng, name, random_shape(rng, i % 4 + 1))
        for i, name in enumerate((*RANGE_KINDS, "heavy_tailed"))
    }
    low = int(rng.integers(-200, -50))
    for name, start in (("ties", low), ("zero_point_tie", low + 0.5)):
        ties = with_neighbours(rng.integers(low + 1, low + 254, random_shape(rng, 1)) + 0.5)
        inputs[name] = np.append(ties, [start, start + 255]).astype(F32) / 8
    source = oracle("onnxruntime", "DynamicQuantizeLinear, DequantizeLinear (opset 21)")
    for name, x in inputs.items():
        suite.add(f"affine/dynamic/{name}", source, UINT8.params, {"x": x}, ort_dynamic(x))


def add_cases(suite: Suite, rng: Generator) -> None:
    """Add the whole family."""
    quantize_linear(suite, rng)
    dynamic(suite, rng)
