"""Maps files of token ids into memory, checks their ids, and finds their documents."""

import contextlib
import dataclasses
import hashlib
import os
import struct
from collections.abc import Callable

import numpy as np
from jaxtyping import Int

from posemb.data.documents import INDEX, Offsets
from posemb.data.files import File
from posemb.data.tokenizers.base import Tokenizer
from posemb.errors import UsageError, require
from posemb.system.paths import is_remote
from posemb.system.text import format_of

BLOCK = 1 << 20  # ids
# llm.c's files, and so modded-nanogpt's, start with 256 int32s: a magic number, a version, a count.
HEADER_BYTES, TYPE_OF_MAGIC = 1024, {20240520: "<u2", 20240801: "<u4"}
SET_TYPE = "If the ids are of another integer type, set data.token_type."


@dataclasses.dataclass(frozen=True)
class TokenFile:
    """Where a file's ids lie in it. `count` may leave the last ones out."""

    file: File
    dtype: str
    offset: int
    count: int

    @classmethod
    def of(cls, file: File, tokenizer: Tokenizer, token_type: str | None) -> "TokenFile":
        """A header decides the integer type; then `token_type`; then the tokenizer's size."""
        path = file.path
        require(
            not is_remote(path) and path.lower().endswith(format_of(path)),
            f"{path} cannot be mapped into memory. Give token ids as a local, uncompressed file.",
        )
        require(file.size, f"{path} is empty. Fetch it again, or leave it out.")
        try:
            with open(path, "rb") as stream:
                head = stream.read(HEADER_BYTES)
        except PermissionError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        if declared := _declared(file, head):
            name = np.dtype(declared.dtype).name
            require(
                token_type in (None, name),
                f"The header of {path} says that its ids are {name}. Unset data.token_type.",
            )
            return declared
        dtype = np.dtype(token_type or tokenizer.dtype).newbyteorder("<")
        require(
            not _is_text(head),
            f"{path} holds text, and its name says that it holds token ids. Name it .txt.",
        )
        require(
            file.size % dtype.itemsize == 0,
            f"{path} has {file.size:,} bytes, which is no whole number of {dtype.name} ids. "
            f"Fetch it again if it was cut short. {SET_TYPE}",
        )
        raw = cls(file, dtype.str, 0, file.size // dtype.itemsize)
        require(
            raw.count < 4 or raw.mapped()[1:BLOCK:2].any(),
            f"Read as {dtype.name}, every second id of {path} is 0, so it seems to hold a wider "
            "integer type. Set data.token_type to the one that it was written with.",
        )
        return raw

    def mapped(self) -> Int[np.ndarray, " count"]:
        return np.asarray(np.memmap(self.file.path, self.dtype, "r", self.offset, (self.count,)))

    @property
    def is_unchanged(self) -> bool:
        return os.path.isfile(self.file.path) and File.at(self.file.path) == self.file

    def index(self, tokenizer: Tokenizer, advance: Callable[[int], None]) -> np.ndarray:
        """Returns a row of INDEX for each document, which runs up to and with its end token."""
        ids, end = self.mapped(), tokenizer.specials.end
        stops = np.union1d(self._places_of_ends(ids, tokenizer) + 1, [self.count])
        index = np.zeros(len(stops), INDEX)
        index["size"] = np.diff(stops, prepend=0)
        index["start"], index["line"] = stops - index["size"], np.arange(1, len(stops) + 1)
        index["exact"] = tokenizer.lossless
        contents = index["size"] - (ids[stops - 1] == end)
        index, contents = index[contents > 0], contents[contents > 0]
        digests, dtype = [], tokenizer.dtype  # one type, so that the file's own does not matter
        for start, size in zip(index["start"].tolist(), contents.tolist(), strict=True):
            digest, document = hashlib.sha256(), ids[start : start + size]
            for first in range(0, size, BLOCK):
                digest.update(document[first : first + BLOCK].astype(dtype, copy=False).data)
            digests.append(digest.digest()[:8])
            advance(document.nbytes)
        index["digest"] = np.frombuffer(b"".join(digests), ">u8")
        return index

    def _places_of_ends(self, ids: Int[np.ndarray, " count"], tokenizer: Tokenizer) -> Offsets:
        """Checks every id on the way."""
        places, vocabulary = [], tokenizer.vocabulary_size
        for first in range(0, len(ids), BLOCK):
            block = ids[first : first + BLOCK]
            if block.min() < 0 or block.max() >= vocabulary:
                place = first + int(np.argmax((block < 0) | (block >= vocabulary)))
                raise UsageError(
                    f"Token {place + 1:,} of {self.file.path}, read as {ids.dtype.name}, has the "
                    f"id {ids[place]:,}, and the tokenizer's ids run from 0 to {vocabulary - 1:,}. "
                    "Set data.tokenizer to the one that wrote the file."
                    + ("" if self.offset else f" {SET_TYPE}")
                )
            places.append(first + np.flatnonzero(block == tokenizer.specials.end))
        return np.concatenate(places)


def _declared(file: File, head: bytes) -> TokenFile | None:
    """The layout that a header declares. Some `.npy` files, such as OLMo's, have no header."""
    path = file.path
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        try:
            array = np.load(path, mmap_mode="r")
        except ValueError as error:
            raise UsageError(f"{path} is not a whole array of ids ({error}).") from None
        require(
            array.dtype.kind in "iu" and array.ndim == 1 and array.size,
            f"{path} holds {array.dtype.name} of shape {array.shape}. Save the ids as one row of "
            "integers, with the end token after each document and no padding.",
        )
        return TokenFile(file, array.dtype.str, array.offset, array.size)
    magic, _, count = struct.unpack_from("<3i", head.ljust(HEADER_BYTES))
    if dtype := TYPE_OF_MAGIC.get(magic):
        require(
            count > 0 and file.size == HEADER_BYTES + count * np.dtype(dtype).itemsize,
            f"The header of {path} promises {count:,} ids, and its size differs. Fetch it again.",
        )
        return TokenFile(file, dtype, HEADER_BYTES, count)
    return None


def _is_text(head: bytes) -> bool:
    """Common ids are small, so real ones have bytes that are control characters."""
    with contextlib.suppress(UnicodeDecodeError):
        text = head.rpartition(b" ")[0].decode("utf-8-sig")  # the rest may be half a character
        return len(text) > HEADER_BYTES // 16 and "".join(text.split()).isprintable()
    return False
