#!/usr/bin/env python3
"""Check `cubequant` and the llm example against the tools that own each file format.

Prints a line for each comparison, and exits with 1 if any fails. README.md lists the packages.
"""

import argparse
import secrets
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from checks import (
    architectures,
    exports,
    gguf_conversion,
    gguf_files,
    gguf_mixes,
    gguf_models,
    llm_folders,
    readers,
    transformers_models,
)
from checks.common import Result, Setup

CHECKS: dict[str, Callable[[Setup], Iterator[Result]]] = {
    "readers": readers.check,
    "gguf-types": readers.check_ggml_types,
    "gguf-read": gguf_files.check_reading,
    "gguf-write": gguf_files.check_writing,
    "gguf-models": gguf_models.check,
    "gguf-conversion": gguf_conversion.check,
    "gguf-mixes": gguf_mixes.check,
    "transformers": exports.check,
    "transformers-llms": llm_folders.check,
    "transformers-models": transformers_models.check,
    "architectures": architectures.check,
}


def parse() -> tuple[list[str], argparse.Namespace]:
    """Give the names of the chosen checks, and the options."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(CHECKS)}; all by default")
    parser.add_argument("--cubequant", type=Path, required=True, help="the built command")
    parser.add_argument("--llm", type=Path, required=True, help="the built example")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="llama.cpp's bin folder")
    parser.add_argument("--text", type=Path, required=True, help="text to measure perplexity on")
    parser.add_argument("--work", type=Path, default=Path("target/owners"), help="cache folder")
    parser.add_argument("--windows", type=int, default=8, help="windows of 512 tokens to score")
    parser.add_argument("--seed", type=int, default=secrets.randbits(31), help="fresh by default")
    options = parser.parse_args()
    names = vars(options).pop("checks") or list(CHECKS)
    if unknown := set(names) - set(CHECKS):
        parser.error(f"no check is called {', '.join(sorted(unknown))}")
    return names, options


def results(name: str, options: argparse.Namespace) -> Iterator[Result]:
    """Run a check. An error fails it, and leaves the other checks to run."""
    with tempfile.TemporaryDirectory(dir=options.work) as scratch:
        try:
            yield from CHECKS[name](Setup(**vars(options), scratch=Path(scratch)))
        except Exception as error:  # noqa: BLE001
            traceback.print_exc()
            yield Result("stopped", type(error).__name__, passed=False)


def main() -> None:
    """Run the chosen checks."""
    names, options = parse()
    options.work.mkdir(parents=True, exist_ok=True)
    sys.stdout.write(f"seed {options.seed}\n")
    failed = False
    for name in names:
        for result in results(name, options):
            verdict = "ok  " if result.passed else "FAIL"
            sys.stdout.write(f"{verdict} {name} {result.subject}: {result.figure}\n")
            sys.stdout.flush()
            failed |= not result.passed
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
