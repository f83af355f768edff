"""Documents as slices of one long array, which is usually a memory-mapped file."""

import codecs
import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from posemb.config.schema import BYTES
from posemb.data.cache import fingerprint
from posemb.system import console
from posemb.system.text import BLOCK, format_of

TOKEN_FORMATS = (".bin", ".npy")
Offsets = Int[np.ndarray, " count"]
INDEX = np.dtype(
    [
        ("start", "<i8"),
        ("size", "<i8"),
        ("digest", "<u8"),  # of the text, whatever the tokenizer, or of a file's ids
        ("file", "<i8"),
        ("line", "<i8"),  # 0 for a whole file
        ("exact", "<i8"),  # whether the tokens decode to the text, byte for byte
    ]
)


def digest_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def decoded(text: Int[np.ndarray, " bytes"]) -> Iterator[str]:
    """Decodes a document's UTF-8 in blocks of bounded size."""
    blocks = (text[first : first + BLOCK].tobytes() for first in range(0, len(text), BLOCK))
    return codecs.iterdecode(blocks, "utf-8")


def mapped(path: Path, dtype: Any) -> np.ndarray:
    if not path.stat().st_size:  # an empty file cannot be mapped
        return np.zeros(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r"))


class Chain:
    """Several streams, read as if they lay end to end. Nothing is copied until it is read."""

    def __init__(self, streams: Sequence["np.ndarray | Chain"]) -> None:
        self.arrays: list[np.ndarray] = []
        for stream in streams:
            self.arrays += stream.arrays if isinstance(stream, Chain) else [stream]
        self.starts = np.cumsum([0, *map(len, self.arrays)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, places: Any) -> np.ndarray:
        """A slice with no stop ends with its array, as every document in that does."""
        if isinstance(places, slice):
            start, stop, _ = places.indices(len(self))
            number = int(self.starts[:-1].searchsorted(start, "right")) - 1
            rest, end = self.arrays[number][start - self.starts[number] :], self.starts[number + 1]
            if places.stop is None or stop <= end:
                return rest[: stop - start]
            return np.concatenate([rest, self[end:stop]])
        places = np.asarray(places)
        numbers = self.starts.searchsorted(places, "right") - 1
        values = np.zeros(np.shape(places), np.int32)
        for number in np.unique(numbers):
            own = numbers == number
            values[own] = self.arrays[number][places[own] - self.starts[number]]
        return values


@dataclasses.dataclass(frozen=True, eq=False)
class Documents:
    """An ordered selection of the documents in `stream`, which may hold others too.

    A row is a document or, where passages have been cut out, one of its parts. Those are
    neighbours, and share a file and a line.
    """

    stream: Int[np.ndarray, " tokens"] | Chain
    index: np.ndarray  # of dtype INDEX
    files: list[str]
    tokenizer: str = BYTES  # the digest of the tokenizer that made `stream`

    @classmethod
    def joined(cls, parts: Sequence["Documents"]) -> "Documents":
        """The rows of each part in turn. They must have one tokenizer."""
        if len(parts) == 1:
            return parts[0]
        indexes, start, files = [part.index.copy() for part in parts], 0, list[str]()
        for part, index in zip(parts, indexes, strict=True):
            index["start"] += start
            index["file"] += len(files)
            start, files = start + len(part.stream), files + part.files
        # The digests differ if only some parts spell special tokens.
        first, *others = sorted({part.tokenizer for part in parts})
        tokenizer = fingerprint([first, *others]) if others else first
        stream = Chain([part.stream for part in parts])
        return cls(stream, np.concatenate(indexes), files, tokenizer)

    @property
    def is_text(self) -> bool:
        """Whether the stream holds UTF-8, and not another tokenizer's ids."""
        return self.tokenizer == BYTES

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Int[np.ndarray, " length"]:
        start = self.starts[number]
        return self.stream[start : start + self.sizes[number]]

    def __iter__(self) -> Iterator[Int[np.ndarray, " length"]]:
        return map(self.__getitem__, range(len(self)))

    @property
    def starts(self) -> Offsets:
        return self.index["start"]

    @property
    def sizes(self) -> Offsets:
        return self.index["size"]

    @property
    def digests(self) -> Int[np.ndarray, " count"]:
        return self.index["digest"]

    @functools.cached_property
    def total(self) -> int:
        return int(self.sizes.sum())

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the texts, their order and their tokenizer. It ignores where they are kept."""
        content = hashlib.sha256(self.digests.tobytes() + self.sizes.tobytes())
        return fingerprint([self.tokenizer, content.hexdigest()])

    def take(self, some: Any) -> "Documents":
        return dataclasses.replace(self, index=self.index[some])

    def name(self, number: int) -> str:
        file, line = self.files[self.index["file"][number]], self.index["line"][number]
        unit = "document" if format_of(file) in TOKEN_FORMATS else "line"
        return f"{file}, {unit} {line}" if line else file

    def cut_at(self, number: int, place: int) -> int:
        """Returns the row's first offset from `place` on that is not inside a UTF-8 character."""
        row = self[number]
        while self.is_text and place < len(row) and row[place] & 0xC0 == 0x80:
            place += 1
        return int(place)

    def without_last(self, token: int | None) -> "Documents":
        """Shortens each row that ends in this token."""
        index = self.index.copy()
        index["size"] -= self.stream[self.starts + self.sizes - 1] == token
        return dataclasses.replace(self, index=index[index["size"] > 0])

    def parts(self, rows: Offsets, starts: Offsets, ends: Offsets) -> "Documents":
        """Returns these ranges of rows. Text is cut between characters."""
        index = self.index[rows]
        for number in np.flatnonzero(ends - starts < index["size"]):
            part, row = index[number], rows[number]
            start, end = self.cut_at(row, starts[number]), self.cut_at(row, ends[number])
            part["digest"] = digest_of(f"{part['digest']} bytes {start} {end}".encode())
            part["start"], part["size"] = part["start"] + start, end - start
        return dataclasses.replace(self, index=index[index["size"] > 0])

    @functools.cached_property
    def owners(self) -> Offsets:
        """Each row's document, as the number of that document's first row."""
        files, lines = self.index["file"], self.index["line"]
        is_first = (np.diff(files, prepend=-1) != 0) | (np.diff(lines, prepend=-1) != 0)
        return np.maximum.accumulate(np.where(is_first, np.arange(len(self)), 0))

    def holding(self, places: Offsets) -> Offsets:
        """Returns the document that holds each offset of the stream, as in `owners`, or -1."""
        rows = self.rows_at(places)
        return np.where(rows >= 0, self.owners[rows], -1)

    def rows_at(self, places: Offsets) -> Offsets:
        """Returns the row that holds each offset of the stream, or -1."""
        order, starts = self._in_stream_order
        rows = order[np.maximum(np.searchsorted(starts, places, "right") - 1, 0)]
        offsets = places - self.starts[rows]
        return np.where((offsets >= 0) & (offsets < self.sizes[rows]), rows, -1)

    @functools.cached_property
    def _in_stream_order(self) -> tuple[Offsets, Offsets]:
        order = np.lexsort((self.sizes, self.starts))
        return order, self.starts[order]

    @functools.cached_property
    def _ends(self) -> Offsets:
        return np.cumsum(self.sizes)

    def locate(self, place: int) -> tuple[int, int]:
        """Returns the document that holds a place of the concatenated ones, and the place in it."""
        number = int(self._ends.searchsorted(place, "right"))
        return number, place - int(self._ends[number] - self.sizes[number])

    def stretches(self, start: int, size: int) -> list[Int[np.ndarray, " length"]]:
        """Reads `size` tokens of the concatenated documents, as one array per document reached."""
        (number, skip), parts = self.locate(start), []
        while size:
            parts.append(self[number][skip : skip + size])
            size, number, skip = size - len(parts[-1]), number + 1, 0
        return parts


@dataclasses.dataclass(frozen=True, eq=False)
class Pairs:
    sources: Documents
    targets: Documents

    def __len__(self) -> int:
        return len(self.sources)

    @property
    def digests(self) -> Int[np.ndarray, " count"]:
        # An odd factor keeps (a, b) apart from (b, a).
        return self.sources.digests * np.uint64(0x9E3779B97F4A7C15) + self.targets.digests

    @property
    def fingerprint(self) -> str:
        return fingerprint([self.sources.fingerprint, self.targets.fingerprint])

    @property
    def sides(self) -> Documents:
        """All sources, then all targets. This needs untokenised pairs, which share one stream."""
        index = np.concatenate([self.sources.index, self.targets.index])
        return dataclasses.replace(self.sources, index=index)

    def take(self, some: Any) -> "Pairs":
        return Pairs(self.sources.take(some), self.targets.take(some))

    def without(self, unwanted: np.ndarray, why: str) -> "Pairs":
        self.say_left_out(unwanted, why)
        return self.take(~unwanted)

    def say_left_out(self, unwanted: np.ndarray, why: str) -> None:
        if unwanted.any():
            first = self.sources.name(int(unwanted.argmax()))
            console.note(f"Left out {unwanted.sum():,} pair(s) {why}; the first is at {first}.")
