"""Loads a tokenizer from a file, a checkpoint's folder, the Hugging Face Hub, or a run."""

import dataclasses
import itertools
import json
from typing import Any

from etils import epath

from posemb.data.tokenizers.base import ByteTokenizer, Specials, Tokenizer
from posemb.data.tokenizers.subwords import (
    JSON_FILE,
    MODEL_FILE,
    JsonTokenizer,
    SentencePieceTokenizer,
)
from posemb.errors import UsageError, require
from posemb.text import read_text

BYTES, HUB = "bytes", "hf:"
SPEC_FILE = "spec.json"
FILES = (JSON_FILE, MODEL_FILE, "spiece.model", "sentencepiece.bpe.model")
CONFIG_FILES = ("special_tokens_map.json", "tokenizer_config.json", "config.json")
# For each role: the keys that may name its token in those files, then its usual spellings.
ROLES = {
    "start": (("bos_token", "cls_token"), ("<s>", "[CLS]", "<|endoftext|>")),
    "end": (("eos_token", "sep_token"), ("</s>", "[SEP]", "<|endoftext|>")),
    "mask": (("mask_token",), ("<mask>", "[MASK]")),
}


def load_tokenizer(spec: str) -> Tokenizer:
    """`bytes`, `hf:NAME[@REVISION]`, a file, a checkpoint's folder, or a run's `tokenizer/`."""
    if spec == BYTES:
        return ByteTokenizer()
    if spec.startswith(HUB):
        return _from_checkpoint(spec, _download(spec))
    path = epath.Path(spec)
    require(path.exists(), f"There is no tokenizer at {spec}. Check data.tokenizer.")
    if not path.is_dir():
        return _with_specials(_parse(path), {})
    if (path / SPEC_FILE).exists():
        return read_stored(path)
    return _from_checkpoint(spec, path)


def stored_files(tokenizer: Tokenizer, asked_for: str) -> dict[str, bytes]:
    """What `read_stored` needs, with the file that marks it as whole last."""
    spec = {
        "type": asked_for,
        "file": next(iter(tokenizer.files), None),
        "digest": tokenizer.digest,
        "specials": dataclasses.asdict(tokenizer.specials),
    }
    return tokenizer.files | {SPEC_FILE: (json.dumps(spec) + "\n").encode()}


def stored_type(folder: epath.Path) -> str | None:
    """The value of data.tokenizer that the stored tokenizer came from, if there is one."""
    return _json(folder / SPEC_FILE).get("type") if (folder / SPEC_FILE).exists() else None


def read_stored(folder: epath.Path) -> Tokenizer:
    spec = _json(folder / SPEC_FILE)
    damaged = f"The tokenizer in {folder} is not as it was stored. Restore it from a copy."
    if spec.get("file") is None:
        require(spec.get("digest", BYTES) == BYTES, damaged)
        return ByteTokenizer()
    require(spec["file"] in FILES and isinstance(spec.get("specials"), dict), damaged)
    loaded, ids = _parse(folder / spec["file"]), spec["specials"]
    start, end, mask = map(ids.get, ROLES)
    loaded.specials = Specials(start, end, mask, tuple(ids.get("sentinels", ())))
    require(loaded.digest == spec.get("digest"), damaged)
    return loaded


def _json(path: epath.Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        found = None
    require(isinstance(found, dict), f"{path} is not a JSON object. Restore it from a copy.")
    return found


def _parse(path: epath.Path) -> JsonTokenizer | SentencePieceTokenizer:
    try:
        if path.suffix.lower() == ".json":
            return JsonTokenizer(read_text(path).encode())
        return SentencePieceTokenizer(path.read_bytes())
    except UsageError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise UsageError(
            f"{path} is neither a tokenizer.json nor a SentencePiece model ({error}). "
            "Check data.tokenizer."
        ) from None


def _from_checkpoint(spec: str, folder: epath.Path) -> Tokenizer:
    def present(names: tuple[str, ...]) -> list[epath.Path]:
        return [folder / name for name in names if (folder / name).exists()]

    paths = present(FILES)
    require(paths, f"{spec} holds none of {', '.join(FILES)}. Choose another tokenizer.")
    config: dict[str, Any] = {}
    for found in present(CONFIG_FILES):
        config |= {key: value for key, value in _json(found).items() if value is not None}
    return _with_specials(_parse(paths[0]), config)


def _with_specials(
    tokenizer: JsonTokenizer | SentencePieceTokenizer, config: dict[str, Any]
) -> Tokenizer:
    ids = tokenizer.special_ids

    def find(keys: tuple[str, ...], usual: tuple[str, ...]) -> int | None:
        named: list[Any] = [config.get(key) for key in keys]
        tokens: list[Any] = [
            token.get("content") if isinstance(token, dict) else token for token in named
        ]
        return next((ids[token] for token in (*tokens, *usual) if token in ids), None)

    start, end, mask = (find(*role) for role in ROLES.values())
    numbered = (f"<extra_id_{n}>" for n in itertools.count())
    sentinels = tuple(ids[token] for token in itertools.takewhile(ids.__contains__, numbered))
    if not sentinels and config.get("model_type") == "t5":  # its model file leaves them out
        size = tokenizer.vocabulary_size
        sentinels = tuple(reversed(range(size, size + config.get("extra_ids", 100))))
    if sentinels and start is None:
        start = ids.get("<pad>")
    tokenizer.specials = Specials(config.get("decoder_start_token_id", start), end, mask, sentinels)
    return tokenizer


def _download(spec: str) -> epath.Path:
    import huggingface_hub

    repository, _, revision = spec.removeprefix(HUB).partition("@")
    try:
        return epath.Path(
            huggingface_hub.snapshot_download(
                repository, revision=revision or None, allow_patterns=[*FILES, *CONFIG_FILES]
            )
        )
    except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as error:
        raise UsageError(
            f"Cannot fetch {spec} ({str(error).strip().splitlines()[0]}). Check the name and the "
            "connection, or download its files and give their folder."
        ) from None
