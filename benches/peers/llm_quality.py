#!/usr/bin/env python3
"""Perplexity and KL of other libraries' quantizers, under the protocol in docs/quality.md.

Prints one JSON line a method. Needs llmcompressor, auto-round, torchao, hqq, bitsandbytes and gguf.
"""

import argparse
import copy
import json
import math
import re
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_model
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from llm_methods import METHODS, Job

MODEL = "HuggingFaceTB/SmolLM2-135M"
WINDOW = 512
CALIBRATION_WINDOWS = 64


def emit(line: Mapping[str, object]) -> None:
    """Print one JSON line at once, so that an interrupted run keeps its results."""
    sys.stdout.write(json.dumps(line) + "\n")
    sys.stdout.flush()


def peak_bytes() -> int:
    """Give the most memory held since the last call, by Linux's count."""
    status = Path("/proc/self/status").read_text(encoding="utf-8")
    Path("/proc/self/clear_refs").write_text("5", encoding="utf-8")
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def method(text: str) -> tuple[str, int, int]:
    """Read NAME:BITS:GROUP."""
    found = re.fullmatch(rf"({'|'.join(METHODS)}):([2-8]):([1-9]\d*)", text)
    if not found:
        message = f"expected NAME:BITS:GROUP with a name of {list(METHODS)}, got {text}"
        raise argparse.ArgumentTypeError(message)
    return found[1], int(found[2]), int(found[3])


def windows(tokenizer: PreTrainedTokenizerBase, path: Path, count: int) -> Tensor:
    """Give the first windows of a text, one to a row."""
    text = path.read_text(encoding="utf-8-sig")
    ids = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
    if not 0 < count * WINDOW <= ids.numel():
        sys.exit(f"{path} has {ids.numel()} tokens, and {count} windows are asked for")
    return ids[0, : count * WINDOW].view(count, WINDOW)


def log_probs(model: PreTrainedModel, window: Tensor) -> Tensor:
    """Give the model's prediction for each token but the first."""
    return model(window[None], use_cache=False).logits[0, :-1].log_softmax(-1)


def quality(model: PreTrainedModel, text: Tensor, reference: list[Tensor]) -> dict[str, float]:
    """Score a model against the float one's predictions."""
    loss = kl = 0.0
    for window, expected in zip(text, reference, strict=True):
        actual = log_probs(model, window)
        loss -= float(actual.gather(1, window[1:, None]).mean())
        kl += float((expected.exp() * (expected - actual)).sum(-1).mean())
    return {"perplexity": math.exp(loss / len(text)), "kl": kl / len(text)}


def main() -> None:
    """Measure each chosen method on a fresh model."""
    parser = argparse.ArgumentParser(description=f"Measure other libraries on {MODEL}.")
    parser.add_argument("text", type=Path, help="the evaluation text file")
    parser.add_argument("calibration", type=Path, help="the calibration text file")
    parser.add_argument("methods", type=method, nargs="*", help="such as gptq:4:64")
    parser.add_argument("--weights", type=Path, help="also score this file of float weights")
    parser.add_argument("--model", default=MODEL, help="its name on the hub, or its folder")
    parser.add_argument("--device", default="cpu", help="such as cuda")
    parser.add_argument("--windows", type=int, default=32, help=f"of {WINDOW} tokens, to score")
    parser.add_argument("--ggml", type=Path, help="the folder with libggml-base.so")
    parser.add_argument("--iterations", type=int, default=200, help="of auto_round, for each block")
    args = parser.parse_intermixed_args()

    torch.set_grad_enabled(mode=False)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = windows(tokenizer, args.text, args.windows).to(args.device)
    calibration = windows(tokenizer, args.calibration, CALIBRATION_WINDOWS)
    floats = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    reference = [log_probs(floats, window) for window in text]
    if args.weights:
        model = copy.deepcopy(floats)
        load_model(model, args.weights)
        emit({"method": args.weights.stem} | quality(model, text, reference))
    for name, bits, group in args.methods:
        model = copy.deepcopy(floats)
        job = Job(model, tokenizer, bits, group, calibration, args.ggml, args.iterations)
        peak_bytes()
        held, start = peak_bytes(), time.monotonic()
        figures = {
            "bits_per_weight": METHODS[name](job),
            "seconds": time.monotonic() - start,
            "memory_rise_bytes": peak_bytes() - held,
        }
        figures |= quality(job.model.to(args.device), text, reference)
        emit({"method": f"{name}:{bits}:{group}"} | figures)


if __name__ == "__main__":
    main()
