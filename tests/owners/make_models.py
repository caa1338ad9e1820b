"""Writes a tiny random model of each architecture, with the logits that transformers gives.

Usage: make_models.py OUTPUT_FOLDER LLAMA_CPP_SOURCE_FOLDER
"""

import importlib
import io
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import sentencepiece
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

Json = dict[str, Any]

TOKENS = [(index * 37 + 11) % 320 for index in range(24)]
KEPT_LOGITS = 32
SIZES: Json = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-3,
}
WIDE_HEADS: Json = {"head_dim": 16, "num_key_value_heads": 1}
ORIGINAL = "original_max_position_embeddings"
LLAMA3: Json = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 96}
LONG: Json = {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 3.0, 5.0, 9.0]}

MODELS: dict[str, Json] = {
    "llama": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    "llama-biased": {
        "attention_bias": True,
        "mlp_bias": True,
        "num_key_value_heads": 4,
        "num_hidden_layers": 1,
        "tie_word_embeddings": False,
    },
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": WIDE_HEADS,
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "norm_topk_prob": True,
    },
    "qwen3_moe-mixed": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "mlp_only_layers": [0],
    },
    "gemma3_text": {
        **WIDE_HEADS,
        "query_pre_attn_scalar": 16,
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
}


def scaled(kind: str, **fields: object) -> Json:
    """Return a rope scaling as transformers 4 saves it."""
    return {"rope_theta": 500.0, "rope_scaling": {"rope_type": kind, **fields}}


# Other configs for the same weights. Each replaces the fields that only transformers 5 saves.
VARIANTS: dict[str, dict[str, Json]] = {
    "llama": {
        "plain": {"rope_scaling": None, "hidden_act": "gelu"},
        "llama3": scaled("llama3", **LLAMA3),
        "linear": {"rope_scaling": {"type": "linear", "factor": 3.0}},
        "dynamic": scaled("dynamic", factor=4.0) | {"max_position_embeddings": 8},
        "yarn": scaled("yarn", factor=4.0, **{ORIGINAL: 32}),
        "yarn-options": scaled(
            "yarn", factor=4.0, beta_fast=4, mscale=2, mscale_all_dim=1, truncate=False
        ),
        "longrope-short": scaled("longrope", **LONG, **{ORIGINAL: 32}),
        "longrope-long": scaled("longrope", **LONG, **{ORIGINAL: 16}),
        "proportional": scaled("proportional", partial_rotary_factor=0.5, factor=2.0),
    },
    "qwen2": {"full": {"use_sliding_window": False}, "late": {"rope_theta": 300.0}},
    "gemma3_text": {
        "options": {
            "sliding_window_pattern": 2,
            "rope_theta": 300.0,
            "rope_local_base_freq": 20.0,
            "query_pre_attn_scalar": 9,
            "final_logit_softcapping": 2.0,
        },
        "llama-cpp": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    },
}

# The models that llama.cpp's own script converts, and the variant that it is given.
CONVERTED = {"llama": None, "qwen3_moe": None, "gemma3_text": "llama-cpp"}

TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role not in ['system', 'user', 'assistant'] %}
        {{ raise_exception('no such role as ' + message.role) }}
    {% endif %}
{{ message['role'][:1].upper() }}:{{ message.content.strip() }}{{ eos_token }}
{%- endfor %}
{% if add_generation_prompt and tools is none %}A:{% endif %}"""
CORPUS = [
    "the other brother gathers the feathers there, and then another",
    "in the inner winter the tin thinner is within the interior",
    "a sea  seat   is at the east, as the state starts",
]
TEXTS = [*CORPUS, "Ünïcode ☃ and\nlines\t12", "a"]
QUESTIONS = ["the sea", "and then"]


def write_tokenizer(folder: Path) -> sentencepiece.SentencePieceProcessor:
    """Train a SentencePiece model with Llama's settings, and save it in `folder`."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=SIZES["vocab_size"],
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "add_bos_token": True,
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def write_weights(name: str, folder: Path) -> None:
    """Save a model whose every parameter, norms and biases too, changes the logits."""
    config = AutoConfig.for_model(name.split("-", maxsplit=1)[0], **(SIZES | MODELS[name]))
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for path, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in path and "gemma" not in name else 0.0, 0.25)
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()


def load(folder: Path) -> torch.nn.Module:
    """Load a model in 32 bits."""
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def logits(folder: Path) -> torch.Tensor:
    """Return the first logits at each position of `TOKENS`."""
    with torch.no_grad():
        return load(folder)(torch.tensor([TOKENS])).logits[0, :, :KEPT_LOGITS].contiguous()


def write_text_results(folder: Path, scratch: Path, ids: list[list[int]]) -> None:
    """Save the tokenizer as JSON, and a greedy conversation."""
    tokenizer, model = AutoTokenizer.from_pretrained(scratch), load(folder)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    shutil.copy(scratch / "tokenizer_config.json", folder)
    messages, turns = [], []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        text = model.generate(
            torch.tensor([prompt]), max_new_tokens=6, do_sample=False, repetition_penalty=5.0
        )
        reply = text[0, len(prompt) :].tolist()
        messages.append({"role": "assistant", "content": "it is"})
        turns.append({"question": question, "prompt": prompt, "reply": reply})
    results = {"texts": TEXTS, "ids": ids, "turns": turns}
    (folder / "expected.json").write_text(json.dumps(results) + "\n")


def convert(source: Path, output: Path, llama_cpp: Path) -> None:
    """Run llama.cpp's converter, which is made to take our tokenizer for Qwen3 too."""
    script = str(llama_cpp / "convert_hf_to_gguf.py")
    options = ["--outtype", "bf16", "--outfile", str(output), "--model-name", output.parent.name]
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    qwen = importlib.import_module("conversion.qwen")
    qwen.Qwen3MoeModel.set_vocab = qwen.Qwen2Model.set_vocab
    with mock.patch.object(sys, "argv", [script, str(source), *options]):
        runpy.run_path(script, run_name="__main__")


def write_model(name: str, folder: Path, scratch: Path, llama_cpp: Path) -> None:
    """Save one model, the configs of its variants, and the logits of each."""
    write_weights(name, folder)
    saved = json.loads((folder / "config.json").read_text())
    older = {key: saved[key] for key in saved if key not in {"rope_parameters", "layer_types"}}
    variants = {key: older | fields for key, fields in VARIANTS.get(name, {}).items()}
    if variants:
        (folder / "variants.json").write_text(json.dumps(variants) + "\n")
    shutil.copy(folder / "model.safetensors", scratch)
    expected = {"tokens": torch.tensor(TOKENS, dtype=torch.int32), "logits": logits(folder)}
    for variant, config in variants.items():
        (scratch / "config.json").write_text(json.dumps(config))
        expected[variant] = logits(scratch)
    pieces = write_tokenizer(scratch)
    if name in CONVERTED:
        variant_name = CONVERTED[name]
        config = variants[variant_name] if variant_name else saved
        (scratch / "config.json").write_text(json.dumps(config))
        expected["gguf"] = logits(scratch)
        convert(scratch, folder / "model.gguf", llama_cpp)
    save_file(expected, folder / "expected.safetensors")
    if name == "llama":
        write_text_results(folder, scratch, pieces.encode(TEXTS))


def main() -> None:
    """Write every model."""
    output, llama_cpp = map(Path, sys.argv[1:])
    for name in MODELS:
        torch.manual_seed(1)
        with tempfile.TemporaryDirectory() as scratch:
            write_model(name, output / name, Path(scratch), llama_cpp)


if __name__ == "__main__":
    main()
