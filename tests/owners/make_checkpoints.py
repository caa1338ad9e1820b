#!/usr/bin/env python3
"""Write small quantized checkpoints with the packages that own their formats.

Usage: make_checkpoints.py OUT_DIR [SEED]

README.md, beside this file, describes the output and lists the packages.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

MAKERS = (
    "compressed",
    "gptq",
    "autoawq",
    "apple_mlx",
    "bnb",
    "fine_grained_fp8",
    "nvidia_modelopt",
    "intel_auto_round",
    "ggml_types",
)
# The last release that pads each word of 3-bit codes. It also still writes `weight_g_idx`.
OLD_RELEASE = "compressed-tensors==0.17.1"


def make(maker: str, out: Path, seed: int, *search_first: str) -> None:
    """Run a maker in a process of its own, because these packages patch torch and transformers."""
    paths = [*search_first, str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        # gptqmodel cannot start its thread pool with the default that two cores give it.
        "GPTQMODEL_CPU_WORKERS": "2",
        # auto-round would spend minutes compiling for models this small.
        "TORCHDYNAMO_DISABLE": "1",
    }
    command = [sys.executable, "-m", f"makers.{maker}", str(out.resolve()), str(seed)]
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(  # noqa: S603
            command, cwd=scratch, env=environment, capture_output=True, text=True, check=False
        )
    if done.returncode != 0:
        sys.exit(f"{maker} failed:\n{done.stderr[-4000:]}")


def main() -> None:
    """Write a folder for each case."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("seed", type=int, nargs="?", default=1)
    arguments = parser.parse_args()
    for maker in MAKERS:
        make(maker, arguments.out, arguments.seed)
    with tempfile.TemporaryDirectory() as old:
        install = ["pip", "install", "--quiet", "--no-deps", "--target", old, OLD_RELEASE]
        subprocess.run([sys.executable, "-m", *install], check=True)  # noqa: S603
        make("compressed_old", arguments.out, arguments.seed, old)


if __name__ == "__main__":
    main()
