"""Checkpoints by mlx-lm's converter, which also gives the expected values."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from mlx_lm import convert
from safetensors.torch import load_file

from makers.common import DOWN, OUT, excerpt, save_source, tiny_llama, write_cases

EMBEDDING = "model.embed_tokens"
WIDTHS = {
    f"model.layers.{i}.self_attn.o_proj": {"bits": bits, "group_size": 32}
    for i, bits in enumerate((2, 3, 5, 6, 8))
}


@dataclass
class Case:
    """The converter's arguments, and the layers to keep."""

    mode: str
    dtype: torch.dtype = torch.bfloat16
    layers: tuple[str, ...] = (OUT,)
    group_size: int | None = None
    overrides: dict[str, dict[str, int]] = field(default_factory=dict)


CASES = {
    "mlx-affine-f16": Case("affine", torch.float16, tuple(WIDTHS), 32, WIDTHS),
    "mlx-affine-bf16": Case(
        "affine", torch.bfloat16, (EMBEDDING, OUT, DOWN), 32, {DOWN: {"bits": 4, "group_size": 64}}
    ),
    "mlx-mxfp4": Case("mxfp4"),
    "mlx-mxfp8": Case("mxfp8"),
    "mlx-nvfp4": Case("nvfp4"),
}


def make(case: Case, folder: Path) -> dict[str, torch.Tensor]:
    """Convert a model, and convert it back."""
    model = tiny_llama(case.dtype, num_hidden_layers=max(len(case.overrides), 1))
    saved, restored = Path(folder.name), Path(f"{folder.name}-restored")
    convert(
        save_source(model),
        saved,
        quantize=True,
        q_mode=case.mode,
        q_group_size=case.group_size,
        quant_predicate=lambda name, _: case.overrides.get(name, True),
    )
    excerpt(saved, folder, case.layers)
    # In a 16-bit type, MLX would round the product before it adds the bias.
    convert(str(saved), restored, dequantize=True, dtype="float32")
    tensors = load_file(restored / "model.safetensors")
    return {name: tensors[f"{name}.weight"] for name in case.layers}


if __name__ == "__main__":
    write_cases(CASES, make)
