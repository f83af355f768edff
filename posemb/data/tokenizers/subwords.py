"""Tokenizers kept in a file: a tokenizer.json, or a SentencePiece model."""

import functools
import json
import re
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from posemb.data.tokenizers.base import Tokenizer, byte_alphabet
from posemb.data.tokenizers.by_word import word_starts_of
from posemb.errors import require

JSON_FILE, MODEL_FILE = "tokenizer.json", "tokenizer.model"
SPACE_MARK = "\u2581"
BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# The protobuf for normalizer_spec.add_dummy_prefix = false, which overrides the model before it.
NO_OPENING_SPACE = b"\x1a\x02\x18\x00"
UNSPELLABLE = "\U0010ffff \U0010fffe"  # no word holds this, so it hides a token from matching


def library() -> ModuleType:
    import tokenizers

    require(
        hasattr(tokenizers, "trainers"),
        f"tokenizers {tokenizers.__version__} has another interface, and cannot train. "
        "Install 'tokenizers<1'.",
    )
    return tokenizers


def _spelling(token: str, byte_fallback: bool) -> bytes:
    if byte_fallback and (byte := BYTE_TOKEN.fullmatch(token)):
        return bytes.fromhex(byte[1])
    return token.replace(SPACE_MARK, " ").encode()


def steady(spec: dict[str, Any]) -> dict[str, Any]:
    """Turns off padding, truncation and dropout in the content of a tokenizer.json."""
    model = spec["model"] | ({"dropout": None} if "merges" in spec["model"] else {})
    return spec | {"padding": None, "truncation": None, "model": model}


class JsonTokenizer(Tokenizer):
    def __init__(self, content: bytes) -> None:
        self._spec = spec = json.loads(content)
        self._whole = library().Tokenizer.from_str(json.dumps(steady(spec)))
        self.vocabulary_size = max(self._whole.get_vocab().values()) + 1
        self.special_ids = {t["content"]: t["id"] for t in spec["added_tokens"] if t["special"]}
        model = spec["model"]
        self.unknown = model.get("unk_id")
        if model.get("unk_token"):
            self.unknown = self._whole.token_to_id(model["unk_token"])
        self.cuts_anywhere = model.get("merges") == [] and not any(
            spec.get(part) for part in ("normalizer", "pre_tokenizer", "added_tokens")
        )
        self.word_starts = word_starts_of(spec)

    @functools.cached_property
    def _encoder(self) -> Any:
        """A copy of the tokenizer that never turns text into a special token."""
        spec, specials = steady(self._spec), self.special_ids
        model, added = spec["model"], spec["added_tokens"]

        def hidden(token: str) -> str:
            return UNSPELLABLE + token if token in specials else token

        # These models would find a special token in their own vocabulary, as T5's finds </s>.
        if isinstance(model["vocab"], list):
            model["vocab"] = [[hidden(token), score] for token, score in model["vocab"]]
        elif "merges" not in model:
            model["vocab"] = {hidden(token): i for token, i in model["vocab"].items()}
            model["unk_token"] = hidden(model["unk_token"])
        if "merges" not in model:
            added = [token | {"content": hidden(token["content"])} for token in added]
        encoder = library().Tokenizer.from_str(
            json.dumps(spec | {"post_processor": None, "model": model, "added_tokens": added})
        )
        encoder.encode_special_tokens = True
        return encoder

    @functools.cached_property
    def template_ids(self) -> tuple[int, ...]:
        # A stand-in that surely has a token for the text shows where the template puts a text.
        lib = library()
        stand_in = lib.Tokenizer(lib.models.WordLevel({"a": 0}, unk_token="a"))
        if self._whole.post_processor:
            stand_in.post_processor = self._whole.post_processor
        encoding = stand_in.encode("a")
        return tuple(encoding.ids[: encoding.special_tokens_mask.index(0)])

    def _encode_with_specials(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self._whole.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode_whole(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self._encoder.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _decode(self, ids: list[int]) -> str:
        return self._whole.decode(ids, skip_special_tokens=False)

    @functools.cached_property
    def spellings(self) -> list[bytes]:
        steps = json.dumps([self._spec.get(part) for part in ("normalizer", "pre_tokenizer")])
        byte_of = {character: byte for byte, character in enumerate(byte_alphabet())}
        added = {token["id"] for token in self._spec["added_tokens"]}
        vocabulary = self._whole.get_vocab()
        spellings = [b""] * (max(vocabulary.values()) + 1)
        for token, i in vocabulary.items():
            if i == self.unknown:
                continue
            if '"ByteLevel"' in steps and i not in added and byte_of.keys() >= set(token):
                spellings[i] = bytes(byte_of[character] for character in token)
            elif json.dumps(SPACE_MARK) in steps:
                spellings[i] = _spelling(token, self._spec["model"].get("byte_fallback", False))
            else:
                spellings[i] = token.encode()
        return spellings

    @property
    def files(self) -> dict[str, bytes]:
        return {JSON_FILE: self.to_json().encode()}

    def to_json(self) -> str:
        return json.dumps(self._spec, ensure_ascii=False, sort_keys=True)


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, content: bytes) -> None:
        import sentencepiece

        self._content = content
        self._model = model = sentencepiece.SentencePieceProcessor(model_proto=content)
        self.vocabulary_size, self.unknown = model.get_piece_size(), model.unk_id()
        self.special_ids = {
            model.id_to_piece(i): i for i in range(self.vocabulary_size) if model.is_control(i)
        }

    def encode_whole(self, texts: Sequence[str]) -> list[list[int]]:
        return self._model.encode(list(texts))

    @property
    def template_ids(self) -> tuple[int, ...]:
        start = self.specials.start
        return (start,) if start is not None and self.metadata.config.get("add_bos_token") else ()

    @property
    def markers(self) -> dict[str, int]:
        """The special tokens, including those that a checkpoint added outside the model's file."""
        sentinels = {f"<extra_id_{n}>": i for n, i in enumerate(self.specials.sentinels)}
        unknown = {self._model.id_to_piece(self._model.unk_id()): self._model.unk_id()}
        return {**self.special_ids, **unknown, **sentinels, **self.metadata.added_ids}

    @functools.cached_property
    def _unspaced(self) -> Any:
        import sentencepiece

        return sentencepiece.SentencePieceProcessor(model_proto=self._content + NO_OPENING_SPACE)

    def _encode_with_specials(self, texts: Sequence[str]) -> list[list[int]]:
        ids = self.markers
        later = self._model if self.metadata.spaces_each_stretch else self._unspaced
        spelled = "|".join(map(re.escape, sorted(ids, key=len, reverse=True)))
        stretches = [re.split(f"({spelled})", text) for text in texts]
        encoded = self._model.encode([first for first, *_ in stretches])
        for tokens, (_, *rest) in zip(encoded, stretches, strict=True):
            for name, part in zip(rest[::2], rest[1::2], strict=True):
                tokens += [ids[name], *later.encode(part)]
        return encoded

    def _decode(self, ids: list[int]) -> str:
        return self._model.decode(ids)

    @functools.cached_property
    def spellings(self) -> list[bytes]:
        model = self._model
        return [
            b"" if i == self.unknown else _spelling(model.id_to_piece(i), model.is_byte(i))
            for i in range(self.vocabulary_size)
        ]

    @property
    def files(self) -> dict[str, bytes]:
        return {MODEL_FILE: self._content}
