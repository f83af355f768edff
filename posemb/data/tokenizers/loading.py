"""Loads a tokenizer from a file, a checkpoint's folder, the Hugging Face Hub, or a run."""

import contextlib
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any

from etils import epath

from posemb.config.schema import BYTES
from posemb.data.tokenizers.base import ByteTokenizer, Specials, Tokenizer
from posemb.data.tokenizers.metadata import ADDED, Metadata
from posemb.data.tokenizers.subwords import (
    JSON_FILE,
    MODEL_FILE,
    JsonTokenizer,
    SentencePieceTokenizer,
)
from posemb.data.tokenizers.vocab_and_merges import MERGES, VOCABULARY, as_tokenizer_json
from posemb.errors import UsageError, require
from posemb.system.paths import StrictPath
from posemb.system.text import read_text

HUB = "hf:"
SPEC_FILE = "spec.json"
FILES = (JSON_FILE, MODEL_FILE, "spiece.model", "sentencepiece.bpe.model")
CONFIG_FILES = ("special_tokens_map.json", "tokenizer_config.json", "config.json")
ADDED_FILE = "added_tokens.json"
TEMPLATE_FILE, MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
OPTIONAL = (ADDED_FILE, TEMPLATE_FILE, f"{MORE_TEMPLATES}/*.jinja")
# For each role: the keys that may name its token in those files, then its usual spellings.
ROLES = {
    "start": (("bos_token", "cls_token"), ("<s>", "[CLS]", "<|endoftext|>")),
    "end": (("eos_token", "sep_token"), ("</s>", "[SEP]", "<|endoftext|>")),
    "mask": (("mask_token",), ("<mask>", "[MASK]")),
}


def load_tokenizer(spec: str) -> Tokenizer:
    """Loads `bytes`, `hf:NAME[@REVISION]`, a file, a checkpoint folder or a run's `tokenizer/`."""
    if spec == BYTES:
        return ByteTokenizer()
    if spec.startswith(HUB):
        return _from_checkpoint(spec, _download(spec))
    path = StrictPath(spec)
    require(path.exists(), f"There is no tokenizer at {spec}. Check data.tokenizer.")
    if not path.is_dir():
        return _with_specials(_parse(path), {})
    if (path / SPEC_FILE).exists():
        stored = read_stored(path)
        stored.metadata = Metadata(stored.metadata.config)  # the rest is about that run's weights
        return stored
    return _from_checkpoint(spec, path)


def stored_files(tokenizer: Tokenizer, spec_name: str) -> dict[str, bytes]:
    """Returns the files that `read_stored` needs. The last one marks the folder as complete."""
    spec: dict[str, Any] = {
        "type": spec_name,
        "file": next(iter(tokenizer.files), None),
        "digest": tokenizer.digest,
        "specials": dataclasses.asdict(tokenizer.specials),
    }
    if tokenizer.narrowed:
        spec["rows"] = tokenizer.vocabulary_size
    if tokenizer.metadata != Metadata():
        spec["metadata"] = dataclasses.asdict(tokenizer.metadata)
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
    rows, metadata = spec.get("rows", loaded.vocabulary_size), spec.get("metadata", {})
    require(isinstance(rows, int) and isinstance(metadata, dict), damaged)
    loaded = loaded.within(rows)
    loaded.metadata = Metadata(metadata.get("config", {}), metadata.get("generation", {}))
    start, end, mask = map(ids.get, ROLES)
    loaded.specials = Specials(start, end, mask, tuple(ids.get("sentinels", ())))
    require(loaded.digest == spec.get("digest"), damaged)
    return loaded


def _json(path: epath.Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    require(isinstance(content, dict), f"{path} is not a JSON object. Restore it from a copy.")
    return content


@contextlib.contextmanager
def _parsing(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise UsageError(f"{problem} ({error}). {remedy}") from None


def _parse(path: epath.Path) -> Tokenizer:
    problem = f"{path} is neither a tokenizer.json nor a SentencePiece model"
    with _parsing(problem, "Check data.tokenizer."):
        if path.suffix.lower() == ".json":
            return JsonTokenizer(read_text(path).encode())
        return SentencePieceTokenizer(path.read_bytes())


def _from_checkpoint(spec: str, folder: epath.Path) -> Tokenizer:
    *named, model = (_json(folder / n) if (folder / n).exists() else {} for n in CONFIG_FILES)
    metadata = _metadata(folder, _merged(*named))
    if path := next((folder / name for name in FILES if (folder / name).exists()), None):
        tokenizer = _parse(path)
    else:
        require(
            (folder / VOCABULARY).exists() and (folder / MERGES).exists(),
            f"{spec} holds none of {', '.join(FILES)}, nor {VOCABULARY} with {MERGES}. Add its "
            "tokenizer's files, or choose another.",
        )
        vocabulary, merges = _json(folder / VOCABULARY), read_text(folder / MERGES)
        problem = f"{VOCABULARY} and {MERGES} in {folder} do not make a tokenizer"
        with _parsing(problem, "Get them again."):
            content = as_tokenizer_json(vocabulary, merges, metadata, model.get("model_type"))
            tokenizer = JsonTokenizer(content)
    tokenizer.metadata = metadata
    return _with_specials(tokenizer, _merged(*named, model))


def _merged(*configs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for one in configs for key, value in one.items() if value is not None}


def _metadata(folder: epath.Path, config: dict[str, Any]) -> Metadata:
    """As in transformers, template files override the config, and added_tokens.json does not."""
    if ADDED not in config and (folder / ADDED_FILE).exists():
        special = Metadata(config).named_tokens
        config[ADDED] = {
            str(i): {"content": text, "special": text in special, "normalized": text not in special}
            for text, i in _json(folder / ADDED_FILE).items()
        }
    paths = {"default": folder / TEMPLATE_FILE}
    if (folder / MORE_TEMPLATES).is_dir():
        more = sorted((folder / MORE_TEMPLATES).iterdir())
        paths |= {path.stem: path for path in more if path.suffix == ".jinja"}
    templates = {name: read_text(path) for name, path in paths.items() if path.exists()}
    if list(templates) == ["default"]:
        config["chat_template"] = templates["default"]
    elif templates:
        config["chat_template"] = [{"name": n, "template": t} for n, t in templates.items()]
    return Metadata(config)


def _with_specials(tokenizer: Tokenizer, config: dict[str, Any]) -> Tokenizer:
    ids = tokenizer.special_ids

    def find(keys: tuple[str, ...], usual: tuple[str, ...]) -> int | None:
        tokens = filter(None, map(Metadata(config).token, keys))
        return next((ids[token] for token in (*tokens, *usual) if token in ids), None)

    start, end, mask = (find(*role) for role in ROLES.values())
    numbered = (f"<extra_id_{n}>" for n in itertools.count())
    sentinels = tuple(ids[token] for token in itertools.takewhile(ids.__contains__, numbered))
    if not sentinels and config.get("model_type") == "t5":  # its model file leaves them out
        size = tokenizer.vocabulary_size
        sentinels = tuple(reversed(range(size, size + config.get("extra_ids", 100))))
    if sentinels and start is None:
        start = ids.get("<pad>")
    # The template shows what a model saw before each text. A name or a spelling only suggests it.
    if tokenizer.template_ids and not config.get("is_encoder_decoder"):
        start = tokenizer.template_ids[0]
    else:
        start = config.get("decoder_start_token_id", start)
    tokenizer.specials = Specials(start, end, mask, sentinels)
    return tokenizer


def _download(spec: str) -> epath.Path:
    import huggingface_hub

    repository, _, revision = spec.removeprefix(HUB).partition("@")

    fetch = functools.partial(huggingface_hub.snapshot_download, revision=revision or None)
    try:
        folder = epath.Path(fetch(repository, allow_patterns=[*FILES, *CONFIG_FILES, *OPTIONAL]))
        if any((folder / name).exists() for name in FILES):
            return folder
        return epath.Path(fetch(repository, allow_patterns=[VOCABULARY, MERGES]))
    except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as error:
        raise UsageError(
            f"Cannot fetch {spec} ({str(error).strip().splitlines()[0]}). Check the name and the "
            "connection, or download its files and give their folder."
        ) from None
