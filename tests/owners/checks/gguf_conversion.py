"""Convert Hugging Face models to GGUF, and compare llama.cpp's results with transformers'."""

import json
from collections.abc import Iterator
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import gguf
import numpy as np
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from checks.common import MODEL, CommandError, Result, Setup, run
from checks.tiny_llms import MODELS
from checks.tiny_tokenizers import SAMPLE

WINDOW = 128
# llama-perplexity keeps 16 bits of each log-probability, down to this far below the best.
RANGE = 16
# In nats. The GELU of ggml is a table of f16 values.
TOLERANCE = 0.01


def log_probabilities(setup: Setup, file: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Give llama.cpp's first window of tokens, and its predictions over the second half."""
    out = setup.scratch / "logits.bin"
    window = "-c", WINDOW, "-b", WINDOW, "--chunks", 1, "-t", 1
    exact = "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--kl-divergence-base", out
    run(setup.llama_cpp / "llama-perplexity", "-m", file, "-f", setup.text, *window, *exact)
    header = np.fromfile(out, np.int32, count=3 + WINDOW, offset=8)
    rows = np.fromfile(out, np.uint16, offset=8 + header.nbytes).reshape(WINDOW // 2 - 1, -1)
    scale, least = rows[:, :4].copy().view(np.float32).T
    values = rows[:, 4 : 4 + header[1]] * scale[:, None] + least[:, None]
    return torch.from_numpy(header[3:]).long(), torch.from_numpy(values)


def same_predictions(setup: Setup, name: str, folder: Path, file: Path) -> Result:
    """Require transformers' log-probabilities for llama.cpp's tokens."""
    tokens, found = log_probabilities(setup, file)
    with redirect_stderr(StringIO()), torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        wanted = model(tokens[None]).logits[0, WINDOW // 2 : -1].log_softmax(-1)
    wanted = wanted.maximum(wanted.amax(-1, keepdim=True) - RANGE)
    most = float((found - wanted).abs().max())
    figure = f"off by at most {most:.2g} nats, of a spread of {float(wanted.std()):.2g}"
    return Result(f"{name} predictions", figure, most <= TOLERANCE)


def same_tokens(setup: Setup, name: str, folder: Path, file: Path) -> Result:
    """Require the tokenizer's own ids for an awkward text and a long one, BOS included."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = setup.text.read_text().strip()[:20_000].replace("<unk>", "") + SAMPLE
    if getattr(tokenizer.pre_tokenizer, "prepend_scheme", None) == "first":
        # llama.cpp puts a space after every added token, whatever the file says.
        text = text.split("<think>")[0]
    path = setup.scratch / "text.txt"
    path.write_bytes(text.encode())
    options = "--ids", "--log-disable", "--no-escape", "-f", path
    found = json.loads(run(setup.llama_cpp / "llama-tokenize", "-m", file, *options).stdout)
    wanted = tokenizer.encode(text).ids
    equal = sum(a == b for a, b in zip(found, wanted, strict=False))
    return Result(f"{name} tokens", f"{equal} of {len(wanted)} equal", found == wanted)


def same_special(name: str, folder: Path, file: Path) -> Result:
    """Require the chat template, and the token that ends an answer."""
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    fields = gguf.GGUFReader(file).fields
    end = fields["tokenizer.ggml.tokens"].contents(fields["tokenizer.ggml.eos_token_id"].contents())
    found = fields["tokenizer.chat_template"].contents(), end
    wanted = config["chat_template"], config["eos_token"]
    return Result(f"{name} template", f"answers end at {end}", found == wanted)


def same_when_packed_first(setup: Setup, name: str, folder: Path, floats: Path) -> Result:
    """Require llama-quantize's Q8_0 bytes from weights that were packed in transformers' order."""
    own, ours, theirs = (setup.scratch / end for end in ("own.safetensors", "a.gguf", "b.gguf"))
    recipe = setup.scratch / "recipe.toml"
    recipe.write_text('default = "none"\nrules = [{ pattern = "*_proj", scheme = "q8_0" }]')
    setup.quantize(folder, recipe, own)
    setup.quantize(own, "q8_0-mix", ours)
    run(setup.llama_cpp / "llama-quantize", floats, theirs, "q8_0")
    found, wanted = (
        {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(file).tensors}
        for file in (ours, theirs)
    )
    equal = len(found.items() & wanted.items())
    return Result(f"{name} packed", f"{equal} of {len(wanted)} tensors equal", found == wanted)


def check_model(setup: Setup, name: str, folder: Path) -> Iterator[Result]:
    """Convert one model without rounding it."""
    file = setup.scratch / "floats.gguf"
    try:
        run(setup.cubequant, "dequantize", folder, "-o", file)
        yield same_predictions(setup, name, folder, file)
        yield same_tokens(setup, name, folder, file)
        yield same_special(name, folder, file)
        yield same_when_packed_first(setup, name, folder, file)
    except CommandError as error:
        yield Result(name, str(error), passed=False)


def check(setup: Setup) -> Iterator[Result]:
    """Convert a tiny model of each architecture and rotary scaling, and a real one."""
    for name, tiny in MODELS.items():
        yield from check_model(setup, name, tiny.save(setup, name))
    real = snapshot_download(f"{MODEL}-Instruct", allow_patterns=["*.json", "model.safetensors"])
    yield from check_model(setup, "SmolLM2-135M-Instruct", Path(real))
