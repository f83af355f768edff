"""Puts a byte-level BPE that is saved as vocab.json and merges.txt into a tokenizer.json."""

import json
from typing import Any

from posemb.data.tokenizers.metadata import ADDED, Metadata
from posemb.errors import require

VOCABULARY, MERGES = "vocab.json", "merges.txt"
END = "<|endoftext|>"  # special in each of these classes, whether or not a file says so
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The files do not say how to normalise or split words; the class in transformers does. Each entry
# says whether it applies NFC, and gives its pattern for words if that is not GPT-2's.
CLASSES = {
    "GPT2Tokenizer": (False, None),
    "GPTNeoXTokenizer": (True, None),
    "Qwen2Tokenizer": (True, QWEN_WORDS),
}
OF_MODEL = {
    "gpt2": "GPT2Tokenizer",
    "gpt_neo": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "qwen2": "Qwen2Tokenizer",
}


def as_tokenizer_json(
    vocabulary: dict[str, Any], merges: str, metadata: Metadata, model_type: str | None
) -> bytes:
    """Builds the JSON directly, so that its digest does not depend on the `tokenizers` version."""
    config = metadata.config
    name = config.get("tokenizer_class") or OF_MODEL.get(model_type or "gpt2", "not given")
    require(
        name.removesuffix("Fast") in CLASSES,
        f"posemb reads {VOCABULARY} and {MERGES} for {', '.join(CLASSES)}, and this "
        f"tokenizer_class is {name}. Load the tokenizer in transformers and call save_pretrained, "
        "which writes a tokenizer.json.",
    )
    composes, words = CLASSES[name.removesuffix("Fast")]
    # In the vocabulary, an added token keeps its id even if the ids before it are unused.
    vocabulary = vocabulary | metadata.added_ids
    pairs = [line for line in merges.split("\n") if line and not line.startswith("#version")]
    to_bytes = {"type": "ByteLevel", "trim_offsets": False, "use_regex": not words}
    to_bytes["add_prefix_space"] = bool(config.get("add_prefix_space"))
    split = {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
    steps = [split, to_bytes] if words else [to_bytes]
    start = metadata.token("bos_token") or END
    template = opening_template(start, vocabulary[start]) if config.get("add_bos_token") else None
    spec = {
        "version": "1.0",
        "added_tokens": _added_tokens(vocabulary, metadata),
        "normalizer": {"type": "NFC"} if composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": pairs},
        "post_processor": template,
        "decoder": to_bytes,
    }
    return json.dumps(spec).encode()


def _added_tokens(vocabulary: dict[str, int], metadata: Metadata) -> list[dict[str, Any]]:
    added = {token["content"]: token for token in metadata.config.get(ADDED, {}).values()}
    for content in filter(vocabulary.__contains__, (*metadata.named_tokens, END)):
        added[content] = added.get(content, {}) | {"special": True}
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return [
        {"id": vocabulary[content], "content": content} | {f: bool(token.get(f)) for f in flags}
        for content, token in added.items()
    ]


def opening_template(token: str, number: int) -> dict[str, Any]:
    """The post-processor that puts this token before each text."""
    start = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {token: {"id": token, "ids": [number], "tokens": [token]}},
    }
