"""Checkpoints by auto-round: rounded, saved, and loaded again by transformers for their values."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoRoundConfig

from makers.common import DOWN, OUT, VOCABULARY, excerpt, save_source, tiny_llama, write_cases


@dataclass
class Case:
    """The arguments of `AutoRound`, the format to save in, and the layers to keep."""

    settings: dict[str, object] = field(default_factory=dict)
    format: str = "auto_round"
    layers: tuple[str, ...] = (OUT,)


INT4 = {"scheme": "W4A16", "group_size": 32}
# 8 bits in groups of 16 give as many words for a group as 4 bits in groups of 32.
WIDTHS = {"o_proj": {"bits": 8, "group_size": 16}, "down_proj": {"bits": 5, "group_size": 64}}
CASES = {
    "auto-round-mixed": Case(INT4 | {"layer_config": WIDTHS}, layers=(OUT, DOWN)),
    "auto-round-uint3": Case(INT4 | {"bits": 3, "sym": False}),
    "auto-round-awq": Case(INT4 | {"sym": False}, "auto_round:auto_awq"),
    "auto-round-mxfp4": Case({"scheme": "MXFP4"}),
    "auto-round-nvfp4": Case({"scheme": "NVFP4"}),
    "auto-round-fp8": Case({"scheme": "FP8_STATIC"}),
    # Its default way to round, which has an exporter of its own.
    "auto-round-int4": Case(INT4 | {"disable_model_free": False}),
}


def decode(saved: Path, case: Case, name: str) -> torch.Tensor:
    """Give a layer's weight as auto-round's own layer has it."""
    if "awq" in case.format:
        # Its layer for AWQ needs a GPU.
        stored = load_file(saved / "model.safetensors")
        parts = (stored[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales"))
        return dequantize_gemm(*parts, 4, 32).T
    config = AutoRoundConfig(backend="torch")
    model = AutoModelForCausalLM.from_pretrained(saved, quantization_config=config)
    layer = model.get_submodule(name)
    if hasattr(layer, "dequant_weight_online"):
        return layer.dequant_weight_online().bfloat16()
    layer.bias = None
    return layer.half()(torch.eye(layer.infeatures, dtype=torch.float16)).T


def make(case: Case, folder: Path) -> dict[str, torch.Tensor]:
    """Round to nearest, which is packed as tuned weights are."""
    saved = Path(folder.name)
    tokens = list(torch.randint(1, VOCABULARY, (2, 1, 32)))
    tuning = {"iters": 0, "disable_opt_rtn": True, "dataset": tokens, "nsamples": 2, "seqlen": 32}
    settings = tuning | {"disable_model_free": True} | case.settings
    rounder = AutoRound(save_source(tiny_llama(torch.bfloat16)), **settings)
    rounder.quantize_and_save(str(saved), format=case.format)
    saved = next(saved.rglob("config.json")).parent
    excerpt(saved, folder, case.layers)
    return {name: decode(saved, case, name) for name in case.layers}


if __name__ == "__main__":
    write_cases(CASES, make)
