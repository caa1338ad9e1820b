#!/usr/bin/env python3
"""Measure what a default scheme does to six real models, with and without the layers it spares.

The command quantizes and decodes each model, and PyTorch runs the result beside the float one.
"""

import argparse
import subprocess
import sys
import tempfile
import wave
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

WINDOW = 512
WINDOWS = 2
SENTENCES = 16
LONG_LINE = 200
SPEECH = " The ferry left the harbour an hour late, because the fog would not lift."
# Every tenth of ImageNet's classes.
CLASS_STEP = 10


@dataclass(frozen=True)
class Case:
    """A model, its output on fixed inputs, and how that is judged against the float one."""

    model: torch.nn.Module
    run: Callable[[], torch.Tensor]
    judge: Callable[[torch.Tensor, torch.Tensor], str]


def divergence(expected: torch.Tensor, actual: torch.Tensor) -> str:
    """Give the mean KL divergence of two sets of logits."""
    terms = expected.softmax(-1) * (expected.log_softmax(-1) - actual.log_softmax(-1))
    return f"KL {terms.sum(-1).mean():.3f}"


def language_model(name: str, options: argparse.Namespace) -> Case:
    """Predict the first windows of the text."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = options.text.read_text(encoding="utf-8")[: 8 * WINDOW * WINDOWS]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    windows = tokens[0, : WINDOW * WINDOWS].reshape(WINDOWS, WINDOW)
    return Case(model, lambda: model(windows).logits, divergence)


def encoder(name: str, options: argparse.Namespace) -> Case:
    """Embed the starts of the text's first paragraphs."""
    model = transformers.AutoModel.from_pretrained(name)
    lines = options.text.read_text(encoding="utf-8").splitlines()
    starts = [line for line in lines if len(line) > LONG_LINE][:SENTENCES]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(starts, truncation=True, max_length=32, return_tensors="pt")
    return Case(
        model,
        lambda: model(**batch).last_hidden_state.mean(1),
        lambda expected, actual: f"cosine {torch.cosine_similarity(expected, actual).mean():.3f}",
    )


def transcriber(name: str, _: argparse.Namespace) -> Case:
    """Predict each token of a sentence that flite speaks."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["flite", "-voice", "slt", "-t", SPEECH, "-o", file.name], check=True)  # noqa: S603, S607 - fixed arguments
        with wave.open(file.name) as sound:
            samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / 32768
    processor = transformers.AutoProcessor.from_pretrained(name)
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    tokens = processor.tokenizer(SPEECH, return_tensors="pt").input_ids[:, :-1]
    return Case(model, lambda: model(features, decoder_input_ids=tokens).logits, divergence)


def classifier(name: str, options: argparse.Namespace) -> Case:
    """Classify one image of every tenth class."""
    model = timm.create_model(f"hf-hub:{name}", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(options.images.glob("*.JPEG"))[::CLASS_STEP]
    images = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])
    classes = CLASS_STEP * torch.arange(len(paths))

    def judge(expected: torch.Tensor, actual: torch.Tensor) -> str:
        before, after = ((logits.argmax(1) == classes).sum() for logits in (expected, actual))
        return f"{after} right, of the float model's {before}"

    return Case(model, lambda: torch.cat([model(batch) for batch in images.split(10)]), judge)


CASES = {
    "openai-community/gpt2": language_model,
    "HuggingFaceTB/SmolLM2-135M": language_model,
    "openai/whisper-tiny": transcriber,
    "sentence-transformers/all-MiniLM-L6-v2": encoder,
    "timm/resnet18.a1_in1k": classifier,
    "timm/mobilenetv2_100.ra_in1k": classifier,
}


def weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Give each parameter once, with a row for each output, as a view of the model's own."""
    flipped = {
        f"{name}.weight"
        for name, layer in model.named_modules()
        if isinstance(layer, transformers.pytorch_utils.Conv1D)
    }
    return {name: value.T if name in flipped else value for name, value in model.named_parameters()}


def measure(case: Case, options: argparse.Namespace, folder: Path) -> list[str]:
    """Give the size and the quality with a uniform recipe, and then with the default one."""
    floats, packed, decoded = (folder / f"{name}.safetensors" for name in ("a", "b", "c"))
    case.model.eval()
    expected, parameters = case.run(), weights(case.model)
    save_file({name: value.contiguous() for name, value in parameters.items()}, floats)
    cells = []
    for flags in (["--uniform"], []):
        quantize = ["quantize", str(floats), "--scheme", options.scheme, *flags, "-o", str(packed)]
        for command in (quantize, ["dequantize", str(packed), "-o", str(decoded)]):
            subprocess.run([options.cubequant, *command], check=True, stdout=sys.stderr)  # noqa: S603 - the user names the program
        for name, value in load_file(decoded).items():
            parameters[name].copy_(value)
        cells += [f"{packed.stat().st_size / 1e6:.1f}", case.judge(expected, case.run())]
        packed.unlink()
        decoded.unlink()
    return cells


def main() -> None:
    """Print a row of a Markdown table for each model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cubequant", type=Path, help="the command")
    parser.add_argument("text", type=Path)
    parser.add_argument(
        "images", type=Path, help="one JPEG of each ImageNet class, named by synset"
    )
    parser.add_argument("--scheme", default="uint4-g32")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    for name, make in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            cells = measure(make(name, options), options, Path(folder))
        sys.stdout.write(f"| `{name}` | {' | '.join(cells)} |\n")


if __name__ == "__main__":
    main()
