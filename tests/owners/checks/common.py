"""What the checks share: their options, our command, and the comparison of tensors."""

import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M"


class CommandError(Exception):
    """A program exited with an error."""


@dataclass
class Result:
    """One line of the report."""

    subject: str
    figure: str
    passed: bool


@dataclass
class Setup:
    """The options of `check.py`. `work` lasts between runs, and `scratch` for one check."""

    cubequant: Path
    llm: Path
    llama_cpp: Path
    text: Path
    work: Path
    windows: int
    seed: int
    scratch: Path

    def quantize(self, source: Path, how: str | Path, out: Path | str) -> None:
        """Run `cubequant quantize` with a recipe's file, or with a scheme and any options."""
        options = ["--recipe", how] if isinstance(how, Path) else ["--scheme", *how.split()]
        run(self.cubequant, "quantize", source, *options, "-o", out, "--backend", "flex")

    def dequantize(self, source: Path) -> dict[str, torch.Tensor]:
        """Give the tensors that `cubequant dequantize` decodes."""
        out = self.scratch / "decoded.safetensors"
        run(self.cubequant, "dequantize", source, "-o", out, "--dtype", "f32")
        tensors: dict[str, torch.Tensor] = load_file(out)
        out.unlink()
        return tensors


def run(*command: object) -> subprocess.CompletedProcess[str]:
    """Run a program and collect its output."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, errors="replace", check=False)  # noqa: S603
    if done.returncode != 0:
        message = f"`{' '.join(words)}` exited with {done.returncode}: {done.stderr[-1000:]}"
        raise CommandError(message.strip())
    return done


def distance(found: torch.Tensor, wanted: torch.Tensor) -> float:
    """Give the error's norm over that of the wanted values."""
    return float((found.double() - wanted.double()).norm() / wanted.double().norm())


def model_folder() -> Path:
    """Download `MODEL`, unless it is cached."""
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


def compare(
    subject: str, found: Mapping[str, torch.Tensor], wanted: Mapping[str, torch.Tensor]
) -> Result:
    """Require the same names, shapes and values, once `found` is rounded to the wanted types."""
    if names := found.keys() ^ wanted.keys():
        return Result(subject, f"missing or extra: {', '.join(sorted(names)[:5])}", passed=False)
    differing = {}
    for name, values in wanted.items():
        if found[name].shape != values.shape:
            shapes = f"{list(found[name].shape)}, not {list(values.shape)}"
            return Result(subject, f"{name} has shape {shapes}", passed=False)
        if count := int((found[name].to(values.dtype) != values).sum()):
            differing[name] = count
    total = sum(values.numel() for values in wanted.values())
    figure = f"{sum(differing.values())} of {total} values differ"
    if differing:
        name = next(iter(differing))
        most = (found[name].float() - wanted[name].float()).abs().max()
        figure += f", first in {name} by up to {most:.3g}"
    return Result(subject, figure, passed=total > 0 and not differing)
