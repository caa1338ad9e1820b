"""The model that every owner quantizes, and the part of its output that is kept."""

import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

Case = TypeVar("Case")

DOWN = "model.layers.0.mlp.down_proj"
OUT = "model.layers.0.self_attn.o_proj"
NORM = "model.norm"
VOCABULARY = 16


def tiny_llama(dtype: torch.dtype, **overrides: object) -> LlamaForCausalLM:
    """Make a Llama in which `DOWN` is 32 x 128, with a bias, and `OUT` is 32 x 64."""
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": 32,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
    }
    model = LlamaForCausalLM(LlamaConfig(**settings | overrides))
    for name, parameter in model.named_parameters():
        values = parameter.data.normal_(0, 0.05)
        if name.endswith(("down_proj.weight", "o_proj.weight")):
            # Rows of different sizes and centres, so that a misplaced scale or zero point shows.
            values += 0.03 * torch.randn(len(values), 1)
            values *= 2 ** torch.empty(len(values), 1).uniform_(-2, 2)
    return model.to(dtype).eval()


def add_one_sided_rows(model: LlamaForCausalLM) -> None:
    """Put zero points at both ends of their range, at several places in a packed word."""
    for name, parameter in model.named_parameters():
        if name.endswith(("down_proj.weight", "o_proj.weight")):
            # Fields 10 and 21 straddle words at 3 bits.
            for row in (0, 2, 3, 10, 15, 21, 31):
                parameter.data[row].abs_()
            for row in (4, 17):
                parameter.data[row].abs_().neg_()


def save_source(model: LlamaForCausalLM) -> str:
    """Save a float model, with the tokenizer that the owners' loaders insist on."""
    folder = tempfile.mkdtemp(dir=".")
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}, "0"))
    roles = {f"{role}_token": str(i) for i, role in enumerate(("pad", "bos", "eos"))}
    PreTrainedTokenizerFast(tokenizer_object=words, **roles).save_pretrained(folder)
    return folder


def kept(names: Iterable[str], layers: Iterable[str]) -> list[str]:
    """Choose the tensors of `layers`, and one norm."""
    prefixes = tuple(f"{layer}." for layer in (*layers, NORM))
    return [name for name in names if name.startswith(prefixes)]


def excerpt(saved: Path, folder: Path, layers: Iterable[str]) -> None:
    """Copy a checkpoint's configuration and the tensors of `layers`: all of it is too large."""
    for name in ("config.json", "quantize_config.json", "hf_quant_config.json"):
        if (saved / name).exists():
            shutil.copy(saved / name, folder)
    with safe_open(saved / "model.safetensors", "pt") as file:
        tensors = {name: file.get_tensor(name) for name in kept(file.keys(), layers)}
        save_file(tensors, folder / "model.safetensors", file.metadata())


def write_cases(
    cases: Mapping[str, Case], make: Callable[[Case, Path], Mapping[str, torch.Tensor]]
) -> None:
    """Have `make` fill each case's folder, and save the layers' values that it returns."""
    out, seed = Path(sys.argv[1]), int(sys.argv[2])
    for name, case in cases.items():
        # Seeded by name, so that a new case leaves the others as they are.
        torch.manual_seed(zlib.crc32(f"{name} {seed}".encode()))
        folder = out / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        expected = {
            f"{layer}.weight": values.detach().contiguous()
            for layer, values in make(case, folder).items()
        }
        save_file(expected, folder / "expected.safetensors")
