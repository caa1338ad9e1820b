"""Load our compressed-tensors exports with transformers."""

from collections.abc import Iterator
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from checks.common import MODEL, CommandError, Result, Setup, compare, model_folder

SCHEMES = ("int4-g32", "uint4-g32", "int8-channel", "int3-g32", "int8", "e4m3-channel")
SENTENCE = "Weights of 4 bits, in groups of 32."


def random_llama(setup: Setup) -> Path:
    """Save a small model with biases, layers that are not square, and a head of its own."""
    torch.manual_seed(setup.seed)
    config = LlamaConfig(
        vocab_size=160,
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        mlp_bias=True,
        tie_word_embeddings=False,
    )
    model, folder = LlamaForCausalLM(config), setup.scratch / "random"
    for parameter in model.parameters():
        parameter.data.normal_(0.01, 0.05)
    with redirect_stderr(StringIO()):
        model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def check_export(setup: Setup, source: Path, scheme: str, export: Path) -> Result:
    """Require our own format's values in quantized layers, and the source's everywhere else."""
    subject, own = export.name, setup.scratch / f"{export.name}.safetensors"
    try:
        setup.quantize(source, f"{scheme} --uniform", f"{export}/")
        setup.quantize(source, f"{scheme} --uniform", own)
        decoded = setup.dequantize(own)
    except CommandError as error:
        return Result(subject, str(error), passed=False)
    # Hides the progress bars of compressed-tensors.
    with redirect_stderr(StringIO()), torch.no_grad():
        model, report = AutoModelForCausalLM.from_pretrained(
            export, dtype=torch.float32, output_loading_info=True
        )
        # The first pass decompresses the weights.
        model(torch.tensor([[1, 2]]))
    if problems := {kind: sorted(names)[:3] for kind, names in report.items() if names}:
        return Result(subject, f"transformers reports {problems}", passed=False)
    found, wanted = {}, {}
    for name, values in load_file(source / "model.safetensors").items():
        layer, role = name.rsplit(".", 1)
        quantized = role == "weight" and hasattr(model.get_submodule(layer), "weight_scale")
        if name.endswith("_proj.weight") and not quantized:
            return Result(subject, f"{name} is not quantized", passed=False)
        found[name] = model.get_parameter(name).detach()
        wanted[name] = decoded[name] if quantized else values.float()
    return compare(subject, found, wanted)


def check(setup: Setup) -> Iterator[Result]:
    """Export a random model in every scheme, and a real one in the first."""
    source = random_llama(setup)
    for scheme in SCHEMES:
        yield check_export(setup, source, scheme, setup.scratch / f"random-{scheme}")
    source, export = model_folder(), setup.scratch / f"{Path(MODEL).name}-{SCHEMES[0]}"
    yield check_export(setup, source, SCHEMES[0], export)
    found, wanted = (AutoTokenizer.from_pretrained(f).encode(SENTENCE) for f in (export, source))
    yield Result("tokenizer", f"{len(found)} tokens for {len(wanted)}", found == wanted)
