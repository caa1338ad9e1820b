"""Checkpoints by gptqmodel: calibrated, saved, and loaded again for the expected values."""

from dataclasses import dataclass
from pathlib import Path

import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

from makers.common import (
    DOWN,
    OUT,
    VOCABULARY,
    add_one_sided_rows,
    excerpt,
    save_source,
    tiny_llama,
    write_cases,
)


@dataclass
class Case:
    """What differs from `DEFAULTS`, and the layers to keep."""

    settings: dict[str, object]
    layers: tuple[str, ...] = (OUT,)


DEFAULTS = {"bits": 4, "group_size": 32, "sym": False, "desc_act": False, "format": "gptq"}
DYNAMIC = {r"-:.*\.up_proj": {}, r"+:.*\.down_proj": {"bits": 8, "group_size": 64}}
CASES = {
    "gptq-v1-int4": Case({"sym": True}),
    "gptq-v1-uint2": Case({"bits": 2}),
    "gptq-v1-uint3": Case({"bits": 3}),
    "gptq-v1-uint4": Case({}),
    "gptq-v1-uint8-channel": Case({"bits": 8, "group_size": -1, "act_group_aware": False}),
    "gptq-v1-desc-act": Case({"desc_act": True}, (DOWN,)),
    "gptq-v1-dynamic": Case({"sym": True, "dynamic": DYNAMIC}, (DOWN, OUT)),
    "gptq-v2-int3": Case({"format": "gptq_v2", "bits": 3, "sym": True}),
    "gptq-v2-uint4": Case({"format": "gptq_v2"}),
}


def make(case: Case, folder: Path) -> dict[str, torch.Tensor]:
    """Run GPTQ on random tokens."""
    model = tiny_llama(torch.float16)
    add_one_sided_rows(model)
    batches = [
        {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        for tokens in torch.randint(1, VOCABULARY, (2, 1, 256))
    ]
    config = QuantizeConfig(**DEFAULTS | case.settings, device="cpu", offload_to_disk=False)
    quantized = GPTQModel.load(save_source(model), config)
    quantized.quantize(batches, backend=BACKEND.TORCH)
    quantized.save(folder.name)
    excerpt(Path(folder.name), folder, case.layers)
    loaded = GPTQModel.load(folder.name, backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
    return {name: loaded.model.get_submodule(name).dequantize_weight().T for name in case.layers}


if __name__ == "__main__":
    write_cases(CASES, make)
