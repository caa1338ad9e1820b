"""Collect cases and write them out."""

import json
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save

Array: TypeAlias = NDArray[Any]
Json: TypeAlias = dict[str, Any]
Shape: TypeAlias = tuple[int, ...]
Tensors: TypeAlias = Mapping[str, Array | torch.Tensor]
F32 = np.float32


class Suite:
    """Collects cases and their tensors. Identical inputs are stored once."""

    def __init__(self) -> None:
        """Start with no cases."""
        self.cases: list[Json] = []
        self.files: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        self._inputs: dict[tuple[object, ...], str] = {}

    def add(  # noqa: PLR0913, PLR0917 - one argument for each field of a case
        self,
        name: str,
        source: Json,
        params: Json,
        inputs: Tensors,
        outputs: Tensors,
        compare: str | Json = "exact",
    ) -> None:
        """Record one case. `name` is "family/op/detail"."""
        if any(case["name"] == name for case in self.cases):
            message = f"duplicate case {name}"
            raise ValueError(message)
        family, op, _ = name.split("/")
        stored = self.files[family]
        names: dict[str, dict[str, str]] = {"inputs": {}, "outputs": {}}
        for side, tensors in (("inputs", inputs), ("outputs", outputs)):
            for role, value in tensors.items():
                tensor, key = as_tensor(value), f"{name}/{role}"
                if side == "inputs":
                    data = tensor.flatten().view(torch.uint8).numpy().tobytes()
                    identity = (family, role, tensor.dtype, tensor.shape, data)
                    key = self._inputs.setdefault(identity, key)
                stored[key] = tensor
                names[side][role] = key
        head = {"name": name, "family": family, "op": op, "oracle": source}
        self.cases.append({**head, "params": params, **names, "compare": compare})

    def write(self, out: Path, seed: int, disagreements: Json) -> None:
        """Write `cases.json` and one safetensors file for each family."""
        for family, tensors in self.files.items():
            (out / f"{family}.safetensors").write_bytes(save(tensors))
        dump = partial(json.dumps, allow_nan=False)
        probes = ",\n".join(f"{dump(k)}: {dump(v)}" for k, v in disagreements.items())
        cases = ",\n".join(map(dump, self.cases))
        (out / "cases.json").write_text(
            f'{{"format": 1, "seed": {seed},\n'
            f'"disagreements": {{\n{probes}\n}},\n"cases": [\n{cases}\n]}}\n'
        )


def as_tensor(value: Array | torch.Tensor) -> torch.Tensor:
    """Copy to a contiguous tensor, as safetensors requires."""
    tensor = value.detach() if isinstance(value, torch.Tensor) else torch.tensor(value)
    return tensor.clone(memory_format=torch.contiguous_format)


def oracle(package: str, function: str) -> Json:
    """Name the installed implementation that a case comes from."""
    return {"package": package, "version": version(package), "function": function}


def cross_check(first: Array, second: Array, label: str) -> None:
    """Refuse to record a value on which two oracles should agree and do not."""
    if not np.array_equal(first, second):
        message = f"the oracles disagree on {label}"
        raise RuntimeError(message)
