"""Other libraries' quantizers. Each changes a model in place, and gives its bits a weight."""
# ruff: noqa: PLC0415 - each method imports only its own library

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase


@dataclass
class Job:
    """A model, how it is to be quantized, and what some methods need for that."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    bits: int
    group: int
    calibration: Tensor
    ggml: Path | None
    iterations: int

    def replace(self, rounded: Callable[[Tensor], Tensor]) -> None:
        """Round each linear layer of the blocks."""
        for layer in self.model.model.layers.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.copy_(rounded(layer.weight.data.cpu()).view_as(layer.weight))

    def with_zero_points(self) -> float:
        """Count a 16-bit scale and a packed zero point for each group."""
        return self.bits + (16 + self.bits) / self.group


def torchao(job: Job) -> float:
    """Round to nearest, with zero points."""
    from torchao.quantization import quant_primitives as ao

    def rounded(weight: Tensor) -> Tensor:
        block, codes = (1, job.group), (torch.int32, 0, 2**job.bits - 1)
        params = ao.choose_qparams_affine(weight, ao.MappingType.ASYMMETRIC, block, *codes)
        quantized = ao.quantize_affine(weight, block, *params, *codes)
        return ao.dequantize_affine(quantized, block, *params, *codes)

    job.replace(rounded)
    return job.with_zero_points()


def hqq(job: Job) -> float:
    """Optimize zero points, which it keeps as 16-bit floats."""
    from hqq.core.quantize import Quantizer

    def rounded(weight: Tensor) -> Tensor:
        options = {"axis": 1, "optimize": True, "bitpack": False, "device": "cpu"}
        codes, meta = Quantizer.quantize(weight, nbits=job.bits, group_size=job.group, **options)
        return (codes - meta["zero"]) * meta["scale"]

    job.replace(rounded)
    return job.bits + 32 / job.group


def bitsandbytes(job: Job) -> float:
    """Round to NF4, whatever the bits."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    job.replace(lambda w: dequantize_4bit(*quantize_4bit(w, blocksize=job.group, quant_type="nf4")))
    return 4 + 32 / job.group


def ggml(job: Job) -> float:
    """Round to the K-quant of these bits. Its blocks of 256 run on from one row into the next."""
    import gguf

    if job.ggml is None:
        message = "ggml needs --ggml"
        raise SystemExit(message)
    kind = gguf.GGMLQuantizationType[f"Q{job.bits}_K"]
    side, size = gguf.GGML_QUANT_SIZES[kind]
    encode = ctypes.CDLL(str(job.ggml / "libggml-base.so")).ggml_quantize_chunk
    encode.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]

    def rounded(weight: Tensor) -> Tensor:
        values = weight.reshape(-1, side).numpy()
        blocks = np.zeros((len(values), size), np.uint8)
        encode(kind, values.ctypes, blocks.ctypes, 0, *values.shape, None)
        return torch.from_numpy(gguf.dequantize(blocks, kind))

    job.replace(rounded)
    return float(8 * size / side)


def compress(job: Job, modifiers: Callable[[dict[str, object]], list[object]]) -> float:
    """Run llm-compressor with its defaults."""
    from datasets import Dataset
    from llmcompressor import oneshot

    weights = {"num_bits": job.bits, "symmetric": False, "group_size": job.group}
    group = {"targets": ["Linear"], "weights": weights | {"type": "int", "strategy": "group"}}
    ids = job.calibration
    columns = {"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()}
    oneshot(
        model=job.model,
        processor=job.tokenizer,
        dataset=Dataset.from_dict(columns),
        recipe=modifiers({"config_groups": {"all": group}, "ignore": ["lm_head"]}),
        max_seq_length=ids.shape[1],
        num_calibration_samples=len(ids),
    )
    return job.with_zero_points()


def gptq(job: Job) -> float:
    """Run llm-compressor's GPTQ."""
    from llmcompressor.modifiers.gptq import GPTQModifier

    return compress(job, lambda scheme: [GPTQModifier(**scheme)])


def awq(job: Job) -> float:
    """Run llm-compressor's AWQ."""
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier

    # It pins its batches in memory, which fails without a GPU's driver.
    with patch.object(Tensor, "pin_memory", lambda tensor: tensor):
        return compress(job, lambda scheme: [AWQModifier(), QuantizationModifier(**scheme)])


def auto_round(job: Job) -> float:
    """Tune the rounding of each block in turn."""
    from auto_round import AutoRound

    count, length = job.calibration.shape
    with torch.enable_grad():
        tuner = AutoRound(
            job.model,
            tokenizer=job.tokenizer,
            scheme="W4A16",
            bits=job.bits,
            group_size=job.group,
            sym=False,
            dataset=list(job.calibration[:, None]),
            iters=job.iterations,
            nsamples=count,
            seqlen=length,
            device_map=str(job.model.device),
            amp=False,
            low_cpu_mem_usage=False,
            enable_torch_compile=False,
        )
        job.model = tuner.quantize()[0].float()
    return job.with_zero_points()


METHODS: dict[str, Callable[[Job], float]] = {
    method.__name__: method for method in (torchao, hqq, bitsandbytes, ggml, gptq, awq, auto_round)
}
