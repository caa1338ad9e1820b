"""Decode fresh checkpoints of every owner."""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file

from checks.common import CommandError, Result, Setup, compare, run
from makers import ggml_types

PLAIN = ("bias", "norm.weight", "input_scale", "input_global_scale", "activation_scale", "k_scale")


def wanted(case: Path) -> dict[str, torch.Tensor]:
    """Give the owner's decoded layers, and the tensors that it stored beside them."""
    plain = {
        name: values
        for shard in case.glob("model*.safetensors")
        for name, values in load_file(shard).items()
        if name.endswith(PLAIN)
    }
    return {**plain, **load_file(case / "expected.safetensors")}


def check(setup: Setup) -> Iterator[Result]:
    """Compare each case with what its owner decodes."""
    cases = setup.scratch / "checkpoints"
    run(sys.executable, Path(__file__).parents[1] / "make_checkpoints.py", cases, setup.seed)
    for case in sorted(cases.iterdir()):
        try:
            yield compare(
                case.name, setup.dequantize(next(case.glob("*.gguf"), case)), wanted(case)
            )
        except CommandError as error:
            yield Result(case.name, str(error), passed=False)


def check_ggml_types(setup: Setup) -> Iterator[Result]:
    """Decode 65,536 points of each grid, which leave none of the 2,048 out."""
    torch.manual_seed(setup.seed)
    folder = setup.scratch / "ggml-types"
    folder.mkdir()
    values = ggml_types.make((512, 1024), folder)
    found = setup.dequantize(folder)
    for layer, expected in values.items():
        yield compare(layer, {layer: found[f"{layer}.weight"]}, {layer: expected})
