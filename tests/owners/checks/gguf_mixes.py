"""Compare the types that our mixes choose with llama-quantize's."""

from collections.abc import Iterator
from pathlib import Path

import gguf

from checks.common import Result, Setup, run
from checks.tiny_llms import EXPERTS, Tiny

NAMED = ("q2_k_s", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m")
LIKE_SCHEMES = ("q2_k", "q6_k", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "iq4_xs")
ALL = (*NAMED, "mxfp4_moe", *(f"{name}-mix" for name in LIKE_SCHEMES))

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 17}
SHARING = {"num_attention_heads": 8, "num_key_value_heads": 1}
MIXTURE = {**WIDE, **EXPERTS, "num_hidden_layers": 8, "norm_topk_prob": True}
CASES = {
    "llama": (Tiny("llama", "smollm", WIDE | SHARING), ALL),
    # Blocks of 256 divide only the rows of `ffn_down`, as in SmolLM2.
    "ragged": (
        Tiny("llama", "smollm", WIDE | {"hidden_size": 96, "tie_word_embeddings": True}),
        ALL,
    ),
    "no blocks": (Tiny("qwen2", "qwen", {"intermediate_size": 72}), ("q4_k_m", "q4_0-mix")),
    "80 blocks": (Tiny("llama", "smollm", WIDE | SHARING | {"num_hidden_layers": 80}), NAMED[2::3]),
    "4 experts": (Tiny("qwen3_moe", "qwen", MIXTURE | {"moe_intermediate_size": 256}), NAMED[2::3]),
    "8 experts": (Tiny("qwen3_moe", "qwen", MIXTURE | {"num_experts": 8}), ALL),
}


def types(file: Path) -> dict[str, str]:
    """Give each tensor's type."""
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


def check_model(setup: Setup, name: str, folder: Path, mixes: tuple[str, ...]) -> Result:
    """Quantize one model in each mix, from its folder and from its GGUF file in turn."""
    floats, ours, theirs, matrix = (setup.scratch / f"{stem}.gguf" for stem in "fotm")
    run(setup.cubequant, "dequantize", folder, "-o", floats)
    wrong = []
    for at, mix in enumerate(mixes):
        options: tuple[object, ...] = ()
        if mix == "q2_k_s":
            data = "-f", setup.text, "--chunks", 2, "-c", 128, "-t", 1
            run(setup.llama_cpp / "llama-imatrix", "-m", floats, *data, "-o", matrix)
            options = "--imatrix", matrix
        kind = mix.removesuffix("-mix")
        run(setup.llama_cpp / "llama-quantize", *options, floats, theirs, kind, 1)
        setup.quantize((folder, floats)[at % 2], mix, ours)
        if differing := sorted(types(ours).items() ^ types(theirs).items()):
            wrong.append(f"{mix} {differing[:2]}")
    figure = f"{len(mixes) - len(wrong)} of {len(mixes)} mixes have the same types"
    return Result(name, " ".join([figure, *wrong]), not wrong)


def check(setup: Setup) -> Iterator[Result]:
    """Try models that reach each of llama-quantize's rules for these architectures."""
    for name, (tiny, mixes) in CASES.items():
        yield check_model(setup, name, tiny.save(setup, name), mixes)
