"""The qparams family: scales and zero points chosen by PyTorch and torchao."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.random import Generator
from torch.ao.quantization import observer
from torchao.quantization import quant_primitives

from .cases import F32, Array, Json, Shape, Suite, oracle
from .inputs import (
    INT4,
    INT4_NARROW,
    INT8,
    INT8_NARROW,
    RANGE_KINDS,
    UINT4,
    UINT8,
    IntType,
    random_shape,
    sample,
    sample_rows,
    with_dim,
)

SCHEMES = (
    (UINT8, False),
    (INT8, False),
    (UINT4, False),
    (INT8, True),
    (UINT8, True),
    (INT8_NARROW, True),
    (INT4, True),
    (INT4_NARROW, True),
)
MOVING_AVERAGE_TOLERANCE = {
    "tolerance": {role: {"rtol": 1e-6, "atol": 0} for role in ("min", "max", "scale")},
    "reason": "a running average may round differently under fused multiply-add",
}
HISTOGRAM_TOLERANCE = {
    "tolerance": {"scale": {"rtol": 0.02, "atol": 0}, "zero_point": {"rtol": 0, "atol": 2}},
    "reason": "a greedy search over bins: bin edges and summation order can move where it stops",
}


def observe(
    class_name: str, kind: IntType, batches: Array, *, symmetric: bool, **extra: float
) -> Json:
    """Feed batches to a PyTorch observer, and stack its state after each one."""
    scope = "channel" if "ch_axis" in extra else "tensor"
    qscheme = getattr(torch, f"per_{scope}_{'symmetric' if symmetric else 'affine'}")
    if kind not in (INT8, UINT8):
        extra |= {"quant_min": kind.qmin, "quant_max": kind.qmax}
    module = getattr(observer, class_name)(dtype=kind.torch_dtype, qscheme=qscheme, **extra)
    steps = []
    for batch in batches:
        module(torch.tensor(batch))
        scale, zero = module.calculate_qparams()
        state = (module.min_val, module.max_val, scale, zero.int())
        steps.append([value.flatten().clone() for value in state])
    roles = ("min", "max", "scale", "zero_point")
    return {role: torch.stack([step[i] for step in steps]) for i, role in enumerate(roles)}


def observer_runs(rng: Generator) -> Iterator[tuple[str, str, Array, Json]]:
    """Yield (op/label, observer class, batches, observer arguments)."""

    def channels(steps: int, rank: int, axis: int) -> Array:
        shape = with_dim(random_shape(rng, rank), axis, int(rng.integers(7, 12)))
        return np.stack([sample_rows(rng, RANGE_KINDS, shape, axis) for _ in range(steps)])

    def stream(kind: str) -> Array:
        return sample_rows(rng, (kind,), (5, *random_shape(rng, 1)))

    for name in RANGE_KINDS:
        yield f"min_max/{name}", "MinMaxObserver", sample(rng, name, (1, *random_shape(rng, 2))), {}
    yield "min_max/running", "MinMaxObserver", stream("gaussian"), {}
    for rank, axis in ((2, 0), (2, 1), (3, 1), (4, 0)):
        batches = channels(2, rank, axis)
        yield f"min_max/axis{axis}_r{rank}", "PerChannelMinMaxObserver", batches, {"ch_axis": axis}
    for name, constant in (("gaussian", 0.01), ("heavy_tailed", 0.25), ("positive", 0.1)):
        extra = {"averaging_constant": constant}
        yield f"moving_average/{name}", "MovingAverageMinMaxObserver", stream(name), extra
    extra = {"averaging_constant": 0.1, "ch_axis": 1}
    yield "moving_average/axis1", "MovingAveragePerChannelMinMaxObserver", channels(4, 3, 1), extra


def observer_qparams(suite: Suite, rng: Generator) -> None:
    """Add min-max and moving-average observer cases."""
    for label, class_name, x, extra in observer_runs(rng):
        for kind, symmetric in SCHEMES:
            params = {**kind.params, "symmetric": symmetric, "eps": torch.finfo().eps, **extra}
            params["axis"] = params.pop("ch_axis", None)
            suite.add(
                f"qparams/{label}_{kind.name}_{'symmetric' if symmetric else 'affine'}",
                oracle("torch", f"torch.ao.quantization.observer.{class_name}"),
                params,
                {"batches": x},
                observe(class_name, kind, x, symmetric=symmetric, **extra),
                MOVING_AVERAGE_TOLERANCE if "averaging_constant" in extra else "exact",
            )


def stable_histogram_input(rng: Generator, draw: Array) -> tuple[Array, Array]:
    """Round `draw` to a grid on which a slight jitter does not change the oracle's answer."""
    for _ in range(50):
        step = np.ptp(draw) / rng.uniform(2500, 3500)
        values, counts = np.unique((np.rint(draw / step) * step).astype(F32), return_counts=True)
        scales = []
        for jitter in [0, *[3e-5] * 15]:
            x = np.repeat(values * rng.normal(1, jitter, values.size).astype(F32), counts)
            scales.append(
                observe("HistogramObserver", UINT8, x[None], symmetric=False)["scale"].item()
            )
        if max(scales) < 1.005 * min(scales):
            return values, counts
    message = "no stable histogram input for this seed"
    raise RuntimeError(message)


def histogram_qparams(suite: Suite, rng: Generator) -> None:
    """Add histogram observer cases."""
    # Clipping at 8 bits only pays with very many samples, so these are stored as value counts.
    size = int(rng.integers(900_000, 1_100_000))
    draws = {
        "gaussian": rng.standard_normal(size),
        "laplace": rng.laplace(size=size),
        "outliers": np.append(rng.standard_normal(size), rng.uniform(-30, 60, 6)),
        "positive": rng.lognormal(0, 0.7, size),
    }
    for label, draw in draws.items():
        values, counts = stable_histogram_input(rng, draw)
        batches = np.repeat(values, counts)[None]
        # Full 8-bit ranges only: the search assumes 256 levels whatever qmin and qmax are.
        for kind, symmetric in ((UINT8, False), (INT8, False), (INT8, True)):
            suite.add(
                f"qparams/histogram/{label}_{kind.name}_{'symmetric' if symmetric else 'affine'}",
                oracle("torch", "torch.ao.quantization.observer.HistogramObserver"),
                {**kind.params, "symmetric": symmetric, "bins": 2048},
                {"values": values, "counts": counts.astype(np.int32)},
                observe("HistogramObserver", kind, batches, symmetric=symmetric, bins=2048),
                HISTOGRAM_TOLERANCE,
            )


def group_qparams(suite: Suite, rng: Generator) -> None:
    """Add cases with one scale for each tile of a matrix."""
    for block in ((1, 32), (1, 128), (16, 1), (4, 8)):
        grid = (int(rng.integers(3, 7)), int(rng.integers(3, 6)))
        tiles = sample_rows(rng, RANGE_KINDS, (math.prod(grid), *block)).reshape(*grid, *block)
        x = tiles.transpose(0, 2, 1, 3).reshape(grid[0] * block[0], -1)
        for kind, symmetric in SCHEMES:
            mappings = ["SYMMETRIC" if symmetric else "ASYMMETRIC"]
            if symmetric and kind in (INT8, INT4):
                mappings.append("SYMMETRIC_NO_CLIPPING_ERR")
            for mapping in mappings:
                scale, zero = torchao_qparams(x, mapping, block, kind)
                scheme = {"mapping": mapping, "block_shape": block, "eps": torch.finfo().tiny}
                suite.add(
                    f"qparams/group/{block[0]}x{block[1]}_{kind.name}_{mapping.lower()}",
                    oracle("torchao", "choose_qparams_affine"),
                    {**kind.params, **scheme},
                    {"x": x},
                    {"scale": scale, "zero_point": zero},
                )


def torchao_qparams(
    x: Array, mapping: str, block: Shape, kind: IntType
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return torchao's scales and zero points."""
    mapping_type = quant_primitives.MappingType[mapping]
    scale, zero = quant_primitives.choose_qparams_affine(
        torch.tensor(x), mapping_type, block, kind.torch_dtype, kind.qmin, kind.qmax, keepdim=True
    )
    return scale, zero
