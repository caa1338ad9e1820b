"""Integer types and random inputs that the families share."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch
from numpy.random import Generator

from .cases import F32, Array, Json, Shape


@dataclass(frozen=True)
class IntType:
    """An integer code range and the NumPy type that holds it."""

    name: str
    qmin: int
    qmax: int
    dtype: type

    @property
    def params(self) -> Json:
        """The type as a case's parameters."""
        return {"dtype": self.name, "qmin": self.qmin, "qmax": self.qmax}

    @property
    def torch_dtype(self) -> torch.dtype:
        """The 8-bit container, for the types of up to 8 bits."""
        return torch.int8 if self.qmin < 0 else torch.uint8


INT8 = IntType("int8", -128, 127, np.int8)
UINT8 = IntType("uint8", 0, 255, np.uint8)
INT16 = IntType("int16", -32768, 32767, np.int16)
UINT16 = IntType("uint16", 0, 65535, np.uint16)
INT4 = IntType("int4", -8, 7, ml_dtypes.int4)
UINT4 = IntType("uint4", 0, 15, ml_dtypes.uint4)
INT8_NARROW = IntType("int8_narrow", -127, 127, np.int8)
INT4_NARROW = IntType("int4_narrow", -7, 7, ml_dtypes.int4)

RANGE_KINDS = ("gaussian", "positive", "negative", "constant", "neg_constant", "zero", "tiny")
WEIGHT_KINDS = ("gaussian", "heavy_tailed", "positive", "constant", "zero", "tiny")


def sample(rng: Generator, kind: str, shape: Shape) -> Array:
    """Draw values of one named distribution, at a random magnitude."""
    normal = rng.standard_normal(shape)
    if kind == "tiny":
        return (normal * 1e-30).astype(F32)
    values = {
        "gaussian": normal,
        "heavy_tailed": rng.standard_t(2, shape),
        "positive": np.abs(normal) + 0.5,
        "negative": -np.abs(normal) - 0.5,
        "constant": np.ones(shape),
        "neg_constant": -np.ones(shape),
        "zero": np.zeros(shape),
    }[kind]
    return (values * 10 ** rng.uniform(-1.5, 1)).astype(F32)


def sample_rows(rng: Generator, kinds: tuple[str, ...], shape: Shape, axis: int = 0) -> Array:
    """Draw a tensor whose slices along `axis` cycle through `kinds`."""
    rest = shape[:axis] + shape[axis + 1 :]
    return np.stack([sample(rng, kinds[i % len(kinds)], rest) for i in range(shape[axis])], axis)


def random_shape(rng: Generator, rank: int) -> Shape:
    """Draw a shape of a few hundred elements."""
    low, high = {1: (150, 300), 2: (11, 24), 3: (5, 10), 4: (3, 7)}[rank]
    return tuple(int(n) for n in rng.integers(low, high, rank))


def with_dim(shape: Shape, axis: int, size: int) -> Shape:
    """Replace the size of one axis."""
    return tuple(size if i == axis % len(shape) else n for i, n in enumerate(shape))


def spread(values: Array, shape: Shape, axis: int | None, block: int | None = None) -> Array:
    """Give each element of a tensor its own copy of a scale or zero point."""
    if axis is None:
        return np.broadcast_to(values, shape)
    if block is None:
        return np.broadcast_to(values.reshape(with_dim((1,) * len(shape), axis, -1)), shape)
    return values.take(np.arange(shape[axis]) // block, axis)


def with_neighbours(x: Array) -> Array:
    """Append the float32 values just below and just above each value."""
    x = x.astype(F32)
    return np.concatenate([x, np.nextafter(x, F32(-np.inf)), np.nextafter(x, F32(np.inf))])


def midpoints(values: Array) -> Array:
    """Return the ties between consecutive values."""
    sums: Array = values[:-1] + values[1:]
    return sums / 2
