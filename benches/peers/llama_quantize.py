#!/usr/bin/env python3
"""Time `cubequant quantize` and llama-quantize on Llama-shaped f16 GGUF files, on Linux."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

WIDTH, FEED_FORWARD, VOCABULARY = 4096, 14336, 4096
HEADS, KEY_HEADS = 32, 8
KEY_WIDTH = WIDTH // HEADS * KEY_HEADS
LAYER = {
    "attn_norm": (WIDTH,),
    "attn_q": (WIDTH, WIDTH),
    "attn_k": (KEY_WIDTH, WIDTH),
    "attn_v": (KEY_WIDTH, WIDTH),
    "attn_output": (WIDTH, WIDTH),
    "ffn_norm": (WIDTH,),
    "ffn_gate": (FEED_FORWARD, WIDTH),
    "ffn_up": (FEED_FORWARD, WIDTH),
    "ffn_down": (WIDTH, FEED_FORWARD),
}
ENDS = {"token_embd": (VOCABULARY, WIDTH), "output_norm": (WIDTH,), "output": (VOCABULARY, WIDTH)}
LARGEST = WIDTH * FEED_FORWARD
POLL_SECONDS = 0.005
COLUMNS = (
    "Input GB",
    "Type",
    "llama-quantize s",
    "with fsync s",
    "cubequant s",
    "Ratio",
    "Ratio with fsync",
    "llama-quantize MB",
    "cubequant MB",
    "Largest tensor MB",
)


@dataclass
class Run:
    """The seconds of a program and of an fsync after it, and its peak anonymous bytes."""

    seconds: float
    fsync: float
    memory: int


def write_model(path: Path, layers: int) -> None:
    """Write one tensor at a time."""
    shapes = ENDS | {f"blk.{i}.{name}": s for i in range(layers) for name, s in LAYER.items()}
    # Drawing gigabytes is slow, so the matrices are overlapping slices of one draw.
    draw = np.random.default_rng(0).standard_normal(LARGEST + len(shapes), np.float32)
    pool = (0.02 * draw).astype(np.float16)
    tensors = {
        name: pool[i : i + np.prod(shape)].reshape(shape) if shape[1:] else np.ones(shape, "f4")
        for i, (name, shape) in enumerate(shapes.items())
    }
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(layers)
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("none")
    for name, values in tensors.items():
        writer.add_tensor_info(f"{name}.weight", values.shape, values.dtype, values.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for values in tensors.values():
        writer.write_tensor_data(values)
    writer.close()


def model(work: Path, gigabytes: float) -> Path:
    """Give the file whose number of layers comes nearest to a size."""
    layer, ends = (2 * sum(int(np.prod(s)) for s in part.values()) for part in (LAYER, ENDS))
    layers = max(1, round((gigabytes * 1e9 - ends) / layer))
    path = work / f"random-{layers}-layers.gguf"
    if not path.exists():
        write_model(path.with_suffix(".partial"), layers)
        path.with_suffix(".partial").rename(path)
    return path


def anonymous_bytes(pid: int) -> int:
    """Leave out mapped files, which the kernel can drop. A process that has ended gives 0."""
    match = re.search(r"RssAnon:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(match[1]) if match else 0


def measure(command: list[object], source: Path, out: Path) -> Run:
    """Run a quantizer with its input cached, no dirty pages and no old output."""
    out.unlink(missing_ok=True)
    with source.open("rb", buffering=0) as file:
        while file.read(1 << 24):
            pass
    os.sync()
    words, memory = [str(word) for word in command], 0
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(words, stdout=log, stderr=log)  # noqa: S603
        while process.poll() is None:
            memory = max(memory, anonymous_bytes(process.pid))
            time.sleep(POLL_SECONDS)
        finished = time.perf_counter()
        if process.returncode != 0:
            log.seek(0)
            sys.exit(f"{' '.join(words)} failed:\n{log.read()[-2000:].decode(errors='replace')}")
    with out.open("rb") as written:
        os.fsync(written.fileno())
    return Run(finished - start, time.perf_counter() - finished, memory)


def tensor_types(path: Path) -> dict[str, int]:
    """Give the type of each tensor."""
    return {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}


def compare(options: argparse.Namespace, source: Path, kind: str) -> list[str]:
    """Give a row of the table. A ratio is our time over llama-quantize's."""
    out = options.work / "quantized.gguf"
    pure = "--pure", "--output-tensor-type", kind, "--token-embedding-type", kind
    peer = [options.llama_cpp / "llama-quantize", *pure, source, out, kind, options.threads]
    theirs, types = measure(peer, source, out), tensor_types(out)
    flags = "--scheme", kind, "--uniform", "-o", out, "--threads", options.threads
    ours = measure([options.cubequant, "quantize", source, *flags], source, out)
    if tensor_types(out) != types:
        sys.exit(
            f"the two {kind} files differ in their tensors' types, so the times do not compare"
        )
    out.unlink()
    # cubequant syncs its output itself, and llama-quantize does not.
    synced = theirs.seconds + theirs.fsync
    times = theirs.seconds, synced, ours.seconds
    ratios = ours.seconds / theirs.seconds, ours.seconds / synced
    return [
        f"{source.stat().st_size / 1e9:.2f}",
        kind,
        *(f"{figure:.2f}" for figure in (*times, *ratios)),
        *(f"{size / 1e6:.0f}" for size in (theirs.memory, ours.memory, 2 * LARGEST)),
    ]


def show(cells: list[str]) -> None:
    """Print a row of a Markdown table."""
    padded = (cell.rjust(len(title)) for cell, title in zip(cells, COLUMNS, strict=True))
    sys.stdout.write(f"| {' | '.join(padded)} |\n")
    sys.stdout.flush()


def main() -> None:
    """Print a row for each size and type."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cubequant", type=Path, required=True, help="the built command")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="llama.cpp's bin folder")
    parser.add_argument("--work", type=Path, required=True, help="where the inputs are cached")
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[1])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--types", nargs="+", default=["q8_0", "q4_k"])
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    show(list(COLUMNS))
    show(["-" * len(title) for title in COLUMNS])
    for gigabytes in options.gigabytes:
        source = model(options.work, gigabytes)
        for kind in options.types:
            show(compare(options, source, kind))


if __name__ == "__main__":
    main()
