"""Train small tokenizers that treat a text as those of real models do."""

import json
from collections.abc import Callable
from functools import partial

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

SIZE = 700
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
SPACE = "\u2581"
SAMPLE = (
    "I've been TOLD he'S there, 3.3 or 1234567 times...\n\n\tdef f(x):\n        return x/2  \r\n"
    "camelCaseWord, na\u00efve \u043d\u0435\u0449\u043e \u6211\u60f3\u5728apple\u5de5\u4f5c "
    "\U0001f680 <think>a   b</think><|im_start|>user\nhi<|im_end|>\n"
)

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
START, UPPER, LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
WORDS, SIGNS = rf"{CONTRACTIONS}|{START}\p{{L}}+", r" ?[^\s\p{L}\p{N}]+"
LLAMA3 = rf"{WORDS}|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{BLANKS}"
QWEN2 = rf"{WORDS}|\p{{N}}|{SIGNS}[\r\n]*|{BLANKS}"
TEKKEN = rf"{START}{UPPER}*{LOWER}+|{START}{UPPER}+{LOWER}*|\p{{N}}|{SIGNS}[\r\n/]*|{BLANKS}"


def finished(tokenizer: Tokenizer, *, adds_bos: bool) -> Tokenizer:
    """Add two tokens that are not special, and the BOS token if a text starts with it."""
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in ("<think>", "</think>")])
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", SPECIAL.index("<s>"))]
        )
    return tokenizer


def byte_level(corpus: list[str], pattern: str | None, *, digits: bool = False) -> Tokenizer:
    """Split words by `pattern`, or else as GPT-2 does."""
    of_tiktoken = pattern in {LLAMA3, TEKKEN}
    tokenizer = Tokenizer(models.BPE(ignore_merges=of_tiktoken))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern is None)
    # Merges that were learned across words show a wrong pattern at once.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    first = [pre_tokenizers.Digits(individual_digits=True)] * digits
    first += [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*first, as_bytes])
    tokenizer.normalizer = normalizers.NFC() if pattern == QWEN2 else None
    tokenizer.decoder = decoders.ByteLevel()
    return finished(tokenizer, adds_bos=of_tiktoken)


def sentence_piece(corpus: list[str], family: str) -> Tokenizer:
    """Merge characters and fall back to bytes, as `family` does."""
    learner = Tokenizer(models.BPE())
    learner.normalizer = normalizers.Replace(" ", SPACE)
    trainer = trainers.BpeTrainer(vocab_size=SIZE - 256, limit_alphabet=90, show_progress=False)
    learner.train_from_iterator(corpus, trainer)
    learned = json.loads(learner.to_str())["model"]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    # As in SentencePiece, any two pieces that make a third are merged, in the order of the thirds.
    cuts = ((piece[:at], piece[at:]) for piece in learned["vocab"] for at in range(1, len(piece)))
    merges = [cut for cut in cuts if all(part in vocabulary for part in cut)]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=SPECIAL[0], byte_fallback=True))
    spaces = normalizers.Replace(" ", SPACE)
    if family == "llama":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), spaces])
    elif family == "mistral":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = spaces
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        tokenizer.add_tokens([AddedToken(SPACE * 2, normalized=False)])
    tokenizer.add_special_tokens(SPECIAL)
    return finished(tokenizer, adds_bos=True)


FAMILIES: dict[str, Callable[[list[str]], Tokenizer]] = {
    "gpt-2": partial(byte_level, pattern=None),
    "smollm": partial(byte_level, pattern=None, digits=True),
    "llama-3": partial(byte_level, pattern=LLAMA3),
    "qwen": partial(byte_level, pattern=QWEN2),
    "tekken": partial(byte_level, pattern=TEKKEN),
    "llama-2": partial(sentence_piece, family="llama"),
    "mistral": partial(sentence_piece, family="mistral"),
    "gemma": partial(sentence_piece, family="gemma"),
}


def train(family: str, text: str) -> Tokenizer:
    """Train on the start of `text`, and on the awkward parts of `SAMPLE`."""
    pieces = [text[at : at + 12].replace("<unk>", "") for at in range(0, 12_000, 12)]
    plain = SAMPLE.split("<think>", maxsplit=1)[0]
    return FAMILIES[family](pieces + [plain[at : at + 6] for at in range(len(plain))] * 2)
