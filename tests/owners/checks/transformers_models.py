"""Run our compressed-tensors exports of tiny models in transformers."""

import json
from collections.abc import Iterator
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from io import StringIO
from pathlib import Path
from shutil import copytree
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from checks.common import CommandError, Result, Setup, distance, run

# Both sides have the same weights in f32.
TOLERANCE = 1e-5
# What transformers decodes as it loads, it rounds to the scales' type, which may be bf16.
ROUNDED = 0.02
SCHEMES = ("uint4-g32", "int8-channel", "e4m3-channel")
WIDTH, WORDS, IMAGE, PICTURE = 64, 96, 16, 90
BLOCKS = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER = BLOCKS | {"intermediate_size": 2 * WIDTH}
DECODER = ENCODER | {"vocab_size": WORDS, "num_key_value_heads": 2, "head_dim": WIDTH // 2}
TOWER = ENCODER | {"image_size": IMAGE, "patch_size": IMAGE // 2}
TOKENS = {"input_ids": torch.arange(3, 11)[None]}
PIXELS = {"pixel_values": torch.linspace(-1, 1, 3 * IMAGE * IMAGE).reshape(1, 3, IMAGE, IMAGE)}
# An image has four patches.
BOTH = PIXELS | {"input_ids": torch.tensor([[3, *[PICTURE] * 4, 4, 5]])}


@dataclass
class Case:
    """A model type, the task that it is saved for, and a layer for a recipe to single out."""

    task: str
    config: dict[str, Any]
    layer: str | None
    inputs: dict[str, torch.Tensor] = field(default_factory=lambda: TOKENS)
    packs: bool = True


CASES = {
    "bert": Case("MaskedLM", ENCODER | {"vocab_size": WORDS}, "1.output.dense"),
    "distilbert": Case(
        "MaskedLM",
        {"vocab_size": WORDS, "dim": WIDTH, "hidden_dim": WIDTH, "n_layers": 2, "n_heads": 2},
        "q_lin",
    ),
    "gpt2": Case("CausalLM", BLOCKS | {"vocab_size": WORDS}, None, packs=False),
    "llama": Case("CausalLM", DECODER, "0.mlp.down_proj"),
    "mixtral": Case("CausalLM", DECODER | {"num_local_experts": 4}, "o_proj"),
    "qwen2_moe": Case(
        "CausalLM",
        DECODER
        | {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
        "shared_expert.up_proj",
    ),
    "gpt_oss": Case("CausalLM", DECODER | {"num_local_experts": 4}, "o_proj"),
    "mamba": Case("CausalLM", BLOCKS | {"vocab_size": WORDS, "time_step_rank": 32}, "x_proj"),
    "mamba2": Case(
        "CausalLM",
        BLOCKS | {"vocab_size": WORDS, "num_heads": 4, "head_dim": 32, "n_groups": 1},
        "out_proj",
    ),
    "t5": Case(
        "Seq2SeqLM",
        {"vocab_size": WORDS, "d_model": WIDTH, "d_kv": 8, "d_ff": WIDTH, "num_layers": 2},
        "decoder.block.0.layer.0.SelfAttention.q",
        TOKENS | {"decoder_input_ids": TOKENS["input_ids"]},
    ),
    "vit": Case("ImageClassification", TOWER | {"num_labels": WORDS}, None, PIXELS),
    "llava": Case(
        "ImageTextToText",
        {"text_config": DECODER, "vision_config": TOWER, "image_token_index": PICTURE},
        "language_model.model.layers.1.self_attn.q_proj",
        BOTH,
    ),
    "gemma3": Case(
        "ImageTextToText",
        {"text_config": DECODER, "vision_config": TOWER, "image_token_index": PICTURE}
        | {"mm_tokens_per_image": 4},
        "language_model.model.layers.1.self_attn.q_proj",
        BOTH,
    ),
}


def save(setup: Setup, kind: str) -> Path:
    """Save a random model."""
    torch.manual_seed(setup.seed)
    case, folder = CASES[kind], setup.scratch / kind
    config = transformers.AutoConfig.for_model(kind, **case.config)
    model = getattr(transformers, f"AutoModelFor{case.task}").from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def output(folder: Path, case: Case, loader: str, **options: object) -> torch.Tensor:
    """Run a model. The seed is for any layer that its file never had."""
    torch.manual_seed(0)
    model = getattr(transformers, loader).from_pretrained(folder, dtype=torch.float32, **options)
    with torch.no_grad():
        return model(**case.inputs)[0]


def with_tensors(source: Path, tensors: dict[str, torch.Tensor], folder: Path) -> Path:
    """Copy a folder, and give it other tensors."""
    copytree(source, folder, dirs_exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def check_export(setup: Setup, source: Path, label: str, how: str | Path) -> Result:
    """Require the outputs that the float model gives with the weights that we decode."""
    case, subject = CASES[source.name], f"{source.name} {label}"
    export = setup.scratch / subject
    try:
        setup.quantize(source, how, f"{export}/")
    except CommandError as error:
        return Result(subject, str(error), passed=False)
    floats = with_tensors(source, setup.dequantize(export), setup.scratch / "floats")
    errors, rounded = [], []
    for loader in (f"AutoModelFor{case.task}", "AutoModel"):
        wanted = output(floats, case, loader)
        errors.append(distance(output(export, case, loader), wanted))
        # transformers then takes one group for all layers but the experts.
        if isinstance(how, str) and case.packs:
            decoding = transformers.CompressedTensorsConfig(dequantize=True)
            found = output(export, case, loader, quantization_config=decoding)
            rounded.append(distance(found, wanted))
    packed = [name for name in load_file(export / "model.safetensors") if name.endswith("_scale")]
    limit = ROUNDED if any(".experts." in name for name in packed) else TOLERANCE
    figure = f"{len(packed)} layers packed, outputs off by {max(errors):.1e}"
    figure += f", and by {max(rounded):.1e} with `dequantize=True`" if rounded else ""
    passed = all(error < limit for error in errors) and all(error < ROUNDED for error in rounded)
    return Result(subject, figure, passed and bool(packed) == case.packs)


def edit_settings(folder: Path) -> None:
    """Have an export quantize its inputs to 4 bits, which no output could hide."""
    config = json.loads((folder / "config.json").read_bytes())
    inputs = {"num_bits": 4, "type": "int", "strategy": "token", "dynamic": True}
    for group in config["quantization_config"]["config_groups"].values():
        group["input_activations"] = inputs
    (folder / "config.json").write_text(json.dumps(config))


def check_settings(setup: Setup) -> Iterator[Result]:
    """Export a model that quantizes activations again, and decode one with nested settings."""
    first, again = setup.scratch / "llama int8-channel", setup.scratch / "again"
    case, loader = CASES["llama"], "AutoModelForCausalLM"
    weights_only = output(first, case, loader)
    edit_settings(first)
    setup.quantize(first, "int4-g32", f"{again}/")
    wanted = output(first, case, loader)
    error, effect = distance(output(again, case, loader), wanted), distance(weights_only, wanted)
    figure = f"outputs off by {error:.1e}, and by {effect:.1e} without them"
    yield Result("quantized activations", figure, error < TOLERANCE < effect)

    nested, decoded = setup.scratch / "llava int8-channel", setup.scratch / "decoded"
    case, loader = CASES["llava"], "AutoModelForImageTextToText"
    wanted, config = output(nested, case, loader), json.loads((nested / "config.json").read_bytes())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (nested / "config.json").write_text(json.dumps(config))
    run(setup.cubequant, "dequantize", nested, "-o", f"{decoded}/", "--dtype", "f32")
    error = distance(output(decoded, case, loader), wanted)
    yield Result("nested settings", f"outputs off by {error:.1e}", error < TOLERANCE)


def results(setup: Setup) -> Iterator[Result]:
    """Export each model in each scheme, and with a layer in floats or in a scheme of its own."""
    for kind, case in CASES.items():
        source, recipe = save(setup, kind), setup.scratch / "recipe.json"
        for scheme in SCHEMES:
            yield check_export(setup, source, scheme, scheme)
        for scheme in ("bf16", "uint8-g32") if case.layer else ():
            rule = {"pattern": case.layer, "scheme": scheme}
            recipe.write_text(json.dumps({"default": "int4-g32", "rules": [rule]}))
            yield check_export(setup, source, f"int4-g32 and {scheme}", recipe)
    yield from check_settings(setup)


def check(setup: Setup) -> Iterator[Result]:
    """Give `results` without the progress bars of transformers and compressed-tensors."""
    transformers.logging.set_verbosity_error()
    with redirect_stderr(StringIO()):
        yield from results(setup)
