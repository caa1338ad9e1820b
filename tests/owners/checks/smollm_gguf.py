"""Write SmolLM2 as an f16 GGUF file in llama.cpp's conventions, with the gguf package."""

import json
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    """Add the byte-level vocabulary and its merges."""
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_add_bos_token(value=False)


def interleave(rows: torch.Tensor, head_size: int) -> torch.Tensor:
    """Put the two rows of each rotary pair side by side, not half a head apart."""
    order = torch.arange(len(rows)).reshape(-1, 2, head_size // 2).mT.flatten()
    return rows[order]


def write(folder: Path, out: Path) -> None:
    """Convert the model in `folder`."""
    config = json.loads((folder / "config.json").read_bytes())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_name("SmolLM2")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(head_size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in load_file(folder / "model.safetensors").items():
        values = stored.float() if stored.ndim == 1 else stored.half()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = interleave(values, head_size)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
