#!/usr/bin/env python3
"""Time calibration for each block of a random Llama-8B-shaped model, beside llm-compressor's GPTQ.

Each method quantizes a short model and a longer one, after a run that compiles and tunes its
kernels. The difference leaves out what does not grow with depth.
"""
# ruff: noqa: PLC0415 - only the peer needs its libraries

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

VOCABULARY, WINDOW, HEAD_SIZE, GROUP = 2048, 512, 128, 128
DEPTHS = (1, 3)


def write_model(folder: Path, blocks: int, width: int) -> None:
    """Write a model with Llama 3 8B's proportions, and a tokenizer with a token for each number."""
    inner, key_width = width * 7 // 2, width // 4
    layer = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (key_width, width),
        "self_attn.v_proj": (key_width, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    shapes = {f"model.layers.{i}.{name}": s for i in range(blocks) for name, s in layer.items()}
    table = (VOCABULARY, width)
    shapes |= {"model.embed_tokens": table, "model.norm": (width,), "lm_head": table}
    random = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": 0.02 * random.standard_normal(shape, np.float32) + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    folder.mkdir()
    halves = {name: values.astype(np.float16) for name, values in tensors.items()}
    save_file(halves, folder / "model.safetensors", {"format": "pt"})
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": blocks,
        "num_attention_heads": width // HEAD_SIZE,
        "num_key_value_heads": key_width // HEAD_SIZE,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "tie_word_embeddings": False,
    }
    words = {str(token): token for token in range(VOCABULARY)}
    tokenizer = {
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "0"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def ours(options: argparse.Namespace, method: str, model: Path, text: Path) -> float:
    """Time the whole command, with its reading and writing."""
    command = [options.cubequant, "quantize", model, "--scheme", f"uint4-g{GROUP}", "--force"]
    command += ["--calibrate", text, "--windows", str(options.windows), "--method", method]
    command += ["--backend", options.backend, "-o", model.with_name("output")]
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)  # noqa: S603
    return time.perf_counter() - start


def llm_compressor(model: Path, text: Path) -> float:
    """Time its GPTQ in bf16 with its defaults, on a model that is loaded and is not saved."""
    import torch
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    from llm_methods import Job, gptq

    ids = torch.tensor([int(word) for word in text.read_text().split()]).view(-1, WINDOW)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(model / "tokenizer.json"), pad_token="0")  # noqa: S106
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    start = time.perf_counter()
    gptq(Job(loaded, tokenizer, 4, GROUP, ids, None, 0))
    return time.perf_counter() - start


def main() -> None:
    """Print a table of seconds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cubequant", type=Path, help="the command")
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--methods", default="gptq,yaqa,llm-compressor")
    parser.add_argument("--windows", type=int, default=64, help="of 512 tokens")
    parser.add_argument("--width", type=int, default=4096, help="a multiple of 512")
    options = parser.parse_args()
    methods = {
        "gptq": partial(ours, options, "gptq"),
        "yaqa": partial(ours, options, "yaqa"),
        "llm-compressor": partial(llm_compressor),
    }
    with tempfile.TemporaryDirectory() as scratch:
        text, models = Path(scratch, "text.txt"), [Path(scratch, str(depth)) for depth in DEPTHS]
        tokens = np.random.default_rng(1).integers(VOCABULARY, size=options.windows * WINDOW)
        text.write_text(" ".join(map(str, tokens)))
        for model, depth in zip(models, DEPTHS, strict=True):
            write_model(model, depth, options.width)
        sys.stdout.write(f"| method | first run | {DEPTHS[0]} | {DEPTHS[1]} blocks | s a block |\n")
        for name in options.methods.split(","):
            first, short, long = (methods[name](model, text) for model in [models[0], *models])
            seconds = (first, short, long, (long - short) / (DEPTHS[1] - DEPTHS[0]))
            sys.stdout.write(f"| {name} | {' | '.join(f'{s:.1f}' for s in seconds)} |\n")
            sys.stdout.flush()


if __name__ == "__main__":
    main()
