"""Fixed probes of where the oracles differ from one another."""

from importlib.metadata import version
from itertools import product
from typing import Any

import bitsandbytes.functional as bnb
import numpy as np
import torch
from onnx.reference import ReferenceEvaluator
from torchao.prototype.mx_formats import mx_tensor

from .cases import F32, Array, Json, as_tensor
from .fake_quant import torch_fake_quant
from .ggml import Ggml
from .inputs import INT4, INT4_NARROW, INT8, INT8_NARROW, UINT8, IntType, with_neighbours
from .minifloat import MINIFLOATS, torchao_mx
from .onnx_ops import ort_dynamic, ort_float8, ort_qdq, qdq_model
from .qparams import observe, torchao_qparams


def show(values: Array | torch.Tensor) -> str:
    """Format as text, since JSON has no NaN or infinity."""
    return " ".join(str(v) for v in as_tensor(values).flatten().numpy())


def rounding_disagreements(ggml: Ggml) -> Json:
    """Probe ties, gradient masks and integer overflow."""
    one, odd = np.ones(1, F32), np.ones(1, np.int32)

    differing = total = 0
    for scale in np.linspace(0.01, 1, 100, dtype=F32)[:, None]:
        x = with_neighbours((np.arange(-100, 100) + 0.5) * scale)
        theirs = torch.fake_quantize_per_tensor_affine(torch.tensor(x), scale.item(), 1, -128, 127)
        differing += int((ort_qdq(x, scale, odd, INT8)["y"] != theirs.numpy()).sum())
        total += x.size

    def first_of_block(name: str, x: Array, extreme: float) -> str:
        block = np.zeros((1, 256), F32)
        block[0, : x.size + 1] = [*x, extreme]
        return show(ggml.dequantize(name, ggml.quantize_ref(name, block))[0, : x.size])

    def torch_variants(x: list[float], zero: int, role: str) -> Json:
        results = {}
        for axis, factor in product((None, 0), (None, 1.0)):
            row = np.array([x], F32)
            zeros = np.array([zero], np.int32 if factor is None else F32)
            inputs = {"x": row, "scale": one, "zero_point": zeros, "grad_y": np.ones_like(row)}
            function, outputs = torch_fake_quant(inputs, INT4, axis, factor)
            results[function] = show(outputs[role])
        return results

    ties = np.array([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5], F32)
    fp4 = np.array([-3.5, -0.75, 0.75, 1.75, 2.5, 3.5], F32)
    fp4_block = np.pad(np.append(fp4, F32(6)), (0, 25))[None]
    floor = mx_tensor.ScaleCalculationMode.FLOOR
    edge = [-9.6, -9.5, -9.4, 6.4, 6.5, 6.6]
    huge = np.array([1e10, np.inf], F32)
    reference: Any = ReferenceEvaluator(qdq_model(huge, one, odd, INT8)).run(None, {"x": huge})
    return {
        "division_or_reciprocal": {
            "input": "int8 ties and their neighbours, 100 scales; onnxruntime against torch",
            "values": total,
            "differing": differing,
        },
        "integer_ties": {
            "input": f"{show(ties)}; scale 1, zero point 1 (ggml: none); dequantized",
            "onnxruntime": show(ort_qdq(ties, one, odd, INT4)["y"]),
            **torch_variants(ties.tolist(), 1, "y"),
            "ggml Q8_0": first_of_block("Q8_0", ties, 127),
            "ggml Q4_0": first_of_block("Q4_0", ties, -8),
            "ggml Q8_K": first_of_block("Q8_K", ties, -127),
        },
        "mxfp4_ties": {
            "input": f"{show(fp4)}; scale 1; dequantized",
            "torchao": show(torchao_mx(fp4_block, "e2m1", floor)["y"][0, : fp4.size]),
            "ggml": first_of_block("MXFP4", fp4, 6),
        },
        "ste_mask": {
            "input": f"{' '.join(map(str, edge))}; int4, scale 1, zero point 1; input gradient",
            **torch_variants(edge, 1, "grad_x"),
        },
        "ste_mask_negative_zero_point": {
            "input": "-7 -6 9 10; int4, scale 1, zero point -2; input gradient",
            **torch_variants([-7, -6, 9, 10], -2, "grad_x"),
        },
        "integer_overflow": {
            "input": f"{show(huge)}; int8, scale 1; codes",
            "onnxruntime": show(ort_qdq(huge, one, odd, INT8)["codes"]),
            f"onnx {version('onnx')} reference": show(reference[0]),
        },
    }


def range_disagreements(ggml: Ggml) -> Json:
    """Probe symmetric scales, empty ranges and float8 overflow."""

    def ggml_scale(name: str, x: Array) -> str:
        return show(ggml.quantize_ref(name, x)[0, :2].view(np.float16).astype(F32))

    def symmetric_scales(kind: IntType, narrow: IntType, name: str) -> Json:
        x = np.zeros((1, 32), F32)
        x[0, 0] = 1
        scales = {"input": "one value of 1 among zeros; scale", f"ggml {name}": ggml_scale(name, x)}
        for each in (kind, narrow):
            scales[f"torch {each.name}"] = show(
                observe("MinMaxObserver", each, x, symmetric=True)["scale"]
            )
        for mapping in ("SYMMETRIC", "SYMMETRIC_NO_CLIPPING_ERR"):
            scales[f"torchao {mapping}"] = show(torchao_qparams(x, mapping, x.shape, kind)[0])
        return scales

    def float8_overflow(name: str) -> Json:
        dtype, torch_dtype = MINIFLOATS[name]
        x = np.array([1e9, np.inf], F32)
        return {
            "input": show(x),
            "onnxruntime saturate=1": show(
                ort_float8(x, dtype, saturate=True).view(dtype).astype(F32)
            ),
            "ml_dtypes": show(x.astype(dtype).astype(F32)),
            "torch": show(torch.tensor(x).to(torch_dtype).float()),
        }

    zeros = np.zeros((1, 32), F32)
    return {
        "symmetric_8_bit": symmetric_scales(INT8, INT8_NARROW, "Q8_0"),
        "symmetric_4_bit": symmetric_scales(INT4, INT4_NARROW, "Q4_0"),
        "zero_range": {
            "input": "zeros; scale",
            "onnxruntime": show(ort_dynamic(zeros)["scale"]),
            "torch": show(observe("MinMaxObserver", UINT8, zeros, symmetric=False)["scale"]),
            "torchao": show(torchao_qparams(zeros, "ASYMMETRIC", zeros.shape, UINT8)[0]),
            "ggml Q8_0": ggml_scale("Q8_0", zeros),
            "bitsandbytes": show(bnb.quantize_nf4(torch.zeros(64), blocksize=64)[1].absmax),
        },
        "e4m3fn_overflow": float8_overflow("e4m3fn"),
        "e5m2_overflow": float8_overflow("e5m2"),
    }
