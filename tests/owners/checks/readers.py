"""Decode fresh checkpoints of every owner."""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file

from checks.common import CommandError, Result, Setup, compare, run


def wanted(case: Path) -> dict[str, torch.Tensor]:
    """Give the owner's decoded layers, and the tensors that it stored beside them."""
    plain = {
        name: values
        for shard in case.glob("model*.safetensors")
        for name, values in load_file(shard).items()
        if name.endswith((".bias", "norm.weight", ".input_scale", ".input_global_scale"))
    }
    return {**plain, **load_file(case / "expected.safetensors")}


def check(setup: Setup) -> Iterator[Result]:
    """Compare each case with what its owner decodes."""
    cases = setup.scratch / "checkpoints"
    run(sys.executable, Path(__file__).parents[1] / "make_checkpoints.py", cases, setup.seed)
    for case in sorted(cases.iterdir()):
        try:
            yield compare(case.name, setup.dequantize(case), wanted(case))
        except CommandError as error:
            yield Result(case.name, str(error), passed=False)
