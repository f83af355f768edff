"""What every tokenizer offers, and the one that needs no file: bytes."""

import abc
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Int

from posemb.data.tokenizers.pieces import Piece, pieces_of

Ids = Int[np.ndarray, " length"]
# Case, spacing, a decomposed accent, a ligature, a control character and rare scripts.
PROBE = "Aa  b\t\n\n c \x01 e\u0301 \ufb01 \u0f40\U0001f9ea\U00013000 \n"


@dataclasses.dataclass(frozen=True)
class Specials:
    """The ids of a checkpoint's own special tokens. Those it lacks follow the vocabulary."""

    start: int | None = None
    end: int | None = None
    mask: int | None = None
    sentinels: tuple[int, ...] = ()


class Tokenizer(abc.ABC):
    """Encoding adds no special token, and text that spells one stays text."""

    vocabulary_size: int
    specials = Specials()
    unknown: int | None = None  # the id that stands for text outside the vocabulary
    cuts_anywhere = False  # whether no token ever spans two characters

    @abc.abstractmethod
    def encode_whole(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text in one go, which takes memory in proportion."""

    @abc.abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @property
    @abc.abstractmethod
    def spellings(self) -> list[bytes]:
        """The bytes that each token stands for."""

    @property
    @abc.abstractmethod
    def files(self) -> dict[str, bytes]:
        """What must be stored to make this tokenizer again, by file name."""

    @abc.abstractmethod
    def to_json(self) -> str | None:
        """The content of a tokenizer.json, if it has one."""

    def encode(self, text: str) -> Ids:
        found = self.encode_pieces(list(self.pieces([text], "The text")))
        return np.fromiter(itertools.chain.from_iterable(found), np.int32)

    def decode(self, ids: Iterable[int]) -> str:
        """Ids outside the vocabulary, and bytes that are not valid UTF-8, become U+FFFD."""
        runs = itertools.groupby(map(int, ids), lambda i: 0 <= i < self.vocabulary_size)
        return "".join(
            self._decode(list(run)) if known else "\ufffd" * len(list(run)) for known, run in runs
        )

    def pieces(self, blocks: Iterable[str], name: str) -> Iterator[Piece]:
        return pieces_of(blocks, None if self.cuts_anywhere else self.encode_whole, name)

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[list[int]]:
        found = self.encode_whole([piece.context + piece.text for piece in pieces])
        return [ids[piece.context_tokens :] for ids, piece in zip(found, pieces, strict=True)]

    def spells(self, ids: Iterable[int], text: str, first: bool = True) -> bool:
        """SentencePiece puts a space before a text, in its first token, which is never a target."""
        spelled, content = b"".join(map(self.spellings.__getitem__, ids)), text.encode()
        return spelled == content or (first and spelled == b" " + content)

    @functools.cached_property
    def lossless(self) -> bool:
        """Whether awkward text survives. Bits per byte rests on a check of the text itself."""
        return self.spells(self.encode(PROBE), PROBE)

    @functools.cached_property
    def byte_counts(self) -> Int[np.ndarray, " vocabulary"]:
        return np.array([len(spelling) for spelling in self.spellings])

    @functools.cached_property
    def digest(self) -> str:
        content = b"".join(
            [repr(dataclasses.astuple(self.specials)).encode(), *self.files.values()]
        )
        return hashlib.sha256(content).hexdigest()[:16]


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
