#!/usr/bin/env python3
"""Perplexity and KL of simple quantizers on SmolLM2-135M, under the protocol in docs/quality.md.

Usage: llm_quality.py TEXT [WINDOWS] [NAME ...], where TEXT is the evaluation text file.
Prints one JSON line a method.
Needs torch, transformers, hqq and gguf.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M"
WINDOW = 512


def symmetric(weight: Tensor, bits: int, group: int) -> Tensor:
    """Round to a narrow symmetric grid scaled by each group's largest magnitude."""
    blocks = weight.reshape(-1, group)
    top = 2 ** (bits - 1) - 1
    scale = blocks.abs().amax(1, keepdim=True).clamp_min(1e-30) / top
    return ((blocks / scale).round().clamp(-top, top) * scale).view_as(weight)


def affine(weight: Tensor, bits: int, group: int) -> Tensor:
    """Round to an unsigned grid that spans each group's range and zero."""
    blocks = weight.reshape(-1, group)
    top = 2**bits - 1
    low = blocks.amin(1, keepdim=True).clamp_max(0)
    high = blocks.amax(1, keepdim=True).clamp_min(0)
    scale = (high - low).clamp_min(1e-30) / top
    zero = (-low / scale).round()
    codes = ((blocks / scale).round() + zero).clamp(0, top)
    return ((codes - zero) * scale).view_as(weight)


def hqq(weight: Tensor, bits: int, group: int) -> Tensor:
    """Round with HQQ's optimized zero points."""
    from hqq.core.quantize import Quantizer  # noqa: PLC0415 - only this method needs it

    codes, meta = Quantizer.quantize(
        weight, nbits=bits, group_size=group, axis=1, optimize=True, bitpack=False, device="cpu"
    )
    return ((codes - meta["zero"]) * meta["scale"]).reshape(weight.shape).float()


def ggml(weight: Tensor, name: str) -> Tensor:
    """Round to the ggml block type `name`."""
    import gguf  # noqa: PLC0415 - only this method needs it

    kind = gguf.GGMLQuantizationType[name]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))


METHODS: dict[str, Callable[[Tensor], Tensor]] = {
    "int8-channel": lambda w: symmetric(w, 8, w.shape[1]),
    "int4-g32": lambda w: symmetric(w, 4, 32),
    "uint4-g64": lambda w: affine(w, 4, 64),
    "hqq uint4-g64": lambda w: hqq(w, 4, 64),
    "q4_0": lambda w: ggml(w, "Q4_0"),
}


def emit(line: Mapping[str, object]) -> None:
    """Print one JSON line at once, so that an interrupted run keeps its results."""
    sys.stdout.write(json.dumps(line) + "\n")
    sys.stdout.flush()


def parse_arguments() -> argparse.Namespace:
    """Check the command line before the model takes time to load."""
    parser = argparse.ArgumentParser(description=f"Measure simple quantizers on {MODEL}.")
    parser.add_argument("text", type=Path, help="the evaluation text file")
    parser.add_argument(
        "windows", type=int, nargs="?", default=32, help=f"windows of {WINDOW} tokens (default: 32)"
    )
    parser.add_argument("names", nargs="*", help=f"any of {list(METHODS)} (default: all)")
    args = parser.parse_args()
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    if args.windows < 1:
        parser.error("windows must be at least 1")
    if unknown := [name for name in args.names if name not in METHODS]:
        parser.error(f"unknown methods {unknown}; choose from {list(METHODS)}")
    return args


def main() -> None:
    """Measure the float model, then each chosen method."""
    args = parse_arguments()
    count, text = args.windows, args.text.read_text(encoding="utf-8")
    torch.set_grad_enabled(mode=False)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
    if ids.numel() < count * WINDOW:
        sys.exit(f"{args.text} has {ids.numel()} tokens, and {count * WINDOW} are needed")
    windows = ids[0, : count * WINDOW].view(count, 1, WINDOW)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    linears = [m for m in model.model.layers.modules() if isinstance(m, torch.nn.Linear)]
    floats = [layer.weight.detach().clone() for layer in linears]

    def log_probs(window: Tensor) -> Tensor:
        return model(window).logits[0, :-1].log_softmax(-1)

    def loss(logp: Tensor, window: Tensor) -> float:
        return -float(logp.gather(1, window[0, 1:, None]).mean())

    reference = [log_probs(window) for window in windows]
    mean = sum(map(loss, reference, windows)) / count
    emit({"method": "float", "windows": count, "perplexity": math.exp(mean)})

    for name in args.names or METHODS:
        for layer, weight in zip(linears, floats, strict=True):
            layer.weight.copy_(METHODS[name](weight.clone()))
        total = kl = 0.0
        for window, expected in zip(windows, reference, strict=True):
            logp = log_probs(window)
            total += loss(logp, window)
            kl += (expected.exp() * (expected - logp)).sum(-1).mean().item()
        perplexity = math.exp(total / count)
        emit({"method": name, "windows": count, "perplexity": perplexity, "kl": kl / count})


if __name__ == "__main__":
    main()
