"""Export every architecture of transformers, and see that it finds a place for each tensor.

The models are too large to make, so each file has the real names and tiny tensors, and each model
is built without values.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from shutil import rmtree
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.models.auto import modeling_auto
from transformers.quantizers import AutoHfQuantizer

from checks.common import CommandError, Result, Setup

# A model is saved in the class of the first of these tasks that it has, and loaded in the last too.
TASKS = (
    "FOR_IMAGE_TEXT_TO_TEXT_",
    "FOR_SPEECH_SEQ_2_SEQ_",
    "FOR_SEQ_TO_SEQ_CAUSAL_LM_",
    "FOR_MASKED_LM_",
    "FOR_CAUSAL_LM_",
    "FOR_OBJECT_DETECTION_",
    "FOR_CTC_",
    "FOR_SEQUENCE_CLASSIFICATION_",
    "",
)
COUNTS = re.compile(
    r"num_(hidden_)?layers|depth|(en|de)coder_layers|(num_(local_)?|n_routed_)experts"
)
MOST = 6
# What the default configs of some types leave unset.
UNSET = {
    "head_dim": 64,
    "n_routed_experts": MOST,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 1,
    "prediction_length": 8,
    "vocab_size": 64,
}
MAIN, OTHER = "int4-channel", "int6-channel"


def shrink(config: transformers.PreTrainedConfig) -> None:
    """Leave few blocks and few experts, and give values to the settings that need one."""
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value)
        elif isinstance(value, int) and COUNTS.fullmatch(key):
            setattr(config, key, min(value, MOST))
        elif value is None and key in UNSET:
            setattr(config, key, UNSET[key])


def build(kind: str, class_name: str) -> PreTrainedModel | None:
    """Build a model without values, if its default config describes one."""
    for prepare in (shrink, lambda _: None):
        try:
            config = transformers.AutoConfig.for_model(kind)
            prepare(config)
            with torch.device("meta"):
                return getattr(transformers, class_name)(config)
        except Exception:  # noqa: BLE001, S112
            continue
    return None


def save(model: PreTrainedModel, folder: Path) -> list[str]:
    """Write the model's config, and a tiny tensor for each one that it would save."""
    tied = model.all_tied_weights_keys
    untied = {name: values for name, values in model.state_dict().items() if name not in tied}
    tensors = {}
    for name, values in loading.revert_weight_conversion(model, untied).items():
        if values.ndim > 1:
            sides = [64 if side > min(values.shape) else 32 for side in values.shape[:2]]
            tensors[name] = torch.ones(*sides, *[1] * (values.ndim - 2))
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(model.config.to_json_string(use_diff=False))
    return list(tensors)


def mixed_recipe(names: list[str]) -> dict[str, Any]:
    """Leave one layer of a second block in floats, and give another a scheme of its own."""
    layers = [name for name in names if re.search(r"\.1\.\D+(?<!gate)\.weight$", name)]
    chosen = zip(layers[:1] + layers[1:][-1:], ("bf16", OTHER), strict=False)
    return {"default": MAIN, "rules": [{"pattern": n, "scheme": scheme} for n, scheme in chosen]}


def places(
    model: PreTrainedModel, names: list[str], quantizer: object = None
) -> dict[str, str | None]:
    """Give the parameter that each tensor goes to, or `None` where it is decoded on the way."""
    steps = get_model_conversion_mapping(model, hf_quantizer=quantizer)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    decoding = {
        pattern
        for step in converters
        for pattern in step.source_patterns
        if hasattr(step.operations[0], "hf_quantizer")
    }
    state, found = model.state_dict(), dict[str, str | None]()
    for name in names:
        place, pattern = loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, state
        )
        if place in state:
            found[name] = None if pattern in decoding else place
        elif name in state:
            found[name] = name
    return found


def initializes(model: PreTrainedModel) -> bool:
    """Run the model's own initialization, which transformers does after it loads the weights."""
    for parameter in model.parameters():
        parameter._is_hf_initialized = True  # noqa: SLF001
    for module in model.modules():
        module._is_hf_initialized = False  # noqa: SLF001
    try:
        with torch.device("meta"):
            model.initialize_weights()
    except (AttributeError, RuntimeError):
        return False
    return True


def fault(
    model: PreTrainedModel, floats: list[str], export: Path, recipe: dict[str, Any]
) -> str | None:
    """Give the first thing that would go wrong in loading `export`."""
    settings = json.loads((export / "config.json").read_bytes()).get("quantization_config")
    if settings is None:
        return None
    before, did_initialize = places(model, floats), initializes(model)
    tied = {name for name, owner in model.all_tied_weights_keys.items() if owner in before.values()}
    quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=True)
    quantizer.validate_environment()
    with torch.device("meta"):
        quantizer.preprocess_model(model)
    with safe_open(export / "model.safetensors", "pt") as file:
        names = list(file.keys())
    after, state = places(model, names, quantizer), model.state_dict()
    bits = {rule["pattern"]: 6 for rule in recipe["rules"]}
    for name, place in before.items():
        is_packed = f"{name}_scale" in names
        stored = f"{name}_packed" if f"{name}_packed" in names else name
        if stored not in after:
            return f"{stored} has no place"
        if after[stored] is None:
            if not (is_packed and re.search(r"experts\.\d", name)):
                return f"{stored} is rearranged"
            continue
        layer = model.get_submodule(str(place).rpartition(".")[0])
        scheme = getattr(layer, "quantization_scheme", None)
        found, wanted = scheme and scheme.weights.num_bits, bits.get(name, 4) if is_packed else None
        if found != wanted:
            return f"{stored} has {wanted} bits, and its layer {found}"
    if packed := [name for name in tied if f"{name}_scale" in state]:
        return f"{packed[0]} is tied and packed"
    return "its initialization fails" if did_initialize and not initializes(model) else None


def outcomes(setup: Setup, kind: str, classes: list[str]) -> Iterator[tuple[str, str | None]]:
    """Export one architecture in one scheme and in a mix, and give what came of each."""
    model, folder = build(kind, classes[0]), setup.scratch / kind
    if model is None:
        yield "not built", None
        return
    floats = save(model, folder)
    for label, recipe in {
        "one scheme": {"default": MAIN, "rules": []},
        "a mix": mixed_recipe(floats),
    }.items():
        path, export = setup.scratch / "recipe.json", setup.scratch / f"{kind}-export"
        # Among tiny tensors, many layers would pass for an output head.
        path.write_text(json.dumps(recipe | {"uniform": True}))
        try:
            setup.quantize(folder, path, f"{export}/")
        except CommandError as error:
            yield f"{label} refused", None if "transformers" in str(error) else str(error)
            continue
        models = filter(None, (build(kind, name) for name in {classes[0], classes[-1]}))
        faults = filter(None, (fault(own, floats, export, recipe) for own in models))
        try:
            problem = next(faults, None)
        except (AttributeError, RuntimeError, ValueError) as error:
            problem = f"transformers raises {error!r:.200}"
        yield f"{label} written", problem
        rmtree(export)
    rmtree(folder)


def check(setup: Setup) -> Iterator[Result]:
    """Require that each export is refused or loads."""
    tasks = [getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES") for task in TASKS]
    counts, failed = Counter[str](), 0
    for kind in sorted({kind for task in tasks for kind in task}):
        classes = [task[kind] for task in tasks if kind in task]
        classes = [name if isinstance(name, str) else name[0] for name in classes]
        with redirect_stderr(StringIO()):
            found = list(outcomes(setup, kind, classes))
        for outcome, problem in found:
            counts[outcome] += 1
            if problem:
                failed += 1
                yield Result(f"{kind}, {outcome}", problem, passed=False)
    figure = ", ".join(f"{outcome}: {count}" for outcome, count in sorted(counts.items()))
    yield Result("all", figure, not failed and counts["one scheme written"] > 0)
