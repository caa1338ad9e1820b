#!/usr/bin/env python3
"""Time ggml's gathered matmul on CUDA, as JSON lines for `cargo bench --bench kernels --peers`."""

import argparse
import ctypes
import json
import statistics
import sys
import time
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggml_matvec import DISTINCT_ROWS, F32, TYPES, WORKING_SET, Init, declare

I32 = 26
# Those of Qwen3-30B-A3B.
EXPERTS, CHOSEN = 128, 8
SHAPES = [(768, 2048), (1536, 2048), (2048, 768)]
CALLS = 16


def load(folder: Path) -> ctypes.CDLL:
    """Open the CUDA back end, through which the base library's functions are found too."""
    ctypes.CDLL(str(folder / "libggml-base.so"), ctypes.RTLD_GLOBAL)
    lib = ctypes.CDLL(str(folder / "libggml-cuda.so"))
    declare(
        lib,
        new_tensor_3d=(c_void_p, [c_void_p, c_int, *[c_int64] * 3]),
        mul_mat_id=(c_void_p, [c_void_p] * 4),
        backend_cuda_init=(c_void_p, [c_int]),
        backend_alloc_ctx_tensors=(c_void_p, [c_void_p] * 2),
        backend_buffer_free=(None, [c_void_p]),
        backend_tensor_set=(None, [c_void_p, c_void_p, c_size_t, c_size_t]),
        backend_graph_compute=(c_int, [c_void_p] * 2),
    )
    return lib


def measure(lib: ctypes.CDLL, backend: int, kind: int, shape: tuple[int, int, int]) -> float:
    """Give the median seconds of a product, over more weights than a cache holds."""
    tokens, outputs, inputs = shape
    random = np.random.default_rng(0)
    values = random.standard_normal((DISTINCT_ROWS, inputs), np.float32)
    rows = np.zeros((DISTINCT_ROWS, lib.ggml_row_size(kind, inputs)), np.uint8)
    lib.ggml_quantize_chunk(kind, values.ctypes, rows.ctypes, 0, *values.shape, None)
    weight = np.resize(rows, (EXPERTS * outputs, rows.shape[1]))
    context = lib.ggml_init(Init(size=64 << 20, no_alloc=True))
    graph, contents = lib.ggml_new_graph(context), list[tuple[int, NDArray[np.generic]]]()

    def tensor(kind: int, sizes: tuple[int, int, int], data: NDArray[np.generic]) -> int:
        contents.append((lib.ggml_new_tensor_3d(context, kind, *sizes), data))
        return contents[-1][0]

    x = tensor(F32, (inputs, 1, tokens), random.standard_normal((tokens, inputs), np.float32))
    count = WORKING_SET // weight.nbytes + 2
    weights = [tensor(kind, (inputs, outputs, EXPERTS), weight) for _ in range(count)]
    for call in range(CALLS):
        ids = random.random((tokens, EXPERTS)).argsort()[:, :CHOSEN].astype(np.int32)
        chosen = tensor(I32, (CHOSEN, tokens, 1), ids)
        product = lib.ggml_mul_mat_id(context, weights[call % count], x, chosen)
        lib.ggml_build_forward_expand(graph, product)
    buffer = lib.ggml_backend_alloc_ctx_tensors(context, backend)
    for handle, data in contents:
        lib.ggml_backend_tensor_set(handle, data.ctypes.data, 0, data.nbytes)
    samples = []
    for _ in range(30):
        start = time.perf_counter()
        if lib.ggml_backend_graph_compute(backend, graph) != 0:
            sys.exit(f"ggml could not multiply type {kind}")
        samples.append((time.perf_counter() - start) / CALLS)
    lib.ggml_backend_buffer_free(buffer)
    lib.ggml_free(context)
    return statistics.median(samples[10:])


def main() -> None:
    """Print a line for each type and shape."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where libggml-cuda.so is")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=["q4_0"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[512])
    options = parser.parse_args()
    lib = load(options.folder)
    backend = lib.ggml_backend_cuda_init(0)
    for name in options.types:
        for shape in ((tokens, *sizes) for sizes in SHAPES for tokens in options.tokens):
            microseconds = 1e6 * measure(lib, backend, TYPES[name], shape)
            line = {"name": f"experts_{name}", "shape": shape, "microseconds": microseconds}
            sys.stdout.write(json.dumps(line) + "\n")


if __name__ == "__main__":
    main()
