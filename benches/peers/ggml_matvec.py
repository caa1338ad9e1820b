#!/usr/bin/env python3
"""Time ggml's one-row matmul on the CPU, as JSON lines for `cargo bench --bench kernels --peers`.

Usage: python ggml_matvec.py FOLDER_WITH_LIBGGML_CPU [SIDE]
"""

import ctypes
import json
import os
import statistics
import sys
import time
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

# Our name for each type, and ggml's number. It has no matmul with Q8_K weights.
TYPES = {
    "q4_0": 2,
    "q4_1": 3,
    "q5_0": 6,
    "q5_1": 7,
    "q8_0": 8,
    "q2_k": 10,
    "q3_k": 11,
    "q4_k": 12,
    "q5_k": 13,
    "q6_k": 14,
    "iq4_nl": 20,
    "iq4_xs": 23,
    "tq1_0": 34,
    "tq2_0": 35,
    "ggml_mxfp4": 39,
}
F32 = 0
WORKING_SET = 256 << 20
# Quantizing is slow, so this many rows are repeated to fill a weight.
DISTINCT_ROWS = 64


class Init(ctypes.Structure):
    """`struct ggml_init_params`."""

    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def declare(lib: ctypes.CDLL, **more: tuple[type | None, list[type]]) -> None:
    """Give their types to the functions that the scripts call."""
    signatures: dict[str, tuple[type | None, list[type]]] = {
        "init": (c_void_p, [Init]),
        "free": (None, [c_void_p]),
        "version": (c_char_p, []),
        "row_size": (c_size_t, [c_int, c_int64]),
        "new_tensor_2d": (c_void_p, [c_void_p, c_int, c_int64, c_int64]),
        "get_data": (c_void_p, [c_void_p]),
        "quantize_chunk": (c_size_t, [c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p]),
        "mul_mat": (c_void_p, [c_void_p] * 3),
        "new_graph": (c_void_p, [c_void_p]),
        "build_forward_expand": (None, [c_void_p] * 2),
    }
    for name, (result, arguments) in (signatures | more).items():
        function = getattr(lib, f"ggml_{name}")
        function.restype, function.argtypes = result, arguments


def load(folder: Path) -> ctypes.CDLL:
    """Open the CPU back end, through which the base library's functions are found too."""
    ctypes.CDLL(str(folder / "libggml-base.so"), ctypes.RTLD_GLOBAL)
    lib = ctypes.CDLL(str(folder / "libggml-cpu.so"))
    declare(lib, graph_compute_with_ctx=(c_int, [c_void_p, c_void_p, c_int]))
    return lib


def measure(lib: ctypes.CDLL, kind: int, side: int, threads: int) -> tuple[float, int]:
    """Give the median seconds of a product, over more weights than a cache holds, and its bytes."""
    values = np.random.default_rng(0).standard_normal((DISTINCT_ROWS, side), np.float32)
    rows = np.zeros((DISTINCT_ROWS, lib.ggml_row_size(kind, side)), np.uint8)
    lib.ggml_quantize_chunk(kind, values.ctypes, rows.ctypes, 0, *values.shape, None)
    weight = np.resize(rows, (side, rows.shape[1]))
    count = WORKING_SET // weight.nbytes + 2
    context = lib.ggml_init(Init(size=count * weight.nbytes + (64 << 20)))
    x, graph = lib.ggml_new_tensor_2d(context, F32, side, 1), lib.ggml_new_graph(context)
    ctypes.memmove(lib.ggml_get_data(x), values.ctypes.data, 4 * side)
    for _ in range(count):
        tensor = lib.ggml_new_tensor_2d(context, kind, side, side)
        ctypes.memmove(lib.ggml_get_data(tensor), weight.ctypes.data, weight.nbytes)
        lib.ggml_build_forward_expand(graph, lib.ggml_mul_mat(context, tensor, x))
    samples = []
    for _ in range(10):
        start = time.perf_counter()
        if lib.ggml_graph_compute_with_ctx(context, graph, threads) != 0:
            sys.exit(f"ggml could not multiply type {kind}")
        samples.append((time.perf_counter() - start) / count)
    lib.ggml_free(context)
    return statistics.median(samples[1:]), weight.nbytes


def main() -> None:
    """Print a header, then a line for each type."""
    folder, side = [*sys.argv[1:], "8192"][:2]
    lib, threads = load(Path(folder)), len(os.sched_getaffinity(0))
    header = {"ggml": lib.ggml_version().decode(), "threads": threads}
    sys.stdout.write(json.dumps(header) + "\n")
    for name, kind in TYPES.items():
        seconds, size = measure(lib, kind, int(side), threads)
        figures = {"microseconds": 1e6 * seconds, "gb_per_s": size / seconds / 1e9}
        line = {"name": name, "shape": [1, int(side), int(side)], **figures}
        sys.stdout.write(json.dumps(line) + "\n")


if __name__ == "__main__":
    main()
