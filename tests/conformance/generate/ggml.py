"""The ggml family: block formats and a GGUF file."""

import ctypes
from itertools import product
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.random import Generator

from .cases import F32, Array, Json, Suite, cross_check, oracle
from .inputs import WEIGHT_KINDS, random_shape, sample, sample_rows

GGML_TYPES = (
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_K"),
    *("IQ4_NL", "IQ4_XS", "TQ2_0", "MXFP4"),
)


class Ggml:
    """The quantizers of libggml-base, on two-dimensional float32 arrays."""

    def __init__(self, path: str) -> None:
        """Load the library at `path`."""
        self.lib = ctypes.CDLL(path)
        self.lib.ggml_version.restype = self.lib.ggml_commit.restype = ctypes.c_char_p
        # ggml_init fills the float16 lookup table of older builds.
        self.lib.ggml_init.restype = ctypes.c_void_p
        self.lib.ggml_free(
            ctypes.c_void_p(self.lib.ggml_init(GgmlInit(size=1024, buffer=None, no_alloc=True)))
        )

    def oracle(self, function: str) -> Json:
        """Name this build of ggml as the source of a case."""
        release = f"{self.lib.ggml_version().decode()} ({self.lib.ggml_commit().decode()})"
        return {"package": "ggml", "version": release, "function": function}

    @staticmethod
    def symbol(name: str) -> str:
        """Spell a type as ggml's function names do."""
        return name.lower().replace("_k", "_K")

    @staticmethod
    def _blocks_for(name: str, x: Array) -> Array:
        """Allocate zeroed blocks, because Q8_K leaves the sums of an all-zero block unwritten."""
        kind = gguf.GGMLQuantizationType[name]
        return np.zeros(gguf.quant_shape_to_byte_shape(x.shape, kind), np.uint8)

    def quantize_ref(self, name: str, x: Array) -> Array:
        """Quantize with the reference row function."""
        blocks = self._blocks_for(name, x)
        function = self.lib[f"quantize_row_{self.symbol(name)}_ref"]
        function(x.ctypes, blocks.ctypes, ctypes.c_int64(x.size))
        return blocks

    def quantize_chunk(self, name: str, x: Array) -> Array:
        """Quantize with `ggml_quantize_chunk`, without an importance matrix."""
        blocks, kind = self._blocks_for(name, x), int(gguf.GGMLQuantizationType[name])
        extent = map(ctypes.c_int64, (0, *x.shape))
        written = self.lib.ggml_quantize_chunk(kind, x.ctypes, blocks.ctypes, *extent, None)
        if written != blocks.size:
            message = f"ggml wrote {written} bytes of {name}, not {blocks.size}"
            raise RuntimeError(message)
        return blocks

    def dequantize(self, name: str, blocks: Array) -> Array:
        """Decode raw blocks."""
        kind = gguf.GGMLQuantizationType[name]
        y = np.zeros(gguf.quant_shape_from_byte_shape(blocks.shape, kind), F32)
        function = self.lib[f"dequantize_row_{self.symbol(name)}"]
        function(blocks.ctypes, y.ctypes, ctypes.c_int64(y.size))
        return y


class GgmlInit(ctypes.Structure):
    """`struct ggml_init_params`."""

    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


def ggml_blocks(suite: Suite, rng: Generator, ggml: Ggml) -> None:
    """Add each block type on each kind of input."""
    inputs = {}
    for label in WEIGHT_KINDS:
        rows = int(rng.integers(2, 5)) if label in ("gaussian", "heavy_tailed") else 1
        inputs[label] = sample_rows(rng, (label,), (rows, 256 * int(rng.integers(1, 4))))
    # Quarter steps, under extremes that give the simple formats a scale of one.
    ranges = [(-127, 127), (-8, 7), (-16, 15), (-6, 6), (-1, 1), (-8, 8), (0, 15), (0, 31)]
    ranges *= int(rng.integers(1, 4))
    ties = np.stack([rng.integers(4 * low, 4 * high + 1, 32) / 4 for low, high in ranges])
    ties[:, :2] = ranges
    inputs["ties"] = ties.reshape(1, -1).astype(F32)

    for name, (label, x) in product(GGML_TYPES, inputs.items()):
        kind, symbol = gguf.GGMLQuantizationType[name], ggml.symbol(name)
        variants = {"": (f"quantize_row_{symbol}_ref", ggml.quantize_ref(name, x))}
        if name == "IQ4_NL":
            variants["_chunk"] = ("ggml_quantize_chunk", ggml.quantize_chunk(name, x))
            if label in ("zero", "tiny"):
                del variants[""]  # there _ref leaves the codes uninitialised
        elif name != "Q8_K":  # which ggml_quantize_chunk does not offer
            cross_check(variants[""][1], ggml.quantize_chunk(name, x), f"{name}_{label}")
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        for suffix, (function, blocks) in variants.items():
            y = ggml.dequantize(name, blocks)
            if name != "Q8_K":  # which the gguf package does not decode
                cross_check(y, gguf.dequantize(blocks, kind), f"{name}_{label}")
            sizes = {"block_size": block_size, "block_bytes": block_bytes}
            suite.add(
                f"ggml/blocks/{name}{suffix}_{label}",
                ggml.oracle(f"{function}, dequantize_row_{symbol}"),
                {"type": name, "type_id": int(kind), **sizes, "input": label},
                {"x": x},
                {"blocks": blocks, "y": y},
            )


def gguf_file(suite: Suite, rng: Generator, path: Path) -> None:
    """Write a GGUF file holding some of the ggml cases and every metadata type."""
    types = gguf.GGUFValueType
    samples: dict[str, list[Any]] = {
        "FLOAT32": [float(F32(rng.standard_normal())), -0.5],
        "FLOAT64": [rng.standard_normal(), 1e300],
        "BOOL": [True, False],
        "STRING": ["naïve 量子化", ""],
    }
    for sign, bits in product(("UINT", "INT"), (8, 16, 32, 64)):
        info = np.iinfo(f"{sign.lower()}{bits}")
        inner = rng.integers(info.min, info.max, dtype=info.dtype)
        samples[f"{sign}{bits}"] = [int(inner), info.min, info.max]
    writer = gguf.GGUFWriter(path, "conformance")
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, items in samples.items():
        writer.add_key_value(f"test.{name.lower()}", items[0], types[name])
        writer.add_key_value(f"test.array.{name.lower()}", items, types.ARRAY, types[name])

    outputs: Json = {}
    for name in ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_K", "Q6_K", "MXFP4"):
        kind, key = gguf.GGMLQuantizationType[name], f"weight_{name.lower()}"
        if name in GGML_TYPES:
            case = f"ggml/blocks/{name}_gaussian"
            data, y = (suite.files["ggml"][f"{case}/{role}"].numpy() for role in ("blocks", "y"))
        else:
            data = gguf.quantize(sample(rng, "gaussian", random_shape(rng, 3)), kind)
            y = gguf.dequantize(data, kind)
        writer.add_tensor(key, data, raw_dtype=kind)
        outputs |= {f"{key}.bytes": data.view(np.uint8), f"{key}.y": y}
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    reader = gguf.GGUFReader(path)
    params = {
        "file": path.name,
        "version": gguf.GGUF_VERSION,
        "alignment": int(reader.alignment),
        "metadata": [
            {"key": key, "types": [t.name for t in field.types], "value": field.contents()}
            for key, field in reader.fields.items()
            if not key.startswith("GGUF.")  # the reader's names for header fields
        ],
        "tensors": [
            {
                "name": tensor.name,
                "type": tensor.tensor_type.name,
                "dims_innermost_first": tensor.shape.tolist(),
                "file_offset": int(tensor.data_offset),
            }
            for tensor in reader.tensors
        ],
    }
    suite.add("ggml/gguf/sample", oracle("gguf", "GGUFWriter, GGUFReader"), params, {}, outputs)
