"""Run compressed-tensors folders of each language model's architecture in transformers."""

from collections.abc import Iterator
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from checks.common import CommandError, Result, Setup, distance, run
from checks.tiny_llms import MODELS

NAMES = ("llama", "mistral", "qwen2", "qwen3", "qwen3-moe", "gemma3")


def logits(folder: Path) -> torch.Tensor:
    """Run a model, which must have had a use for each tensor and a tensor for each parameter."""
    with redirect_stderr(StringIO()), torch.no_grad():
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        if problems := {kind: sorted(names)[:3] for kind, names in report.items() if names}:
            message = f"transformers reports {problems}"
            raise CommandError(message)
        result: torch.Tensor = model(torch.arange(5, 45)[None]).logits
    return result


def check_folder(setup: Setup, subject: str, source: Path, options: tuple[object, ...]) -> Result:
    """Require the logits of the folder's decoded weights, which must be near the source's."""
    packed, decoded = (setup.scratch / f"{subject} {end}" for end in ("packed", "decoded"))
    try:
        run(setup.cubequant, "quantize", source, *options, "-o", f"{packed}/", "--backend", "flex")
        run(setup.cubequant, "dequantize", packed, "-o", f"{decoded}/")
        found = logits(packed)
        errors = distance(found, logits(decoded)), distance(found, logits(source))
    except CommandError as error:
        return Result(subject, str(error), passed=False)
    figure = f"{errors[0]:.1e} from its decoded weights, {errors[1]:.3f} from the source"
    return Result(subject, figure, errors[0] < 1e-3 and 0 < errors[1] < 0.25)  # noqa: PLR2004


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
