"""Write tiny random models of several architectures as GGUF, in llama.cpp's names and in f32."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from pathlib import Path

import gguf
import numpy as np

# Rows of 256 take every type of blocks.
WIDTH, HEADS, CONTEXT, BLOCKS, EXPERTS, STATE = 256, 4, 256, 2, 4, 32
IMAGE, PATCH = 32, 8
SPECIAL = ("<unk>", "<s>", "</s>", "<start_of_image>", "<end_of_image>")
LETTERS = "▁abcdefghijklmnopqrstuvwxyz"
TOKENS = (*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *LETTERS)

Shapes = dict[str, tuple[int, ...]]
Keys = dict[str, object]
SQUARE, VECTOR, TABLE = (WIDTH, WIDTH), (WIDTH,), (len(TOKENS), WIDTH)
ATTENTION = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), SQUARE)


def layers(
    shapes: Mapping[str, tuple[int, ...]], start: str = "", *, biased: bool = False
) -> Shapes:
    """Name the weight of each layer, and its bias."""
    weights = {f"{start}{name}.weight": shape for name, shape in shapes.items()}
    biases = {f"{start}{name}.bias": shape[:-1] or shape for name, shape in shapes.items()}
    return weights | biases if biased else weights


def bert() -> tuple[Keys, Shapes]:
    """Describe an encoder, with tables of positions and token types."""
    tables = {"token_embd": TABLE, "token_types": (2, WIDTH), "position_embd": (CONTEXT, WIDTH)}
    norms = {"attn_output_norm": VECTOR, "layer_output_norm": VECTOR}
    block = ATTENTION | norms | {"ffn_up": SQUARE, "ffn_down": SQUARE}
    shapes = layers(tables) | layers({"token_embd_norm": VECTOR}, biased=True)
    keys: Keys = {"attention.causal": False, "pooling_type": int(gguf.PoolingType.MEAN)}
    return keys, shapes | layers(block, "blk.0.", biased=True)


def gpt2() -> tuple[Keys, Shapes]:
    """Describe a decoder with a table of positions and a tied head."""
    block = {"attn_norm": VECTOR, "attn_qkv": (3 * WIDTH, WIDTH), "ffn_norm": VECTOR}
    block |= dict.fromkeys(("attn_output", "ffn_up", "ffn_down"), SQUARE)
    shapes = layers({"token_embd": TABLE, "position_embd": (CONTEXT, WIDTH)})
    shapes |= layers({"output_norm": VECTOR}, biased=True)
    return {}, shapes | layers(block, "blk.0.", biased=True)


def decoder(block: Shapes) -> Shapes:
    """Put a block between an embedding and a head."""
    ends = {"token_embd": TABLE, "output_norm": VECTOR, "output": TABLE}
    return layers(ends) | layers({"attn_norm": VECTOR} | block, "blk.0.")


def gpt_oss() -> tuple[Keys, Shapes]:
    """Describe a mixture of experts, whose biases are matrices."""
    experts = {f"ffn_{name}_exps": (EXPERTS, *SQUARE) for name in ("gate", "up", "down")}
    block = ATTENTION | experts | {"ffn_gate_inp": (EXPERTS, WIDTH)}
    keys: Keys = {"expert_count": EXPERTS, "expert_used_count": EXPERTS}
    keys |= {"expert_feed_forward_length": WIDTH, "attention.sliding_window": CONTEXT}
    shapes = decoder({"post_attention_norm": VECTOR, "attn_sinks": (HEADS,)})
    return keys, shapes | layers(block, "blk.0.", biased=True)


def mamba() -> tuple[Keys, Shapes]:
    """Describe a state-space model, whose matrix `A` has rows that blocks divide."""
    inner = 2 * WIDTH
    sizes = {"conv_kernel": 4, "inner_size": inner, "state_size": STATE, "time_step_rank": STATE}
    block = {"ssm_in": (2 * inner, WIDTH), "ssm_x": (3 * STATE, inner), "ssm_out": (WIDTH, inner)}
    shapes = decoder(dict(block)) | {"blk.0.ssm_a": (inner, STATE), "blk.0.ssm_d": (inner,)}
    shapes |= layers({"ssm_conv1d": (inner, 4), "ssm_dt": (inner, STATE)}, "blk.0.", biased=True)
    keys: Keys = {f"ssm.{name}": size for name, size in sizes.items()}
    return keys | {"attention.head_count": 0, "feed_forward_length": 0}, shapes


def llama() -> tuple[Keys, Shapes]:
    """Describe the decoder that reads what `clip` sees."""
    feed_forward = dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), SQUARE)
    return {}, decoder(ATTENTION | feed_forward | {"ffn_norm": VECTOR})


def clip() -> tuple[Keys, Shapes]:
    """Describe a vision tower with Gemma 3's projector."""
    block: Shapes = {"ln1": VECTOR, "ln2": VECTOR}
    block |= dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"), SQUARE)
    shapes = layers(block, "v.blk.0.", biased=True) | layers({"v.post_ln": VECTOR}, biased=True)
    shapes |= {"v.patch_embd.weight": (WIDTH, 3, PATCH, PATCH), "v.patch_embd.bias": VECTOR}
    shapes |= layers({"v.position_embd": ((IMAGE // PATCH) ** 2, WIDTH)})
    shapes |= layers({"mm.soft_emb_norm": VECTOR, "mm.input_projection": SQUARE})
    vision = SIZES | {"image_size": IMAGE, "patch_size": PATCH, "projection_dim": WIDTH}
    vision |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "projector.scale_factor": 1}
    keys: Keys = {"has_vision_encoder": True, "projector_type": "gemma3", "use_gelu": True}
    return keys | {f"vision.{name}": value for name, value in vision.items()}, shapes


SIZES: Keys = {
    "block_count": BLOCKS,
    "context_length": CONTEXT,
    "embedding_length": WIDTH,
    "feed_forward_length": WIDTH,
    "attention.head_count": HEADS,
    "attention.layer_norm_epsilon": 1e-5,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
MODELS: Mapping[str, Callable[[], tuple[Keys, Shapes]]] = {
    "bert": bert,
    "gpt2": gpt2,
    "gpt-oss": gpt_oss,
    "mamba": mamba,
    "llama": llama,
    "clip": clip,
}


def add_tokenizer(writer: gguf.GGUFWriter) -> None:
    """Add a vocabulary of bytes and letters."""
    kinds = [gguf.TokenType.CONTROL] * len(SPECIAL) + [gguf.TokenType.BYTE] * 256
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_scores([0.0] * len(TOKENS))
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * len(LETTERS))
    writer.add_token_type_count(2)


def write(architecture: str, seed: int, out: Path) -> None:
    """Write one of `MODELS`, with as many blocks like its first as it needs."""
    keys, shapes = MODELS[architecture]()
    writer, rng = gguf.GGUFWriter(out, architecture), np.random.default_rng(seed)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    for key, value in (SIZES | keys).items():
        kind = gguf.GGUFValueType.get_type(value)
        kind = gguf.GGUFValueType.UINT32 if kind == gguf.GGUFValueType.INT32 else kind
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    add_tokenizer(writer)
    copies = (
        {name.replace("blk.0.", f"blk.{block}."): shape for name, shape in shapes.items()}
        for block in range(BLOCKS)
    )
    for name, shape in ChainMap(*copies).items():
        values = rng.normal(0, WIDTH**-0.5, shape)
        if name.endswith("ssm_a"):
            values = -np.exp(values)
        elif shape == VECTOR and name.endswith(".weight"):
            values += 1
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
