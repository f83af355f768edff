"""Writes a tokenizer so that transformers gives a model the ids that posemb gives it."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from posemb.data.tokenizers.base import Tokenizer
from posemb.data.tokenizers.subwords import JSON_FILE, MODEL_FILE, library, steady
from posemb.data.tokenizers.vocab_and_merges import opening_template
from posemb.errors import require
from posemb.system import console

# These tie tokenizer_config.json to its own class, code or files.
LEFT_BEHIND = ("auto_map", "backend", "name_or_path", "special_tokens_map_file", "tokenizer_file")
START = "<|start_of_input|>"


class Tokens(NamedTuple):
    """A model's special tokens, and what it expects of its tokenizer."""

    start: int | None
    ends: Sequence[int]
    opens_with_start: bool
    reads_specials_as_text: bool


def files_and_config(
    tokenizer: Tokenizer, tokens: Tokens, length: int
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Returns the tokenizer's own files, and the content of tokenizer_config.json."""
    metadata, files = tokenizer.metadata, tokenizer.files
    # Naming an ordinary token as special would change how transformers splits text.
    names = {i: name for name, i in tokenizer.special_ids.items()}
    roles = {"bos_token": tokens.start, "eos_token": tokens.ends[0] if tokens.ends else None}
    config: dict[str, Any] = {role: names[i] for role, i in roles.items() if i in names}
    config["clean_up_tokenization_spaces"] = False
    config["model_input_names"] = ["input_ids", "attention_mask"]
    config |= {key: value for key, value in metadata.config.items() if key not in LEFT_BEHIND}
    # Under any other class, transformers would rebuild the tokenizer in that family's own way.
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("model_max_length"), int):
        config["model_max_length"] = max(config["model_max_length"], length)
    is_published = bool(metadata.generation)  # the weights descend from the tokenizer's checkpoint
    # A published model's chat template needs its special tokens, however a later corpus was read.
    if not is_published:
        config.pop("split_special_tokens", None)
        config |= {"legacy": True} if "legacy" in config else {}
        config |= {"split_special_tokens": True} if tokens.reads_specials_as_text else {}
    if not is_published or tokenizer.adds_start != tokens.opens_with_start:
        files, config = _opened_as_trained(tokenizer, tokens, config)
    if MODEL_FILE in files and not _converts_exactly(files[MODEL_FILE]):
        config["tokenizer_class"] = "SentencePieceBackend"
        console.note_once(
            "Load this tokenizer with transformers' SentencePieceBackend. For some families "
            "AutoTokenizer chooses another class, which gives other ids."
        )
        config["special_tokens_pattern"] = "bos" if config.get("add_bos_token") else "none"
    return files, config


def _opened_as_trained(
    tokenizer: Tokenizer, tokens: Tokens, config: dict[str, Any]
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Makes the tokenizer add the model's start token to a text, if it has one, and no other."""
    config = config | {key: False for key in ("add_bos_token", "add_eos_token") if key in config}
    start, as_json = tokens.start if tokens.opens_with_start else None, tokenizer.to_json()
    if as_json is None:
        if start is not None:
            names = {i: name for name, i in tokenizer.special_ids.items()}
            require(
                start in names,
                "This model's start token (data.start_token) is not in its SentencePiece model, "
                "so no exported tokenizer could add it. Train with a tokenizer.json to export.",
            )
            config |= {"bos_token": names[start], "add_bos_token": True}
        return tokenizer.files, config
    spec = steady(json.loads(as_json)) | {"post_processor": None}
    if start is not None:
        spec, name = _naming(spec, start, tokenizer.vocabulary_size)
        spec["post_processor"] = opening_template(name, start)
        config |= {"bos_token": name, "add_bos_token": True}
    return {JSON_FILE: json.dumps(spec, ensure_ascii=False).encode()}, config


def _naming(spec: dict[str, Any], start: int, size: int) -> tuple[dict[str, Any], str]:
    """Returns the spec with a token for `start`, and its name. Added ids can have no gaps."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": i, "content": START if i == start else f"<|token_{i}|>", "special": True} | flags
        for i in range(size, start + 1)
    ]
    spec = spec | {"added_tokens": [*spec["added_tokens"], *added]}
    name = library().Tokenizer.from_str(json.dumps(spec)).id_to_token(start)
    require(
        name is not None and (not added or name == START),
        f"This model's start token (data.start_token) has the id {start}, which its tokenizer "
        "cannot give to a token. Train with another tokenizer to export.",
    )
    return spec, name


def _converts_exactly(content: bytes) -> bool:
    """Whether transformers' fast form of this SentencePiece model gives the same ids.

    It has no model of whole words, and it normalises user-defined pieces such as a newline. The
    slow form has the right ids always, but decodes a byte as <0xC3>, so it comes second.
    """
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model = ModelProto.FromString(content)
    own = "".join(piece.piece for piece in model.pieces if piece.type == piece.USER_DEFINED)
    altered = model.normalizer_spec.precompiled_charsmap and not (
        own.isascii() and own.isprintable()
    )
    return not altered and model.trainer_spec.model_type != model.trainer_spec.WORD
