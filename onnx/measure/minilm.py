#!/usr/bin/env python3
"""Compares imports of all-MiniLM-L6-v2 with onnxruntime. `checks/onnx minilm` runs both steps.

minilm.py prepare FOLDER downloads the model, and quantizes it in onnxruntime's ways.
minilm.py compare FOLDER PROGRAM prints a table, and fails if a figure is out of bounds.
"""

import logging
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TEXT = Path(__file__).parents[2] / "LICENSE-APACHE"
THREADS = len(os.sched_getaffinity(0))
SHAPES = [(1, 16), (1, 128)]
ROUNDS, SECONDS = 3, 0.15
AGREEMENT = 0.99
# Each import of `measure`, and the file that onnxruntime runs beside it.
IMPORTS = {
    "stock": "model",
    "model": "model",
    "int8-channel": "model",
    "uint4-g32": "model",
    "model_quantized": "model_quantized",
    "exact": "model_quantized",
    "qdq": "qdq",
    "nbits": "nbits",
}
Floats = NDArray[np.floating[Any]]


def tokens(folder: Path, shape: tuple[int, int], start: int = 0) -> NDArray[np.int64]:
    """Cut sentences of one length from the text."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    words = [x for line in TEXT.read_text().splitlines() for x in tokenizer.encode(line).ids]
    special = [tokenizer.token_to_id(name) for name in ("[CLS]", "[SEP]", "[PAD]")]
    inner = np.array([x for x in words if x not in special][start:][: shape[0] * (shape[1] - 2)])
    ends = np.ones((shape[0], 1), np.int64)
    return np.hstack([ends * special[0], inner.reshape(shape[0], -1), ends * special[1]])


def feed(ids: NDArray[np.int64]) -> dict[str, NDArray[np.int64]]:
    """Give the model's three inputs."""
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


class Batches:
    """Calibration data, from a later part of the text than is measured."""

    def __init__(self, folder: Path) -> None:
        """Hold one batch."""
        self.left = [feed(tokens(folder, (6, 128), start=1100))]

    def get_next(self) -> dict[str, NDArray[np.int64]] | None:
        """Give the next batch."""
        return self.left.pop() if self.left else None


def prepare(folder: Path) -> None:
    """Write the four ONNX files."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("onnx/model.onnx", "onnx/model_quantized.onnx", "tokenizer.json"):
        shutil.copyfile(hf_hub_download(REPOSITORY, name), folder / Path(name).name)
    operators = ("MatMul", "Gather")
    # The quantizer declares this opset, and does not convert to it.
    model = onnx.version_converter.convert_version(onnx.load(folder / "model.onnx"), 21)
    blocks = MatMulNBitsQuantizer(
        model, block_size=32, is_symmetric=True, accuracy_level=4, op_types_to_quantize=operators
    )
    blocks.process()
    blocks.model.save_model_to_file(str(folder / "nbits.onnx"))
    quantization.quantize_static(
        folder / "model.onnx",
        folder / "qdq.onnx",
        Batches(folder),
        op_types_to_quantize=list(operators),
        activation_type=quantization.QuantType.QUInt8,
    )


def peer(path: Path, ids: NDArray[np.int64]) -> tuple[Floats, float]:
    """Give onnxruntime's output and its median time in milliseconds."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options)
    [output], times = session.run(None, feed(ids)), list[float]()
    while sum(times) < SECONDS:
        start = time.perf_counter()
        session.run(None, feed(ids))
        times.append(time.perf_counter() - start)
    return output, 1000 * statistics.median(times)


def ours(program: str, name: str, ids: NDArray[np.int64]) -> tuple[Floats, float, int]:
    """Give the same for an import, and the bytes of its weights."""
    command = [program, name, str(SECONDS), str(len(ids)), *map(str, ids.flat)]
    words = subprocess.check_output(command, text=True).split()  # noqa: S603
    return np.array(words[2:], float).reshape(*ids.shape, -1), float(words[0]), int(words[1])


def cosine(a: Floats, b: Floats) -> float:
    """Give the mean cosine between the sentences' embeddings."""
    a, b = (x.mean(1) / np.linalg.norm(x.mean(1), axis=1, keepdims=True) for x in (a, b))
    return float((a * b).sum(1).mean())


def compare(folder: Path, program: str) -> None:
    """Run each import in turns with onnxruntime."""
    batches, failed = [tokens(folder, shape) for shape in SHAPES], []
    texts = tokens(folder, (8, 32))
    reference = peer(folder / "model.onnx", texts)[0]
    sys.stdout.write(
        f"{THREADS} threads. import | file MB | weights MB | cosine with onnxruntime | with floats"
        f" | onnxruntime's with floats | ms and onnxruntime's for each of {SHAPES}\n"
    )
    for name, stem in IMPORTS.items():
        path, times = folder / f"{stem}.onnx", []
        for ids in batches:
            rounds = [(ours(program, name, ids), peer(path, ids)) for _ in range(ROUNDS)]
            times += [statistics.median(side[1] for side in x) for x in zip(*rounds, strict=True)]
        (output, _, size), (expected, _) = ours(program, name, texts), peer(path, texts)
        file_size, peer_cosine = path.stat().st_size, cosine(expected, reference)
        cosines = cosine(output, expected), cosine(output, reference), peer_cosine
        cells = [f"{x / 1e6:.2f}" for x in (file_size, size)] + [f"{x:.4f}" for x in cosines]
        sys.stdout.write(" | ".join([name, *cells, *(f"{x:.1f}" for x in times)]) + "\n")
        # An import may lose a quarter more than onnxruntime does. Our recipes have fixed bounds.
        loss = {"int8-channel": 0.002, "uint4-g32": 0.05}.get(name, 1.25 * (1 - peer_cosine) + 1e-5)
        agrees = name in {"int8-channel", "uint4-g32"} or cosines[0] > AGREEMENT
        if size > 1.05 * file_size or not agrees or not 1 - cosines[1] <= loss:
            failed.append(name)
    if failed:
        sys.exit(f"out of bounds: {failed}")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    if sys.argv[1] == "prepare":
        prepare(Path(sys.argv[2]))
    else:
        compare(Path(sys.argv[2]), sys.argv[3])
