"""A checkpoint by AutoAWQ, without the search for scales, which leaves the layout as it is."""

from pathlib import Path

import torch
from awq.models._config import AwqConfig
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.module import get_named_linears
from awq.utils.packing_utils import dequantize_gemm

from makers.common import DOWN, add_one_sided_rows, excerpt, tiny_llama, write_cases


def make(config: AwqConfig, folder: Path) -> dict[str, torch.Tensor]:
    """Round, pack and save a model."""
    model = tiny_llama(torch.float16)
    add_one_sided_rows(model)
    # Its constructor runs the model, in a way that current transformers no longer allows.
    quantizer = object.__new__(AwqQuantizer)
    vars(quantizer).update(vars(config), group_size=config.q_group_size)
    for block in model.model.layers:
        quantizer._apply_quant(block, get_named_linears(block))
    model.config.quantization_config = config.to_transformers_dict()
    model.save_pretrained(folder.name)
    excerpt(Path(folder.name), folder, [DOWN])
    layer = model.get_submodule(DOWN)
    tensors = layer.qweight, layer.qzeros, layer.scales
    return {DOWN: dequantize_gemm(*tensors, layer.w_bit, layer.group_size).T}


if __name__ == "__main__":
    write_cases({"awq-gemm": AwqConfig(q_group_size=32, w_bit=4, version="gemm")}, make)
