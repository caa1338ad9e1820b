"""Tiny random language models of each architecture, with tokenizers, as transformers saves them."""

import json
from contextlib import redirect_stderr
from dataclasses import dataclass, field
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from checks import tiny_tokenizers
from checks.common import Setup

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
)
SIZES = {
    # More than the tokenizer has, as in most models.
    "vocab_size": tiny_tokenizers.SIZE + 36,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@dataclass
class Tiny:
    """A model's type, its tokenizer's family, and the settings that differ from `SIZES`."""

    model_type: str
    tokenizer: str
    settings: dict[str, Any] = field(default_factory=dict)

    def save(self, setup: Setup, name: str) -> Path:
        """Write its folder."""
        torch.manual_seed(setup.seed)
        config = AutoConfig.for_model(self.model_type, **SIZES | self.settings)
        model, folder = AutoModelForCausalLM.from_config(config), setup.scratch / name
        for path, parameter in model.named_parameters():
            # Attention must depend on positions, for a wrong rotation to show.
            if "norm" in path:
                parameter.data.add_(torch.randn_like(parameter) * 0.2)
            else:
                parameter.data.normal_(0, 1.2 * config.hidden_size**-0.5)
        with redirect_stderr(StringIO()):
            model.save_pretrained(folder)
        tokenizer = tiny_tokenizers.train(self.tokenizer, setup.text.read_text())
        tokenizer.save(str(folder / "tokenizer.json"))
        special = {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
        (folder / "tokenizer_config.json").write_text(json.dumps(special))
        return folder


def rope(kind: str, **settings: object) -> dict[str, Any]:
    """Give the settings of a rotary scaling."""
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


FIRST: dict[str, Any] = {"original_max_position_embeddings": 32}
FACTORS = {"short_factor": [1.0] * 8, "long_factor": [1.0 + at for at in range(8)]}
MODELS = {
    "llama": Tiny("llama", "llama-2", {"attention_bias": True, "mlp_bias": True}),
    "llama-tied": Tiny("llama", "smollm", {"tie_word_embeddings": True, "head_dim": 32}),
    "llama-linear": Tiny("llama", "gpt-2", rope("linear", factor=4.0)),
    "llama-dynamic": Tiny("llama", "llama-2", rope("dynamic", factor=4.0)),
    "llama-3": Tiny(
        "llama",
        "llama-3",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **FIRST),
    ),
    "llama-yarn": Tiny("llama", "llama-3", rope("yarn", factor=8.0, **FIRST)),
    "llama-yarn-factor": Tiny(
        "llama", "llama-3", rope("yarn", factor=8.0, attention_factor=0.9, **FIRST)
    ),
    "llama-longrope": Tiny("llama", "llama-2", rope("longrope", factor=8.0, **FACTORS, **FIRST)),
    "mistral": Tiny("mistral", "mistral", {"sliding_window": None}),
    "mistral-nemo": Tiny("mistral", "tekken", {"sliding_window": None, "head_dim": 8}),
    "qwen2": Tiny("qwen2", "qwen"),
    "qwen3": Tiny("qwen3", "qwen", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3-yarn": Tiny("qwen3", "qwen", {"head_dim": 32, **rope("yarn", factor=8.0, **FIRST)}),
    "qwen3-moe": Tiny("qwen3_moe", "qwen", {"head_dim": 32, "norm_topk_prob": True, **EXPERTS}),
    "gemma3": Tiny(
        "gemma3_text",
        "gemma",
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": 8,
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            "final_logit_softcapping": 5.0,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            },
        },
    ),
}
