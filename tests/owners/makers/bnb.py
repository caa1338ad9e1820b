"""Checkpoints by bitsandbytes, as transformers saves and loads them."""

from dataclasses import dataclass
from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from makers.common import DOWN, excerpt, save_source, tiny_llama, write_cases


@dataclass
class Case:
    """The code, and the type and input width of the layer."""

    code: str
    dtype: torch.dtype
    inputs: int
    double: bool = False


CASES = {
    "bnb-nf4": Case("nf4", torch.float16, 128),
    # 288 scales: more than the 256 that share a scale of the second level.
    "bnb-nf4-double": Case("nf4", torch.bfloat16, 576, double=True),
    # Odd, because the CPU decoder for even widths is wrong where blocks straddle rows.
    "bnb-nf4-ragged": Case("nf4", torch.float16, 97),
    "bnb-fp4": Case("fp4", torch.float16, 64),
}


def make(case: Case, folder: Path) -> dict[str, torch.Tensor]:
    """Quantize a model while loading it, save it, and load it again."""
    source = save_source(tiny_llama(case.dtype, intermediate_size=case.inputs))
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=case.code,
        bnb_4bit_use_double_quant=case.double,
        bnb_4bit_compute_dtype=case.dtype,
    )
    load = AutoModelForCausalLM.from_pretrained
    load(source, quantization_config=config, device_map="cpu").save_pretrained(folder.name)
    excerpt(Path(folder.name), folder, [DOWN])
    weight = load(folder.name, device_map="cpu").get_submodule(DOWN).weight
    return {DOWN: dequantize_4bit(weight.data, weight.quant_state)}


if __name__ == "__main__":
    write_cases(CASES, make)
