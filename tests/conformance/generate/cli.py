"""The command line."""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
import torch

from . import affine, fake_quant, minifloat, nf4, qparams
from .cases import Suite
from .disagreements import range_disagreements, rounding_disagreements
from .ggml import Ggml, ggml_blocks, gguf_file


def main() -> None:
    """Write every family to the directory named on the command line."""
    parser = argparse.ArgumentParser(description="Write quantization conformance vectors.")
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("seed", type=int)
    args = parser.parse_args()
    if "GGML_LIB" not in os.environ:
        parser.error("set GGML_LIB to the path of libggml-base")
    ggml = Ggml(os.environ["GGML_LIB"])
    torch.set_num_threads(1)
    np.seterr(over="ignore", invalid="ignore")  # overflow is among the inputs
    args.out_dir.mkdir(parents=True, exist_ok=True)

    suite = Suite()
    streams = iter(np.random.default_rng(args.seed).spawn(9))
    # Each step takes the next stream, so reordering them changes the vectors.
    for add_cases in (
        affine.add_cases,
        qparams.observer_qparams,
        qparams.histogram_qparams,
        qparams.group_qparams,
        fake_quant.add_cases,
        minifloat.add_cases,
        nf4.add_cases,
    ):
        add_cases(suite, next(streams))
    ggml_blocks(suite, next(streams), ggml)
    gguf_file(suite, next(streams), args.out_dir / "sample.gguf")
    suite.write(args.out_dir, args.seed, rounding_disagreements(ggml) | range_disagreements(ggml))
    sys.stdout.write(f"{len(suite.cases)} cases written to {args.out_dir}\n")
