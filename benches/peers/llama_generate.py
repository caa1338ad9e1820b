#!/usr/bin/env python3
"""Time llama.cpp on a Llama-shaped model of random weights, as the `decode` benchmark does."""

import argparse
import functools
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

# Quantizing gigabytes in numpy is slow, so this many rows are repeated to fill a weight.
DISTINCT_ROWS = 64


@dataclass(frozen=True)
class Shape:
    """The sizes of a model."""

    width: int
    inner_width: int
    vocabulary: int
    heads: int
    key_heads: int
    blocks: int
    is_tied: bool


SHAPES = {
    "8b": Shape(4096, 14336, 128256, 32, 8, 32, is_tied=False),
    "135m": Shape(576, 1536, 49152, 9, 3, 30, is_tied=True),
}


@functools.cache
def matrix(rows: int, columns: int, kind: str) -> NDArray[np.uint8]:
    """Give a random weight in one of ggml's types."""
    values = 0.02 * np.random.default_rng(0).standard_normal((DISTINCT_ROWS, columns), np.float32)
    packed = gguf.quants.quantize(values, gguf.GGMLQuantizationType[kind])
    return np.tile(packed, (rows // DISTINCT_ROWS, 1))


def write(path: Path, shape: Shape, kind: str) -> None:
    """Write a GGUF file with no tokenizer, which llama-bench does not need."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(shape.blocks)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("none")

    def add(name: str, rows: int, columns: int = shape.width, kind: str = kind) -> None:
        raw_dtype = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(f"{name}.weight", matrix(rows, columns, kind), raw_dtype=raw_dtype)

    if shape.is_tied:
        # llama-quantize, too, gives this model's tied embedding 8 bits.
        add("token_embd", shape.vocabulary, kind="Q8_0" if kind == "Q4_0" else kind)
    else:
        add("token_embd", shape.vocabulary)
        add("output", shape.vocabulary)
    gains = np.ones(shape.width, np.float32)
    writer.add_tensor("output_norm.weight", gains)
    key_width = shape.width // shape.heads * shape.key_heads
    for block in (f"blk.{index}" for index in range(shape.blocks)):
        writer.add_tensor(f"{block}.attn_norm.weight", gains)
        writer.add_tensor(f"{block}.ffn_norm.weight", gains)
        add(f"{block}.attn_q", shape.width)
        add(f"{block}.attn_k", key_width)
        add(f"{block}.attn_v", key_width)
        add(f"{block}.attn_output", shape.width)
        add(f"{block}.ffn_gate", shape.inner_width)
        add(f"{block}.ffn_up", shape.inner_width)
        add(f"{block}.ffn_down", shape.width, shape.inner_width)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    """Write the model, and print llama-bench's table for it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path, help="the program, built for this machine")
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--type", choices=["Q4_0", "Q8_0", "F16", "BF16"], default="Q4_0")
    parser.add_argument("--kv-cache", nargs="+", default=["f16"], help="the caches to time")
    parser.add_argument("--depth", nargs="+", default=["0"], help="the tokens to start after")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        write(path, SHAPES[options.shape], options.type)
        for cache in options.kv_cache:
            command = [options.llama_bench, "-m", path, "-fa", "1", "-p", "512", "-n", "128"]
            command += ["-d", ",".join(options.depth), "-ctk", cache, "-ctv", cache]
            subprocess.run(command, check=True)  # noqa: S603 - the user names the program


if __name__ == "__main__":
    main()
