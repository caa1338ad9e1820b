"""Run our GGUF files of tiny models in llama.cpp."""

import re
from collections.abc import Iterator
from pathlib import Path
from tempfile import mkdtemp

import gguf
import numpy as np
import torch
from PIL import Image

from checks import tiny_gguf
from checks.common import CommandError, Result, Setup, distance, run

PROMPT = "the quick brown fox"
# llama.cpp rounds the activations to the weights' type, or to 8 bits.
TOLERANCE = 0.05
SCHEMES = ("q8_0", "q4_0", "q4_k", "f16", "bf16")
# Each of the other types is tried on one model.
OTHERS = "q4_1 q5_0 q5_1 q2_k q3_k q5_k q6_k iq4_nl iq4_xs tq1_0 tq2_0 ggml_mxfp4"


class Model:
    """One tiny model, in f32."""

    def __init__(self, setup: Setup, architecture: str) -> None:
        """Write its file."""
        self.setup, self.name = setup, architecture
        self.source = self.path("f32")
        tiny_gguf.write(architecture, setup.seed, self.source)

    def path(self, label: str) -> Path:
        """Name another file of it."""
        return self.setup.scratch / f"{self.name}-{label.replace(' ', '')}.gguf"

    def output(self, file: Path) -> torch.Tensor:
        """Give its last logits, or its pooled embedding."""
        folder = Path(mkdtemp(dir=self.setup.scratch))
        options = ["--save-logits", "--logits-output-dir", folder, "-t", 1]
        options += ["--embedding"] * (self.name == "bert")
        run(self.setup.llama_cpp / "llama-debug", "-m", file, "-p", PROMPT, *options)
        (saved,) = (path for path in folder.glob("*.bin") if "tokens" not in path.name)
        return torch.from_numpy(np.fromfile(saved, np.float32))

    def decoded(self, file: Path) -> Path:
        """Have the gguf package decode a file of it, into a copy of the source."""
        out = self.path("decoded")
        out.write_bytes(self.source.read_bytes())
        stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
        for tensor in gguf.GGUFReader(out, "r+").tensors:
            ours = stored[tensor.name]
            tensor.data[...] = gguf.dequantize(ours.data, ours.tensor_type)
        return out

    def runs(self, label: str, file: Path) -> Result:
        """Require the output that the file's own values give in f32."""
        subject = f"{self.name} {label}"
        try:
            error = distance(self.output(file), self.output(self.decoded(file)))
        except CommandError as failure:
            return Result(subject, str(failure), passed=False)
        return Result(subject, f"output off by {error:.2%}", error < TOLERANCE)

    def quantized(self, scheme: str) -> Path:
        """Give our file."""
        self.setup.quantize(self.source, scheme, self.path(scheme))
        return self.path(scheme)

    def spares_what_llama_cpp_does(self) -> Result:
        """Require the tensors and the label of `llama-quantize --pure`."""
        theirs = self.path("theirs")
        run(self.setup.llama_cpp / "llama-quantize", "--pure", self.source, theirs, "q8_0")
        files = [gguf.GGUFReader(path) for path in (self.quantized("q8_0 --uniform"), theirs)]
        ours, wanted = ({t.name: t.data.tobytes() for t in file.tensors} for file in files)
        differing = sorted(name for name in wanted if ours[name] != wanted[name])
        labels = {file.fields["general.file_type"].contents() for file in files}
        figure = f"{len(differing)} of {len(wanted)} differ {' '.join(differing)}"
        return Result(f"{self.name} tensors", figure.strip(), not differing and len(labels) == 1)

    def refuses(self, label: str, source: Path, scheme: str) -> Result:
        """Require an error, and no file."""
        out = self.path("refused")
        try:
            self.setup.quantize(source, scheme, out)
        except CommandError as error:
            return Result(f"{self.name} {label}", str(error).split(": ", 2)[-1], not out.exists())
        return Result(f"{self.name} {label}", "it is written", passed=False)


class Tower(Model):
    """A vision tower, which llama.cpp runs only beside a decoder."""

    def __init__(self, setup: Setup) -> None:
        """Write the tower, the decoder and the image."""
        super().__init__(setup, "clip")
        self.decoder, self.image = Model(setup, "llama").source, setup.scratch / "image.png"
        shape = tiny_gguf.IMAGE, tiny_gguf.IMAGE, 3
        pixels = np.random.default_rng(setup.seed).integers(256, size=shape, dtype=np.uint8)
        Image.fromarray(pixels).save(self.image)

    def output(self, file: Path) -> torch.Tensor:
        """Give what llama.cpp logs of the image's first embedding."""
        program = "env", "MTMD_DEBUG_EMBEDDINGS=1", self.setup.llama_cpp / "llama-mtmd-cli"
        inputs = "-m", self.decoder, "--mmproj", file, "--image", self.image, "-p", PROMPT
        options = "--chat-template", "gemma", "-n", 1, "-t", 1, "--verbose"
        done = run(*program, *inputs, *options)
        lines = " ".join(re.findall(r"Token 0 \(.*", done.stdout + done.stderr))
        return torch.tensor([float(value) for value in re.findall(r" (-?\d+\.\d{6})\b", lines)])


def check(setup: Setup) -> Iterator[Result]:
    """Quantize each model, and decode it to 16 bits."""
    models = [Model(setup, name) for name in ("bert", "gpt2", "gpt-oss", "mamba")]
    # llama-quantize takes no vision tower.
    yield from (model.spares_what_llama_cpp_does() for model in models)
    for model in (*models, Tower(setup)):
        for scheme in (*SCHEMES, *OTHERS.split() * (model.name == "gpt-oss")):
            yield model.runs(scheme, model.quantized(scheme))
        for dtype in ("f16", "bf16"):
            out = model.path(f"decoded to {dtype}")
            run(setup.cubequant, "dequantize", model.path("q8_0"), "--dtype", dtype, "-o", out)
            yield model.runs(f"decoded to {dtype}", out)
        yield model.refuses("q8_k", model.source, "q8_k")
        yield model.refuses("q8_0 to q4_0", model.path("q8_0"), "q4_0")
