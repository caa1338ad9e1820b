"""Layouts that published checkpoints have, and only old releases of compressed-tensors write."""

from makers.common import OUT, write_cases
from makers.compressed import Case, integers, make

CASES = {
    "ct-old-actorder": Case([integers(4, symmetric=False, actorder="group")]),
    "ct-old-uint3": Case([integers(3, symmetric=False)], layers=(OUT,)),
}

if __name__ == "__main__":
    write_cases(CASES, make)
