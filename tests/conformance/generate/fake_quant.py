"""The fake_quant family: PyTorch's fake quantization and its gradients."""

import math
from itertools import product

import numpy as np
import torch
from numpy.random import Generator

from .cases import F32, Json, Suite, cross_check, oracle
from .inputs import INT4, INT8, INT8_NARROW, UINT4, UINT8, IntType, random_shape, spread
from .onnx_ops import ort_qdq

# The share of values placed at the ends of the range, where the gradient mask changes.
EDGE_SHARE = 0.2
# These ranks use LSQ's gradient factor and the others use 1, so that both are covered.
LSQ_RANKS = (3, 4)


def torch_fake_quant(
    inputs: Json, kind: IntType, axis: int | None, grad_factor: float | None
) -> tuple[str, Json]:
    """Run forward and backward. A `grad_factor` selects the learnable operator."""
    x, scale, zero = (torch.tensor(inputs[role]) for role in ("x", "scale", "zero_point"))
    scope = "tensor" if axis is None else "channel"
    args: list[float] = [kind.qmin, kind.qmax] if axis is None else [axis, kind.qmin, kind.qmax]
    function, leaves = f"fake_quantize_per_{scope}_affine", {"grad_x": x}
    if grad_factor is not None:
        function = f"_fake_quantize_learnable_per_{scope}_affine"
        leaves |= {"grad_scale": scale, "grad_zero_point": zero}
        args.append(grad_factor)
    for leaf in leaves.values():
        leaf.requires_grad_()
    y = getattr(torch, function)(x, scale, zero, *args)
    y.backward(torch.tensor(inputs["grad_y"]))
    return f"torch.{function}", {"y": y.detach(), **{k: v.grad for k, v in leaves.items()}}


def add_cases(suite: Suite, rng: Generator) -> None:
    """Add fixed and learnable cases for each integer type and layout."""
    layouts = ((1, None), (3, None), (2, 0), (2, 1), (3, 2), (4, 1))
    for kind, (rank, axis) in product((INT8, UINT8, INT8_NARROW, INT4, UINT4), layouts):
        shape = random_shape(rng, rank)
        count = 1 if axis is None else shape[axis]
        scale = (10 ** rng.uniform(-2.5, 0.5, count)).astype(F32)
        # The learnable per-tensor backward pass is off by one for a negative zero point.
        zero = rng.integers(0 if axis is None else kind.qmin, kind.qmax + 1, count, np.int32)
        if kind is INT8_NARROW:
            zero[:] = 0
        margin = (kind.qmax - kind.qmin) // 8 + 1
        level = rng.integers(kind.qmin - margin, kind.qmax + margin + 1, shape)
        edge = rng.choice([kind.qmin - 1, kind.qmin, kind.qmax, kind.qmax + 1], shape)
        # At least 0.05 of a step from every tie, where x / scale and x * (1 / scale) agree.
        position = np.where(rng.random(shape) < EDGE_SHARE, edge, level) + rng.uniform(
            -0.45, 0.45, shape
        )
        x = ((position - spread(zero, shape, axis)) * spread(scale, shape, axis)).astype(F32)
        grad_y = rng.standard_normal(shape).astype(F32)
        onnx_y = ort_qdq(x, scale, zero, kind, axis=axis or 0)["y"]

        label = f"{kind.name}_{'tensor' if axis is None else f'axis{axis}'}_r{rank}"
        lsq_factor = float(F32(1 / math.sqrt(x.size / count * kind.qmax)))
        for op, factor in (
            ("fixed", None),
            ("learnable", lsq_factor if rank in LSQ_RANKS else 1.0),
        ):
            inputs = {"x": x, "scale": scale, "zero_point": zero, "grad_y": grad_y}
            params = {**kind.params, "axis": axis, "min_tie_distance": 0.05}
            compare: str | Json = "exact"
            if factor is not None:
                inputs["zero_point"] = zero.astype(F32)
                params["grad_factor"] = factor
                # A few float32 roundings on each term of one channel's sum.
                error = 2**-22 * factor * float(np.abs(grad_y).sum()) / count
                bounds = {
                    "grad_scale": error * (kind.qmax - kind.qmin),
                    "grad_zero_point": error * float(scale.max()),
                }
                compare = {
                    "tolerance": {k: {"rtol": 1e-5, "atol": v} for k, v in bounds.items()},
                    "reason": "float32 sums with cancellation, in an unspecified order",
                }
            function, outputs = torch_fake_quant(inputs, kind, axis, factor)
            if kind is not INT8_NARROW:  # ONNX has no narrow range
                cross_check(outputs["y"].numpy(), onnx_y, label)
            source = oracle("torch", function)
            suite.add(f"fake_quant/{op}/{label}", source, params, inputs, outputs, compare)
