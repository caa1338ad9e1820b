"""Run llama.cpp's GGUF files in our example, and ours in llama.cpp."""

import json
from collections import Counter
from collections.abc import Iterator

import gguf
import numpy as np
from tokenizers import Tokenizer

from checks.common import MODEL, Result, Setup, model_folder, run
from checks.llama_cpp import WINDOW, LlamaCpp

# The same weights, but llama.cpp rounds the activations to 8 bits unless it uses BLAS.
READ_TOLERANCE = 0.005
# Q8_0 leaves an encoder no choice. A search for K-quant scales does.
WRITE_TOLERANCES = {"q8_0": 0.001, "q4_k": 0.02}
MAY_CHANGE = ("general.file_type", "general.quantization_version")


def near(subject: str, ours: float, theirs: float, tolerance: float) -> Result:
    """Compare two perplexities."""
    change = ours / theirs - 1
    figure = f"{ours:.4f} against llama.cpp's {theirs:.4f}: {change:+.2%}, limit {tolerance:.1%}"
    return Result(f"{subject} perplexity", figure, abs(change) <= tolerance)


def same_tokens(setup: Setup, llama: LlamaCpp) -> Result:
    """Require that both sides score the same windows."""
    tokenizer = Tokenizer.from_file(str(model_folder() / "tokenizer.json"))
    ours = tokenizer.encode(setup.text.read_bytes().decode(), add_special_tokens=False).ids
    count = setup.windows * WINDOW
    equal = sum(a == b for a, b in zip(ours[:count], llama.tokens(), strict=False))
    return Result("tokens", f"{equal} of {count} equal llama.cpp's", equal == count)


def check_reading(setup: Setup) -> Iterator[Result]:
    """Compare our example's perplexity with llama.cpp's, on files that llama.cpp made."""
    llama = LlamaCpp(setup)
    yield same_tokens(setup, llama)
    windows = "--eval", setup.text, "--windows", setup.windows, "--score-from", WINDOW // 2
    for kind in ("q8_0", "q4_k_m"):
        file = llama.quantized(kind)
        theirs = llama.own_perplexity(file)
        options = "--load", file, *windows, "--backend", "flex", "--json"
        last_line = run(setup.llm, "--model", MODEL, *options).stdout.splitlines()[-1]
        yield near(kind, json.loads(last_line)["perplexity"], theirs, READ_TOLERANCE)


def metadata(file: gguf.GGUFReader) -> dict[str, bytes]:
    """Give each entry as it is stored, so that a change of type shows too."""
    return {
        key: b"".join(part.tobytes() for part in field.parts)
        for key, field in file.fields.items()
        # The reader lists the header's counts under `GGUF.`.
        if not key.startswith("GGUF.") and key not in MAY_CHANGE
    }


def same_metadata(kind: str, ours: gguf.GGUFReader, source: dict[str, bytes]) -> Result:
    """Require the source's entries, and no others."""
    changed = sorted({key for key, _ in metadata(ours).items() ^ source.items()})
    figure = f"{len(changed)} of {len(source)} entries changed {' '.join(changed)}"
    return Result(f"{kind} metadata", figure.strip(), not changed)


def same_layout(kind: str, ours: gguf.GGUFReader, theirs: gguf.GGUFReader) -> Result:
    """Require llama-quantize's names and shapes, and the requested type wherever it uses it."""

    def layout(file: gguf.GGUFReader) -> set[tuple[object, ...]]:
        return {(t.name, *t.shape, t.tensor_type.name == kind.upper()) for t in file.tensors}

    def types(file: gguf.GGUFReader) -> dict[str, int]:
        return dict(sorted(Counter(t.tensor_type.name for t in file.tensors).items()))

    figure = f"{types(ours)} against llama.cpp's {types(theirs)}"
    return Result(f"{kind} tensors", figure, layout(ours) == layout(theirs))


def same_bytes(kind: str, ours: gguf.GGUFReader, theirs: gguf.GGUFReader) -> Result:
    """Require every tensor as llama-quantize wrote it."""
    stored = {tensor.name: tensor.data.view(np.uint8) for tensor in ours.tensors}
    equal = sum(
        t.name in stored and np.array_equal(stored[t.name], t.data.view(np.uint8))
        for t in theirs.tensors
    )
    figure = f"{equal} of {len(theirs.tensors)} tensors equal llama.cpp's"
    return Result(f"{kind} bytes", figure, equal == len(theirs.tensors))


def check_writing(setup: Setup) -> Iterator[Result]:
    """Compare our quantization of the f16 file with llama.cpp's."""
    llama = LlamaCpp(setup)
    source = metadata(gguf.GGUFReader(llama.f16()))
    for kind, tolerance in WRITE_TOLERANCES.items():
        out = setup.scratch / f"{kind}.gguf"
        reference = llama.quantized(kind, pure=True)
        setup.quantize(llama.f16(), f"{kind} --uniform", out)
        ours, theirs = gguf.GGUFReader(out), gguf.GGUFReader(reference)
        yield same_metadata(kind, ours, source)
        yield same_layout(kind, ours, theirs)
        if kind == "q8_0":
            yield same_bytes(kind, ours, theirs)
        yield near(kind, llama.perplexity(out), llama.own_perplexity(reference), tolerance)
