"""A GGUF file of the ggml types that are repacked, written and decoded by llama.cpp's `gguf`.

It has no encoder for most of them, so their blocks are random bytes, which are all valid.
"""

from pathlib import Path

import gguf
import numpy as np
import torch

from makers.common import write_cases

TYPES = (
    "iq1_s",
    "iq1_m",
    "iq2_xxs",
    "iq2_xs",
    "iq2_s",
    "iq3_xxs",
    "iq3_s",
    "nvfp4",
    "q1_0",
    "q2_0",
)


def blocks(kind: gguf.GGMLQuantizationType, shape: tuple[int, ...]) -> np.ndarray:
    """Draw the bytes of a tensor whose scales are finite."""
    size = gguf.GGML_QUANT_SIZES[kind][1]
    stored = torch.randint(0, 256, gguf.quant_shape_to_byte_shape(shape, kind), dtype=torch.uint8)
    each = stored.view(-1, size)
    if kind.name == "NVFP4":
        each[:, :4] &= 0x7F
        each[0, 0] = 0x7F
    else:
        # The top bit of the exponent of the block's f16.
        each[:, -1 if kind.name == "IQ1_M" else 1] &= 0xBF
    return np.asarray(stored)


def make(shape: tuple[int, int], folder: Path) -> dict[str, torch.Tensor]:
    """Write a matrix of each type, and NVFP4 with the scales that llama.cpp multiplies it by."""
    writer, values = gguf.GGUFWriter(folder / "model.gguf", "llama"), {}
    scaled = {"scaled": (2, 64), "scaled_exps": (2, 2, 64)}
    for name, sizes in (dict.fromkeys(TYPES, shape) | scaled).items():
        kind = gguf.GGMLQuantizationType["NVFP4" if name in scaled else name.upper()]
        stored = blocks(kind, sizes)
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=kind)
        values[name] = torch.from_numpy(gguf.dequantize(stored, kind))
        if name in scaled:
            # Short mantissas, so that the order of the products does not matter.
            scale = torch.rand(*sizes[:-2], 1, 1).bfloat16().float()
            writer.add_tensor(f"{name}.scale", scale.flatten().numpy())
            values[name] *= scale
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


if __name__ == "__main__":
    write_cases({"gguf-repacked": (1, 512)}, make)
