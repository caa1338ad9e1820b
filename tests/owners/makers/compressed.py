"""Checkpoints by compressed-tensors, with minimum and maximum as the calibration."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from makers.common import DOWN, OUT, add_one_sided_rows, kept, tiny_llama, write_cases

Scheme = dict[str, Any]


@dataclass
class Case:
    """Config groups, and how the model is typed and saved."""

    groups: list[Scheme]
    dtype: torch.dtype = torch.bfloat16
    layers: tuple[str, ...] = (DOWN,)
    shard_size: int = 1 << 30
    shape: dict[str, int] = field(default_factory=dict)


def integers(bits: int, target: str = "Linear", **weights: object) -> Scheme:
    """Describe integer weights, by default symmetric in groups of 32."""
    layout = {} if "strategy" in weights else {"strategy": "group", "group_size": 32}
    return {"targets": [target], "weights": {"num_bits": bits, "type": "int"} | layout | weights}


def preset(name: str, **weights: object) -> Scheme:
    """Take one of the package's named schemes."""
    scheme: Scheme = preset_name_to_scheme(name, ["Linear"]).model_dump()
    scheme["weights"] |= weights
    return scheme


def small_blocks() -> Scheme:
    """Shrink the usual 128 x 128 blocks to ones that are not square."""
    scheme = preset("FP8_BLOCK", block_structure=[16, 32])
    scheme["input_activations"]["group_size"] = 32
    return scheme


def calibrate(layer: torch.nn.Linear) -> None:
    """Set a layer's scales and zero points, which the package leaves to its caller."""
    arguments, weight = layer.quantization_scheme.weights, layer.weight.data
    if arguments.actorder == "group":
        order = torch.randperm(layer.in_features)
        layer.weight_g_idx.data[order] = torch.arange(len(order)).int() // arguments.group_size
        weight = weight[:, order]
    whole = None
    if hasattr(layer, "weight_global_scale"):
        whole = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    rows, columns = (1, 1, *layer.weight_scale.shape)[-2:]
    blocks = weight.reshape(rows, len(weight) // rows, columns, -1)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, whole)
    layer.weight_scale.data.copy_(scale.reshape(layer.weight_scale.shape))
    layer.weight_zero_point.data.copy_(zero.reshape(layer.weight_zero_point.shape))
    for name, parameter in layer.named_parameters():
        if name.startswith("input_") and name.endswith("scale"):
            parameter.data.uniform_(0.5, 2)


def make(case: Case, folder: Path) -> dict[str, torch.Tensor]:
    """Compress, save and decompress a model."""
    model = tiny_llama(case.dtype, **case.shape)
    add_one_sided_rows(model)
    groups = {f"group_{i}": group for i, group in enumerate(case.groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = model.state_dict()
    tensors = {name: tensors[name] for name in kept(tensors, case.layers)}
    model.save_pretrained(folder, state_dict=tensors, max_shard_size=case.shard_size)
    compressor.update_config(folder)
    (folder / "generation_config.json").unlink()
    compressor.decompress_model(model)
    return {name: model.get_submodule(name).weight for name in case.layers}


def cases() -> dict[str, Case]:
    """List the cases of the current release."""
    mixed = [integers(8, "re:.*self_attn.*"), integers(4, DOWN, group_size=64, symmetric=False)]
    return {
        "ct-int4": Case([integers(4)]),
        "ct-uint4": Case([integers(4, symmetric=False)], torch.float16),
        "ct-int8-channel": Case([integers(8, strategy="channel")], layers=(OUT,)),
        "ct-int3": Case([integers(3)], layers=(OUT,)),
        # Neither the codes of a row nor the zero points of a column fill their last word.
        "ct-uint3-ragged": Case(
            [integers(3, strategy="channel", symmetric=False)],
            shape={"hidden_size": 36, "intermediate_size": 52},
        ),
        "ct-w8a8": Case([preset("W8A8")], layers=(OUT,)),
        "ct-fp8-channel": Case([preset("FP8_DYNAMIC")], layers=(OUT,)),
        "ct-fp8-tensor": Case([preset("FP8")], torch.float16, (OUT,)),
        "ct-fp8-block": Case([small_blocks()]),
        "ct-nvfp4": Case([preset("NVFP4")], layers=(OUT,)),
        "ct-mxfp4": Case([preset("MXFP4A16")], layers=(OUT,)),
        "ct-two-groups": Case(mixed, layers=(DOWN, OUT)),
        "ct-sharded": Case([integers(4, symmetric=False)], layers=(OUT,), shard_size=1024),
    }


if __name__ == "__main__":
    write_cases(cases(), make)
