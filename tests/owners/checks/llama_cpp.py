"""Run llama.cpp's tools, and cache the results that do not depend on us."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from checks import smollm_gguf
from checks.common import CommandError, Setup, model_folder, run

WINDOW = 512


def digest(content: bytes) -> str:
    """Shorten `content` for a file name."""
    return hashlib.sha256(content).hexdigest()[:8]


def cached(path: Path, make: Callable[[Path], object]) -> Path:
    """Have `make` write a file that is missing. An interrupted run leaves no half of it."""
    if not path.exists():
        partial = path.with_suffix(".partial")
        make(partial)
        partial.rename(path)
    return path


class LlamaCpp:
    """One build of llama.cpp, and its files for the model."""

    def __init__(self, setup: Setup) -> None:
        """Choose a cache folder, which changes with llama.cpp and with our converter."""
        self.setup = setup
        sources = setup.llama_cpp / "llama-quantize", Path(smollm_gguf.__file__)
        self.cache = setup.work / f"llama-{digest(b''.join(f.read_bytes() for f in sources))}"
        self.cache.mkdir(exist_ok=True)

    def f16(self) -> Path:
        """Give the model before quantization."""
        return cached(self.cache / "f16.gguf", lambda out: smollm_gguf.write(model_folder(), out))

    def quantized(self, kind: str, *, pure: bool = False) -> Path:
        """Give llama-quantize's file. Unless `pure`, it mixes types."""
        options, base = ["--pure"] * pure, kind
        if pure and kind == "q4_k":
            # `--pure` aborts on rows of 576, so each tensor's type is spelled out.
            options, base = ["--tensor-type", "ffn_down=q4_k", "--token-embedding-type"], "q5_0"
            options += [base, "--output-tensor-type", base]
        command = [self.setup.llama_cpp / "llama-quantize", *options]
        path = self.cache / f"{kind}{'-pure' * pure}.gguf"
        return cached(path, lambda out: run(*command, self.f16(), out, base))

    def tokens(self) -> list[int]:
        """Tokenize the text as llama-perplexity does."""
        options = "--ids", "--no-parse-special", "--log-disable", "-f", self.setup.text
        done = run(self.setup.llama_cpp / "llama-tokenize", "-m", self.f16(), *options)
        return list(json.loads(done.stdout))

    def perplexity(self, model: Path) -> float:
        """Score the predictions made at positions 256 to 510 of each window."""
        windows = "-c", WINDOW, "-b", WINDOW, "--chunks", self.setup.windows
        options = "-f", self.setup.text, "-t", os.cpu_count(), *windows
        done = run(self.setup.llama_cpp / "llama-perplexity", "-m", model, *options)
        match = re.search(r"Final estimate: PPL = (\S+)", done.stdout + done.stderr)
        if match is None:
            message = f"llama-perplexity gave no estimate: {done.stderr[-1000:]}"
            raise CommandError(message)
        return float(match[1])

    def own_perplexity(self, model: Path) -> float:
        """Give `perplexity` for a file in the cache."""
        name = f"{model.stem}-{digest(self.setup.text.read_bytes())}-{self.setup.windows}.txt"
        path = cached(self.cache / name, lambda out: out.write_text(str(self.perplexity(model))))
        return float(path.read_text())
