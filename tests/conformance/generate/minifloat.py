"""The minifloat family: float8, float4, MX and NVFP4."""

from itertools import product
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.random import Generator
from torchao.prototype.mx_formats import kernels, mx_tensor, nvfp4_tensor

from .cases import F32, Array, Json, Suite, cross_check, oracle
from .inputs import WEIGHT_KINDS, midpoints, random_shape, sample_rows, with_neighbours
from .onnx_ops import ort_float8

MINIFLOATS: dict[str, tuple[Any, torch.dtype]] = {
    "e4m3fn": (ml_dtypes.float8_e4m3fn, torch.float8_e4m3fn),
    "e5m2": (ml_dtypes.float8_e5m2, torch.float8_e5m2),
    "e2m1": (ml_dtypes.float4_e2m1fn, torch.float4_e2m1fn_x2),
}


def casts(suite: Suite, rng: Generator) -> None:
    """Add every code of each format, and encodings around every tie."""
    for name, (dtype, _) in MINIFLOATS.items():
        source = oracle("ml_dtypes", f"astype({dtype.__name__})")
        every_code = np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(np.uint8)
        values = every_code.view(dtype).astype(F32)
        params: Json = {"format": name}
        suite.add(f"minifloat/decode/{name}", source, params, {"codes": every_code}, {"y": values})

        grid = np.unique(np.abs(values[np.isfinite(values)]))
        beyond = np.append(grid, 2 * grid[-1] - grid[-2])  # adds the midpoint at overflow
        logs = rng.uniform(np.log2(grid[1]) - 2, np.log2(grid[-1]) + 1, random_shape(rng, 1))
        parts = [with_neighbours(beyond[1:]), with_neighbours(midpoints(beyond)), 2**logs]
        x = np.concatenate([*parts, [0, 1e-30, 1e9, 3e38, np.inf]]).astype(F32)
        x = np.concatenate([x, -x])
        plain = x.astype(dtype).view(np.uint8)
        if name == "e2m1":  # no infinity or NaN, so every cast saturates
            cross_check(plain, kernels.f32_to_f4_unpacked(torch.tensor(x)).numpy(), name)
            variants = [(True, source, plain)]
        else:
            cast = oracle("onnxruntime", "Cast (opset 21, saturate=1)")
            variants = [(True, cast, ort_float8(x, dtype, saturate=True)), (False, source, plain)]
        for saturate, origin, codes in variants:
            suite.add(
                f"minifloat/encode/{name}_{'saturating' if saturate else 'overflowing'}",
                origin,
                {**params, "saturate": saturate},
                {"x": x},
                {"codes": codes, "y": codes.view(dtype).astype(F32)},
            )


def mx(suite: Suite, rng: Generator, weights: Array) -> None:
    """Add MX cases for each element format and scale rounding mode."""
    # Element ties, under block maxima on and between each scale rounding mode's thresholds.
    maxima = np.array([1, 1.25, 1.5, 1.625, 1.75, 1.8125, 1.875, 1.9375, 1.96875])
    ties = rng.integers(-32, 33, (len(maxima), int(rng.integers(2, 5)), 32)) / 32
    ties[..., 0] = maxima[:, None]
    ties *= 2.0 ** rng.integers(-12, 12, (*ties.shape[:2], 1))
    inputs = {"weights": weights, "ties": ties.reshape(len(maxima), -1).astype(F32)}
    for name, mode, label in product(MINIFLOATS, mx_tensor.ScaleCalculationMode, inputs):
        scheme = {"block_size": 32, "scale_format": "e8m0", "scale_rounding": mode.value}
        suite.add(
            f"minifloat/mx/{name}_{mode.value}_{label}",
            oracle("torchao", "prototype.mx_formats.mx_tensor.to_mx, to_dtype"),
            {"format": name, **scheme},
            {"x": inputs[label]},
            torchao_mx(inputs[label], name, mode),
        )


def nvfp4(suite: Suite, weights: Array) -> None:
    """Add NVFP4 cases with and without a tensor scale."""
    data = torch.tensor(weights)
    two_level = nvfp4_tensor.per_tensor_amax_to_scale(data.abs().max())
    for label, scale in (("one_level", None), ("two_level", two_level)):
        packed = nvfp4_tensor.NVFP4Tensor.to_nvfp4(data, per_tensor_scale=scale)
        outputs = {} if scale is None else {"tensor_scale": scale}
        outputs["scale_codes"] = packed.scale.view(torch.uint8)
        outputs["codes"] = kernels.unpack_uint4(packed.qdata.view(torch.uint8))
        outputs["y"] = packed.dequantize(torch.float32)
        scheme = {"block_size": 16, "scale_format": "e4m3fn", "scale_rounding": "nearest_even"}
        suite.add(
            f"minifloat/nvfp4/{label}",
            oracle("torchao", "prototype.mx_formats.nvfp4_tensor.NVFP4Tensor.to_nvfp4, dequantize"),
            {"format": "e2m1", **scheme, "min_block_scale": nvfp4_tensor.E4M3_EPS},
            {"x": weights},
            outputs,
        )


def torchao_mx(x: Array, name: str, mode: mx_tensor.ScaleCalculationMode) -> Json:
    """Quantize to MX blocks of 32 and back."""
    dtype = MINIFLOATS[name][1]
    scale, data = mx_tensor.to_mx(torch.tensor(x), dtype, 32, mode)
    codes = data.view(torch.uint8)
    return {
        "scale_codes": scale.view(torch.uint8),
        "codes": kernels.unpack_uint4(codes) if name == "e2m1" else codes,
        "y": mx_tensor.to_dtype(data, scale, dtype, 32, torch.float32),
    }


def add_cases(suite: Suite, rng: Generator) -> None:
    """Add the whole family."""
    casts(suite, rng)
    shape = (int(rng.integers(7, 12)), 32 * int(rng.integers(3, 7)))
    weights = sample_rows(rng, WEIGHT_KINDS, shape)
    mx(suite, rng, weights)
    nvfp4(suite, weights)
