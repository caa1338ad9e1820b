#!/usr/bin/env python3
"""Time Humming's int4-g128 matmul, as JSON lines for `cargo bench --bench kernels --peers`."""

import argparse
import statistics

import torch
from humming.layer import HummingLayer

from torch_kernels import BATCHES, GROUP, WEIGHT_SHAPES, WORKING_SET_BYTES, emit, warm_samples_us


def quantized(weight: torch.Tensor, input_type: str | None) -> HummingLayer:
    """Quantize a weight of shape [outputs, inputs]."""
    layer = HummingLayer(
        shape_n=weight.shape[0],
        shape_k=weight.shape[1],
        weight_config={"dtype": "uint4", "group_size": GROUP},
        input_config={"dtype": input_type} if input_type else None,
        torch_dtype=torch.bfloat16,
    ).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def microseconds(layers: list[HummingLayer], rows: torch.Tensor) -> float:
    """Give the median time of one call, in a graph that goes through the layers."""
    graph = torch.cuda.CUDAGraph()
    for layer in layers:
        layer(rows)
    with torch.cuda.graph(graph):
        outputs = [layer(rows) for layer in 2 * layers]
    return statistics.median(warm_samples_us(graph.replay)) / len(outputs)


def main() -> None:
    """Print a line for each shape."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", choices=["float8e4m3", "int8"], help="the default is bf16")
    input_type = parser.parse_args().input
    name = f"humming_{input_type}" if input_type else "humming"
    for outputs, inputs in WEIGHT_SHAPES:
        weight = (0.02 * torch.randn(outputs, inputs, device="cuda")).bfloat16()
        count = 2 * WORKING_SET_BYTES // weight.numel() + 2
        layers = [quantized(weight, input_type) for _ in range(count)]
        for batch in BATCHES:
            rows = torch.randn(batch, inputs, device="cuda").bfloat16()
            expected = (rows @ weight.T).float()
            error = ((layers[0](rows).float() - expected).norm() / expected.norm()).item()
            figures = {"microseconds": microseconds(layers, rows), "error": error}
            emit({"name": name, "shape": [batch, outputs, inputs], **figures})


if __name__ == "__main__":
    main()
