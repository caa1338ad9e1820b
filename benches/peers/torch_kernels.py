#!/usr/bin/env python3
"""Time PyTorch's quantization and matmul kernels on an NVIDIA GPU.

Usage: torch_kernels.py [WORD ...]. Words keep only the cases whose name contains
one of them; the others are neither compiled nor run.

Prints one JSON object per line: the device first, then one line per case.
Each case rotates over enough distinct inputs to exceed 256 MiB, so that the L2
cache does not serve them. Calls are replayed from a CUDA graph and timed with
CUDA events; an op that synchronizes is timed without a graph, as its "timing"
field says. "gb_per_s" counts useful bytes: each input read once and each output
written once, whatever the implementation really moves.
"""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

WORKING_SET_BYTES = 256 * 2**20
MIN_CALLS = 16
REPEATS = 9
WARM_UP_US = 500_000
SIDE = 8192
GROUP = 128
INNER_K_TILES = 8
# Each is (outputs, inputs).
WEIGHT_SHAPES = ((8192, 8192), (4096, 4096), (4096, 14336))
BATCHES = (1, 16, 64, 128, 512, 2048)
# torch._int_mm refuses fewer rows.
INT_MM_MIN_ROWS = 17

Inputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Case:
    """An op and a source of fresh inputs. A matmul's shape is (M, N, K)."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    op: Callable[..., object]
    make_inputs: Callable[[], Inputs]


def tensor_bytes(value: object) -> int:
    """Return the size of a tensor, or of all the tensors in a tuple."""
    if isinstance(value, tuple):
        return sum(map(tensor_bytes, value))
    return value.nbytes if isinstance(value, Tensor) else 0


def synchronizes(call: Callable[[], object]) -> bool:
    """Tell whether the call waits for the device, which rules out graph capture."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def elapsed_us(call: Callable[[], object]) -> float:
    """Time one call on the device, in microseconds."""
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def warm_samples_us(call: Callable[[], object]) -> list[float]:
    """Time a call after as long a warm-up as ours, in which a busy card lowers its clock."""
    warm_us = 0.0
    while warm_us < WARM_UP_US:
        warm_us += elapsed_us(call)
    return [elapsed_us(call) for _ in range(REPEATS)]


def measure(case: Case) -> dict[str, object]:
    """Time a case and return the measured fields of its line."""
    first = case.make_inputs()
    input_bytes = tensor_bytes(first)
    useful_bytes = input_bytes + tensor_bytes(case.op(*first))
    buffers = WORKING_SET_BYTES // input_bytes + 2
    inputs = [first] + [case.make_inputs() for _ in range(buffers - 1)]
    passes = math.ceil(MIN_CALLS / buffers)

    def sweep() -> None:
        # Outputs stay alive for a whole pass, so that they rotate too.
        outputs: list[object] = [None] * buffers
        for _ in range(passes):
            for index, arguments in enumerate(inputs):
                outputs[index] = case.op(*arguments)

    sweep()
    timed: Callable[[], object]
    if synchronizes(partial(case.op, *first)):
        timed, timing = sweep, "events, no graph: the op synchronizes"
    else:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            sweep()
        timed, timing = graph.replay, "graph"
    samples = [sample / (passes * buffers) for sample in warm_samples_us(timed)]
    median = statistics.median(samples)
    return {
        "microseconds": round(median, 2),
        "gb_per_s": round(useful_bytes / median / 1e3, 1),
        "range_us": [round(min(samples), 2), round(max(samples), 2)],
        "useful_bytes": useful_bytes,
        "buffers": buffers,
        "timing": timing,
    }


def int4_codes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return symmetric int4 codes, as floats, and one scale per group."""
    groups = x.view(x.shape[0], -1, GROUP)
    scales = (groups.abs().amax(dim=-1, keepdim=True) / 7).clamp_min(1e-12)
    return (groups / scales).round().clamp(-8, 7), scales


def quantize_pack(x: Tensor) -> tuple[Tensor, Tensor]:
    """Choose scales, quantize to int4 and pack two codes a byte."""
    codes, scales = int4_codes(x)
    nibbles = (codes + 8).to(torch.uint8)
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4), scales


def unpack_dequantize(packed: Tensor, scales: Tensor) -> Tensor:
    """Decode the output of `quantize_pack`."""
    nibbles = torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)
    return ((nibbles.float() - 8) * scales).flatten(-2)


def fake_quantize(x: Tensor) -> Tensor:
    """Choose scales and round to the int4 grid."""
    codes, scales = int4_codes(x)
    return (codes * scales).view_as(x)


def per_tensor(x: Tensor) -> Tensor:
    """Fake-quantize to int8 with one scale."""
    return torch.fake_quantize_per_tensor_affine(x, 0.05, 0, -128, 127)


def per_channel(x: Tensor, scales: Tensor, zeros: Tensor, axis: int) -> Tensor:
    """Fake-quantize to int8 with one scale for each slice along `axis`."""
    return torch.fake_quantize_per_channel_affine(x, scales, zeros, axis, -128, 127)


def learnable(x: Tensor, scales: Tensor, zeros: Tensor, grad: Tensor) -> Inputs:
    """Run forward and backward along axis 0, for the output and all three gradients."""
    y = torch._fake_quantize_learnable_per_channel_affine(  # noqa: SLF001 - no public name
        x, scales, zeros, 0, -128, 127, 1.0
    )
    return y.detach(), *torch.autograd.grad(y, (x, scales, zeros), grad)


def tinygemm(x: Tensor, weight: Tensor, scales_and_zeros: Tensor) -> Tensor:
    """Multiply bf16 activations by packed int4 weights."""
    return torch._weight_int4pack_mm(x, weight, GROUP, scales_and_zeros)  # noqa: SLF001 - no public name


def int_mm(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply int8 by int8 into int32, with no scaling."""
    return torch._int_mm(x, weight.t())  # noqa: SLF001 - no public name


def scaled_mm(x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor) -> Tensor:
    """Multiply fp8 by fp8 into bf16, with a scale for each row of both."""
    return torch._scaled_mm(x, weight.t(), x_scales, weight_scales, out_dtype=torch.bfloat16)  # noqa: SLF001 - no public name


def matrix() -> Tensor:
    """Draw the f32 matrix of the elementwise cases."""
    return torch.randn(SIDE, SIDE, device="cuda")


def bf16(*shape: int) -> Tensor:
    """Draw normal bf16 values."""
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def random_bytes(*shape: int) -> Tensor:
    """Draw uniform bytes."""
    return torch.randint(256, shape, dtype=torch.uint8, device="cuda")


def dense_inputs() -> Inputs:
    """Draw the argument of an op on one matrix."""
    return (matrix(),)


def packed_inputs() -> Inputs:
    """Draw the arguments of `unpack_dequantize`."""
    return quantize_pack(matrix())


def channel_inputs() -> Inputs:
    """Draw the tensor arguments of `per_channel`."""
    scales = torch.full((SIDE,), 0.05, device="cuda")
    return matrix(), scales, torch.zeros_like(scales, dtype=torch.int32)


def learnable_inputs() -> Inputs:
    """Draw the arguments of `learnable`."""
    return *(t.float().requires_grad_() for t in channel_inputs()), matrix()


def linear_inputs(m: int, n: int, k: int) -> Inputs:
    """Draw the arguments of a bf16 linear layer."""
    return bf16(m, k), bf16(n, k)


def tinygemm_inputs(m: int, n: int, k: int) -> Inputs:
    """Draw the arguments of `tinygemm`."""
    weight = torch._convert_weight_to_int4pack(random_bytes(n, k // 2), INNER_K_TILES)  # noqa: SLF001 - no public name
    return bf16(m, k), weight, bf16(k // GROUP, n, 2)


def int_mm_inputs(m: int, n: int, k: int) -> Inputs:
    """Draw the arguments of `int_mm`."""
    return random_bytes(m, k).view(torch.int8), random_bytes(n, k).view(torch.int8)


def scaled_mm_inputs(m: int, n: int, k: int) -> Inputs:
    """Draw the arguments of `scaled_mm`."""
    x, weight = ((100 * bf16(rows, k)).clamp(-448, 448).to(torch.float8_e4m3fn) for rows in (m, n))
    return x, weight, torch.rand(m, 1, device="cuda"), torch.rand(1, n, device="cuda")


def elementwise_cases() -> Iterator[Case]:
    """Yield the quantization cases, after a plain copy to compare them with."""

    def case(name: str, op: Callable[..., object], make: Callable[[], Inputs]) -> Case:
        return Case(name, (SIDE, SIDE), "f32", op, make)

    yield case("copy", torch.clone, dense_inputs)
    yield case("fake_quant_per_tensor", per_tensor, dense_inputs)
    for axis in (0, 1):
        along_axis = partial(per_channel, axis=axis)
        yield case(f"fake_quant_per_channel_axis{axis}", along_axis, channel_inputs)
    yield case("learnable_per_channel_fwd_bwd", learnable, learnable_inputs)
    for op, make in (
        (quantize_pack, dense_inputs),
        (unpack_dequantize, packed_inputs),
        (fake_quantize, dense_inputs),
    ):
        name = f"int4_g{GROUP}_{op.__name__}"
        # torch.compile waits for the first call, so a skipped case is never compiled.
        compiled = torch.compile(op, fullgraph=True, dynamic=False)
        yield case(f"{name}_eager", op, make)
        yield case(f"{name}_compiled", compiled, make)


def matmul_cases() -> Iterator[Case]:
    """Yield each matmul for each weight shape and batch size."""
    linear = torch.nn.functional.linear
    for outputs, inputs in WEIGHT_SHAPES:
        for batch in BATCHES:
            mnk = (batch, outputs, inputs)
            yield Case("linear", mnk, "bf16", linear, partial(linear_inputs, *mnk))
            yield Case("tinygemm", mnk, "bf16 x int4", tinygemm, partial(tinygemm_inputs, *mnk))
            if batch >= INT_MM_MIN_ROWS:
                yield Case("int_mm", mnk, "int8", int_mm, partial(int_mm_inputs, *mnk))
                yield Case("scaled_mm", mnk, "fp8", scaled_mm, partial(scaled_mm_inputs, *mnk))


def emit(line: Mapping[str, object]) -> None:
    """Print one JSON line at once, so that an interrupted run keeps its results."""
    sys.stdout.write(json.dumps(line) + "\n")
    sys.stdout.flush()


def main() -> None:
    """Measure the cases that the command line selects."""
    parser = argparse.ArgumentParser(description="Time PyTorch's kernels on an NVIDIA GPU.")
    parser.add_argument(
        "words", nargs="*", metavar="WORD", help="keep only cases whose name contains a WORD"
    )
    words = parser.parse_args().words
    torch.manual_seed(0)
    header = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    cases = [*elementwise_cases(), *matmul_cases()]
    if words:
        cases = [case for case in cases if any(word in case.name for word in words)]
    if not cases:
        parser.error(f"no case's name contains any of: {' '.join(words)}")
    emit(header)
    for case in cases:
        line: dict[str, object] = {
            "name": case.name,
            "shape": case.shape,
            "dtype": case.dtype,
        }
        try:
            line |= measure(case)
            torch.cuda.empty_cache()
        except Exception as error:  # noqa: BLE001 - one failing case must not stop the rest
            line["error"] = f"{type(error).__name__}: {error}"[:400]
        emit(line)


if __name__ == "__main__":
    main()
