"""Run compressed-tensors folders of each language model's architecture in transformers."""

from collections.abc import Iterator
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from checks.common import CommandError, Result, Setup, compare, distance, run
from checks.tiny_llms import MODELS

NAMES = ("llama", "mistral", "qwen2", "qwen3", "qwen3-moe", "gemma3")
# A misplaced tensor gives about 1.
MOST_ERROR = 0.25


def loaded(folder: Path) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """Give a model's parameters and logits. The file's tensors must be exactly those it needs."""
    with redirect_stderr(StringIO()), torch.no_grad():
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        if problems := {kind: sorted(names)[:3] for kind, names in report.items() if names}:
            message = f"transformers reports {problems}"
            raise CommandError(message)
        # The first pass decompresses the weights.
        logits = model(torch.arange(5, 45)[None]).logits
    return {name: values.detach() for name, values in model.named_parameters()}, logits


def check_folder(setup: Setup, subject: str, source: Path, options: tuple[object, ...]) -> Result:
    """Require the weights that we decode from the folder, and logits near the source's."""
    packed, decoded = (setup.scratch / f"{subject} {end}" for end in ("packed", "decoded"))
    try:
        run(setup.cubequant, "quantize", source, *options, "-o", f"{packed}/", "--backend", "flex")
        run(setup.cubequant, "dequantize", packed, "-o", f"{decoded}/")
        (found, logits), wanted = loaded(packed), loaded(decoded)[0]
    except CommandError as error:
        return Result(subject, str(error), passed=False)
    # transformers rounds the experts to the type of their scales as it decodes them.
    stored = load_file(packed / "model.safetensors")
    narrow = next(values.dtype for name, values in stored.items() if name.endswith("weight_scale"))
    wanted |= {
        name: values.to(narrow).float() for name, values in wanted.items() if "experts" in name
    }
    same = compare(subject, {name: found[name] for name in wanted}, wanted)
    change = distance(logits, loaded(source)[1])
    figure = f"{same.figure}; logits are {change:.3f} from the source's"
    return Result(subject, figure, same.passed and 0 < change < MOST_ERROR)


def check(setup: Setup) -> Iterator[Result]:
    """Export each model plainly, calibrated, and calibrated to a budget."""
    data = "--calibrate", setup.text, "--windows", 4
    ways = {
        "plain": ("--scheme", "uint6-g32"),
        "calibrated": ("--scheme", "uint6-g32", *data),
        "budget": ("--bits", 7, *data),
    }
    for name in NAMES:
        source = MODELS[name].save(setup, name)
        for way, options in ways.items():
            yield check_folder(setup, f"{name} {way}", source, options)
