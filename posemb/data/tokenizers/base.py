"""The interface of all tokenizers, and the byte tokenizer."""

import abc
import copy
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Self

import numpy as np
from jaxtyping import Int

from posemb.data.examples import Ids
from posemb.data.tokenizers.by_word import ByWord, WordStarts
from posemb.data.tokenizers.metadata import Metadata
from posemb.data.tokenizers.pieces import Piece, pieces_of
from posemb.errors import UsageError

# Case, spacing, a decomposed accent, a ligature, a control character and rare scripts.
PROBE = "Aa  b\t\n\n c \x01 e\u0301 \ufb01 \u0f40\U0001f9ea\U00013000 \n"
LEAST_BY_WORD = 1 << 16  # a shorter text repeats too few of its words to gain


@dataclasses.dataclass(frozen=True)
class Specials:
    """The ids of a tokenizer's special tokens. `Objective` numbers those that it lacks."""

    start: int | None = None
    end: int | None = None
    mask: int | None = None
    sentinels: tuple[int, ...] = ()


class Tokenizer(abc.ABC):
    """Encoding adds no special token. A model's tokenizer reads text as that model's corpus was."""

    vocabulary_size: int
    specials = Specials()
    special_ids: Mapping[str, int] = MappingProxyType({})
    metadata = Metadata()
    narrowed = False  # whether `within` cut off its last ids, which no text may then use
    reads_specials = False  # whether text that spells a special token becomes that token
    _model_start: tuple[int, ...] | None = None  # set by `bound`
    unknown: int | None = None  # the id that stands for text outside the vocabulary
    cuts_anywhere = False  # whether no token ever spans two characters
    word_starts: WordStarts | None = None  # set if a text's tokens are surely those of its words

    @abc.abstractmethod
    def encode_whole(self, texts: Sequence[str]) -> list[list[int]]:
        """Encodes each as plain text in one call, which takes memory in proportion to it."""

    @abc.abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @property
    @abc.abstractmethod
    def spellings(self) -> list[bytes]:
        """The bytes that each token stands for."""

    @property
    @abc.abstractmethod
    def files(self) -> dict[str, bytes]:
        """The files from which this tokenizer can be loaded again, by name."""

    def to_json(self) -> str | None:
        """Returns the content of a tokenizer.json, or None if it cannot be written as one."""
        return None

    @property
    def dtype(self) -> np.dtype:
        """The type in which its ids are stored."""
        return np.dtype("<u2" if self.vocabulary_size <= 1 << 16 else "<u4")

    @property
    def markers(self) -> Mapping[str, int]:
        """The tokens that `encode` produces only if it reads special tokens."""
        return self.special_ids

    @property
    def template_ids(self) -> tuple[int, ...]:
        """The ids that transformers puts before a text."""
        return ()

    @property
    def adds_start(self) -> bool:
        """Whether transformers puts the start token before a text, and nothing else."""
        return self.template_ids == (self.specials.start,)

    @property
    def is_bound(self) -> bool:
        return self._model_start is not None

    @property
    def start_ids(self) -> tuple[int, ...]:
        """The ids that go before each input of this tokenizer's model: a start token, or none."""
        return self.template_ids if self._model_start is None else self._model_start

    def bound(self, start: int | None) -> Self:
        """A copy for a model whose inputs open with `start`, whatever the template says."""
        other = copy.copy(self)
        other._model_start = () if start is None else (start,)
        return other

    def reading(self, special_tokens: bool | None) -> Self:
        """This tokenizer under `data.special_tokens`. None leaves it as it is."""
        if special_tokens in (None, self.reads_specials) or not self.markers:
            return self
        other = copy.copy(self)
        other.reads_specials = not self.reads_specials
        return other

    def _encode_with_specials(self, texts: Sequence[str]) -> list[list[int]]:
        return self.encode_whole(texts)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return (self._encode_with_specials if self.reads_specials else self.encode_whole)(texts)

    def encode(self, text: str, *, special_tokens: bool | None = None) -> Ids:
        """Returns the text's token ids as an int32 array, with no start or end token added.

        `special_tokens` says whether text such as `</s>` becomes that token, as in transformers.
        The tokenizer of a loaded model follows its `data.special_tokens` by default.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:  # how Python hands on a stray byte in an argument
            raise UsageError(
                f"Character {error.start + 1} of the text is a byte that is not UTF-8. Convert "
                "the text to UTF-8, for example with iconv."
            ) from None
        reader = self.reading(special_tokens)
        parts = reader.piece_encoder(len(text))(list(reader.pieces([text], "The text")))
        return np.concatenate([np.zeros(0, np.int32), *parts])

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of these ids. Unknown ids and invalid UTF-8 become U+FFFD."""
        names = {i: name for name, i in self.markers.items()}
        runs = itertools.groupby(map(int, ids), lambda i: 0 <= i < self.vocabulary_size)
        return "".join(
            self._decode(list(run)) if known else "".join(names.get(i, "\ufffd") for i in run)
            for known, run in runs
        )

    def pieces(self, blocks: Iterable[str], name: str) -> Iterator[Piece]:
        return pieces_of(blocks, None if self.cuts_anywhere else self._encode, name)

    def piece_encoder(self, size: int) -> Callable[[Sequence[Piece]], list[Ids]]:
        """Returns a function that encodes batches of the pieces of a text of about this size."""
        word_starts = self.word_starts if size >= LEAST_BY_WORD else None
        encode = ByWord(self._encode, word_starts) if word_starts else self._encode

        def encode_pieces(pieces: Sequence[Piece]) -> list[Ids]:
            encoded = encode([piece.context + piece.text for piece in pieces])
            return [
                self._checked(np.asarray(ids, np.int32)[piece.context_tokens :])
                for ids, piece in zip(encoded, pieces, strict=True)
            ]

        return encode_pieces

    def within(self, rows: int) -> Self:
        """Limits the vocabulary to an embedding of `rows` rows, which may lack the last tokens."""
        if self.vocabulary_size <= rows:
            return self
        narrow, own = copy.copy(self), self.specials
        vars(narrow).pop("digest", None)
        narrow.vocabulary_size, narrow.narrowed = rows, True
        start, end, mask = (
            None if i is None or i >= rows else i for i in (own.start, own.end, own.mask)
        )
        narrow.specials = Specials(start, end, mask, tuple(i for i in own.sentinels if i < rows))
        return narrow

    def _checked(self, ids: Ids) -> Ids:
        if self.narrowed and (last := int(ids.max(initial=0))) >= self.vocabulary_size:
            raise UsageError(
                f"The text holds the token {self._decode([last])!r}, whose id {last} is past the "
                f"model's {self.vocabulary_size} embeddings. Take it out of the text or, if it is "
                "a special token, set data.special_tokens=false."
            )
        return ids

    def spells(self, ids: Iterable[int], text: str) -> bool:
        """Whether the ids decode to exactly this text."""
        return is_spelling(b"".join(map(self.spellings.__getitem__, ids)), text)

    @functools.cached_property
    def lossless(self) -> bool:
        """Whether a sample of awkward text survives encoding. Bits per byte does not use this."""
        return self.spells(self.encode(PROBE), PROBE)

    @functools.cached_property
    def byte_counts(self) -> Int[np.ndarray, " vocabulary"]:
        return np.array([len(spelling) for spelling in self.spellings])

    @functools.cached_property
    def digest(self) -> str:
        ids = dataclasses.astuple(self.specials) + (self.vocabulary_size,) * self.narrowed
        content = b"".join([repr(ids).encode(), *self.files.values()])
        return hashlib.sha256(content).hexdigest()[:16]


def is_spelling(spelled: bytes, text: str, first: bool = True) -> bool:
    """Whether the bytes that tokens spell are exactly this text.

    If the text is `first` in its document, SentencePiece's leading space is allowed, since the
    first token is never a target.
    """
    content = text.encode()
    return spelled == content or (first and spelled == b" " + content)


def byte_alphabet() -> list[str]:
    """GPT-2's printable character for each byte."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = itertools.count(0x100)
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


class ByteTokenizer(Tokenizer):
    """One token per UTF-8 byte."""

    vocabulary_size = 256
    cuts_anywhere = True
    digest = "bytes"

    def encode_whole(self, texts: Sequence[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def _decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")

    @functools.cached_property
    def spellings(self) -> list[bytes]:
        return [bytes([byte]) for byte in range(256)]

    @property
    def files(self) -> dict[str, bytes]:
        return {}

    def to_json(self) -> str:
        step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        vocabulary = {character: byte for byte, character in enumerate(byte_alphabet())}
        model = {"type": "BPE", "vocab": vocabulary, "merges": []}
        return json.dumps(
            {"version": "1.0", "added_tokens": [], "normalizer": None, "post_processor": None}
            | {"pre_tokenizer": step, "decoder": step, "model": model}
        )
