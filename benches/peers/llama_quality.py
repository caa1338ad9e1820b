#!/usr/bin/env python3
"""Score calibrated GGUF files beside llama-quantize's, all by llama-perplexity's KL divergence.

Files and scores are kept in the work folder, so a second run does only what is new.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

PROTOCOL = ("-c", "512", "-fa", "on")
IMPORTANCE_WINDOWS, SCORED_WINDOWS = "32", "8"


def run(*command: str | Path) -> str:
    """Run a program, and give all that it printed."""
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)  # noqa: S603
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def made(path: Path, *command: str | Path) -> Path:
    """Run a command whose last argument is its output, unless that exists."""
    if not path.exists():
        unfinished = path.with_stem(f"{path.stem}-unfinished")
        run(*command, unfinished)
        unfinished.rename(path)
    return path


class Contest:
    """One model in floats, and the programs that quantize and score it."""

    def __init__(self, options: argparse.Namespace) -> None:
        """Convert the model without rounding."""
        self.options = options
        options.work.mkdir(parents=True, exist_ok=True)
        convert = [options.cubequant, "dequantize", options.model, "--dtype", "f16", "-o"]
        self.floats = made(options.work / "f16.gguf", *convert)

    def theirs(self, mix: str, output: Path) -> None:
        """Quantize with an importance matrix."""
        tools, work = self.options.llama_cpp, self.options.work
        text = ["-f", self.options.calibrate, "--chunks", IMPORTANCE_WINDOWS, "--no-ppl", *PROTOCOL]
        matrix = made(
            work / "imatrix.gguf", tools / "llama-imatrix", "-m", self.floats, *text, "-o"
        )
        run(tools / "llama-quantize", "--imatrix", matrix, self.floats, output, mix)

    def ours(self, flags: str, output: Path) -> None:
        """Quantize with these options of the command."""
        command = [self.options.cubequant, "quantize", self.options.model, *flags.split()]
        run(*command, "--calibrate", self.options.calibrate, "-o", output)

    def divergence(self, file: Path, text: Path) -> float:
        """Give the mean KL divergence from the floats."""
        score = [self.options.llama_cpp / "llama-perplexity", "-f", text, *PROTOCOL]
        score += ["--chunks", SCORED_WINDOWS]
        logits = self.options.work / f"{text.name}.logits"
        made(logits, *score, "-m", self.floats, "--kl-divergence-base")
        said = run(*score, "-m", file, "--kl-divergence-base", logits, "--kl-divergence")
        return float(re.findall(r"Mean\s+KLD:\s+(\S+)", said)[0])

    def row(self, name: str, quantize: Callable[[Path], None]) -> str:
        """Make one file and score it."""
        file = self.options.work / (re.sub(r"\W+", "-", name) + ".gguf")
        record = file.with_suffix(".json")
        if not record.exists():
            start = time.perf_counter()
            quantize(file)
            record.write_text(json.dumps({"minutes": (time.perf_counter() - start) / 60}))
        figures = json.loads(record.read_text())
        for text in self.options.score:
            if text.name not in figures:
                figures[text.name] = self.divergence(file, text)
        record.write_text(json.dumps(figures))
        scores = " | ".join(f"{figures[text.name]:.4f}" for text in self.options.score)
        return f"| {name} | {file.stat().st_size / 1e6:.2f} | {figures['minutes']:.1f} | {scores} |"


def main() -> None:
    """Print a table of sizes, times and divergences."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on the hub")
    parser.add_argument("--cubequant", type=Path, required=True)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model alone")
    parser.add_argument("--calibrate", type=Path, required=True)
    parser.add_argument("--score", type=Path, nargs="+", required=True)
    parser.add_argument("--theirs", nargs="*", default=["Q4_0", "Q4_K_M"])
    parser.add_argument("--ours", nargs="*", default=["--scheme q4_0-mix", "--scheme q4_k_m"])
    options = parser.parse_args()
    contest = Contest(options)
    files = {f"llama-quantize {mix}": partial(contest.theirs, mix) for mix in options.theirs}
    files |= {f"cubequant {flags}": partial(contest.ours, flags) for flags in options.ours}
    sys.stdout.write(f"| file | MB | minutes | {' | '.join(t.name for t in options.score)} |\n")
    for name, quantize in files.items():
        sys.stdout.write(contest.row(name, quantize) + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
