"""The nf4 family: bitsandbytes' blockwise NormalFloat4."""

import bitsandbytes.functional as bnb
import numpy as np
import torch
from numpy.random import Generator

from .cases import F32, Suite, oracle
from .inputs import WEIGHT_KINDS, midpoints, sample, sample_rows, with_neighbours


def add_cases(suite: Suite, rng: Generator) -> None:
    """Add each float type, the codebook's midpoints and ragged last blocks."""
    codebook = bnb.get_4bit_type("nf4", device="cpu").numpy()
    edges = np.concatenate([codebook, with_neighbours(midpoints(codebook)), np.zeros(3, F32)])
    shape = (int(rng.integers(6, 11)), 64 * int(rng.integers(2, 6)))
    weights = torch.tensor(sample_rows(rng, WEIGHT_KINDS, shape))
    ragged = 64 * int(rng.integers(2, 6)) + 2 * int(rng.integers(1, 31))
    exponents = range(-2, int(rng.integers(1, 6)))
    # No case has blocks that straddle rows: the CPU dequantizer can get those wrong.
    inputs = {
        "f32": weights,
        "f16": weights.half(),
        "bf16": weights.bfloat16(),
        "midpoints": torch.tensor(np.stack([rng.permutation(edges) * 2**k for k in exponents])),
        "ragged_even": torch.tensor(sample(rng, "gaussian", (ragged,))),
        "ragged_odd": torch.tensor(sample(rng, "heavy_tailed", (ragged + 1,))),
    }
    for label, x in inputs.items():
        packed, state = bnb.quantize_4bit(x, blocksize=64, quant_type="nf4")
        codes = torch.cat([packed >> 4, packed & 15], 1).flatten()[: x.numel()]
        suite.add(
            f"nf4/blockwise/{label}",
            oracle("bitsandbytes", "functional.quantize_4bit, dequantize_4bit (CPU)"),
            {"block_size": 64, "packing": "high_nibble_first"},
            {"x": x},
            {
                "codebook": state.code,
                "absmax": state.absmax,
                "codes": codes.reshape(x.shape).int(),
                "packed": packed.flatten(),
                "y": bnb.dequantize_4bit(packed, state).reshape(x.shape),
            },
        )
