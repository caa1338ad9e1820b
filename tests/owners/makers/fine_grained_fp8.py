"""Checkpoints of transformers' FP8 and MXFP4, with the operations that its loader applies.

Its quantizers need a GPU, but those operations do not.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from makers.common import OUT, tiny_llama, write_cases

EXPERTS = "model.layers.0.mlp.experts"
Tensors = dict[str, torch.Tensor]


@dataclass
class Case:
    """The settings, and whether to add an expert in 4 bits as DeepSeek-V4 has them."""

    config: FineGrainedFP8Config | Mxfp4Config
    has_fp4: bool = False


CASES = {
    "fp8-block": Case(FineGrainedFP8Config(weight_block_size=(16, 32))),
    "fp8-tensor": Case(FineGrainedFP8Config("static", weight_block_size=None)),
    "fp8-e8m0-fp4": Case(
        FineGrainedFP8Config(weight_block_size=(16, 32), scale_fmt="ue8m0", expert_dtype="fp4"),
        has_fp4=True,
    ),
    "mxfp4-gpt-oss": Case(Mxfp4Config(modules_to_not_convert=["lm_head"])),
}


def random_bytes(low: int, high: int, *shape: int) -> torch.Tensor:
    """Draw codes or exponents: any are valid, and transformers needs a GPU to choose them."""
    return torch.randint(low, high, shape, dtype=torch.uint8)


def mxfp4() -> tuple[Tensors, Tensors]:
    """Give the stored tensors of two experts, and their values as [experts, outputs, inputs]."""
    stored, values = {}, {}
    for name, rows, blocks in ((f"{EXPERTS}.gate_up_proj", 6, 2), (f"{EXPERTS}.down_proj", 4, 1)):
        codes = stored[f"{name}_blocks"] = random_bytes(0, 256, 2, rows, blocks, 16)
        scales = stored[f"{name}_scales"] = random_bytes(118, 130, 2, rows, blocks)
        stored[f"{name}_bias"] = torch.randn(2, rows).bfloat16()
        values[name] = convert_moe_packed_tensors(codes, scales).transpose(1, 2)
    return stored, values


def fp8(case: Case) -> tuple[Tensors, Tensors]:
    """Give the stored tensors of a layer, and its values."""
    quantizer = SimpleNamespace(quantization_config=case.config)
    weight = tiny_llama(torch.bfloat16).get_parameter(f"{OUT}.weight").data
    stored = Fp8Quantize(quantizer).convert({f"{OUT}.weight": [weight]})
    layers = {OUT: "weight_scale_inv"}
    if case.config.activation_scheme == "static":
        stored[f"{OUT}.activation_scale"] = torch.tensor(0.25)
    if case.has_fp4:
        expert = f"{EXPERTS}.0.w1"
        stored[f"{expert}.weight"] = random_bytes(0, 256, 8, 32).view(torch.int8)
        stored[f"{expert}.scale"] = random_bytes(118, 130, 8, 2).view(torch.float8_e8m0fnu)
        layers[expert] = "scale"
    decode = Fp8Dequantize(quantizer)._dequantize_one  # noqa: SLF001
    return stored, {
        name: decode(stored[f"{name}.weight"], stored[f"{name}.{scale}"], torch.bfloat16)
        for name, scale in layers.items()
    }


def make(case: Case, folder: Path) -> Tensors:
    """Save the tensors and their settings."""
    is_mxfp4 = isinstance(case.config, Mxfp4Config)
    stored, values = mxfp4() if is_mxfp4 else fp8(case)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    model_type = "gpt_oss" if is_mxfp4 else "llama"
    config = {"model_type": model_type, "quantization_config": case.config.to_dict()}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return values


if __name__ == "__main__":
    write_cases(CASES, make)
