"""Checkpoints by Model Optimizer's exporter, decoded by its own tensor classes."""

import copy
from dataclasses import dataclass, field
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import from_quantized_weight
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file

from makers.common import OUT, VOCABULARY, excerpt, tiny_llama, write_cases

KEY = "model.layers.0.self_attn.k_proj"


@dataclass
class Case:
    """A preset, the rules to add to it, and the layers to keep."""

    preset: dict[str, list[dict[str, object]]]
    rules: list[dict[str, object]] = field(default_factory=list)
    layers: tuple[str, ...] = (OUT,)


def weights(pattern: str, **settings: object) -> dict[str, object]:
    """Make a rule for the weights of some layers."""
    return {"quantizer_name": f"*{pattern}weight_quantizer", "cfg": settings}


INT4 = weights("", num_bits=4, block_sizes={-1: 32, "type": "static"})
BLOCKS = weights("", num_bits=(4, 3), block_sizes={-1: 16, -2: 16})
FP8_KEYS: list[dict[str, object]] = [
    weights("k_proj.", num_bits=(4, 3), axis=None),
    weights("q_proj.", num_bits=(4, 3), axis=None),
    weights("v_proj.", num_bits=(4, 3), axis=None),
    {"quantizer_name": "*[qkv]_proj.input_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}},
]
CASES = {
    "modelopt-fp8": Case(mtq.FP8_DEFAULT_CFG, mtq.FP8_KV_CFG["quant_cfg"], (KEY,)),
    "modelopt-fp8-channel": Case(mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG),
    "modelopt-fp8-block": Case(mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG, [BLOCKS]),
    "modelopt-nvfp4-mixed": Case(mtq.NVFP4_DEFAULT_CFG, FP8_KEYS, (OUT, KEY)),
    "modelopt-mxfp4": Case(mtq.MXFP4_DEFAULT_CFG),
    "modelopt-mxfp8": Case(mtq.MXFP8_DEFAULT_CFG),
    "modelopt-int8-smooth": Case(mtq.INT8_SMOOTHQUANT_CFG),
    "modelopt-int4-awq": Case(mtq.INT4_AWQ_CFG, [INT4]),
}


def decode(stored: dict[str, torch.Tensor], name: str, shape: torch.Size) -> torch.Tensor | None:
    """Decode a layer in f32. Model Optimizer has no decoder for its exported 4-bit integers."""
    codes, scale = stored[f"{name}.weight"], stored[f"{name}.weight_scale"]
    tensor = shape, torch.float32, codes
    if (outer := stored.get(f"{name}.weight_scale_2")) is not None:
        return NVFP4QTensor(*tensor).dequantize(
            scale=scale, double_scale=outer, block_sizes={-1: 16}
        )
    if scale.dtype == torch.uint8 and codes.dtype == torch.uint8:
        return MXFP4QTensor(*tensor).dequantize(scale=scale.view(-1, 1), block_sizes={-1: 32})
    if scale.dtype == torch.uint8:
        return MXFP8QTensor(*tensor).dequantize(scale=scale)
    if codes.dtype == torch.uint8:
        return None
    if scale.dim() > 1:
        return FP8QTensor(*tensor).dequantize(scale=scale.squeeze(), block_sizes={-1: 16, -2: 16})
    kind, scale = ("int8_sq", scale) if codes.dtype == torch.int8 else ("fp8", scale.view(-1, 1))
    return from_quantized_weight(codes, scale, kind, torch.float32)


def make(case: Case, folder: Path) -> dict[str, torch.Tensor]:
    """Calibrate on random tokens, and export."""
    model = tiny_llama(torch.float32, architectures=["LlamaForCausalLM"])
    settings = copy.deepcopy(case.preset)
    settings["quant_cfg"] = [*settings["quant_cfg"], *case.rules]
    settings["quant_cfg"].append({"quantizer_name": "*lm_head*", "enable": False})
    mtq.quantize(model, settings, lambda model: model(torch.randint(1, VOCABULARY, (2, 32))))
    rounded = {}
    for name in case.layers:
        layer = model.get_submodule(name)
        # We divide by the reciprocals of these, which is exact for powers of two.
        if (factors := layer.input_quantizer.pre_quant_scale) is not None:
            layer.input_quantizer.pre_quant_scale = 2.0 ** torch.randint_like(factors, -2, 3)
        is_integer = isinstance(layer.weight_quantizer.num_bits, int)
        rounded[name] = layer.weight_quantizer(layer.weight) if is_integer else layer.weight.clone()
    saved = Path(folder.name)
    export_hf_checkpoint(model, export_dir=saved)
    excerpt(saved, folder, case.layers)
    stored, values = load_file(folder / "model.safetensors"), {}
    for name in case.layers:
        decoded = decode(stored, name, rounded[name].shape)
        factors = stored.get(f"{name}.pre_quant_scale", 1)
        values[name] = ((rounded[name] if decoded is None else decoded) * factors).bfloat16()
    return values


if __name__ == "__main__":
    write_cases(CASES, make)
