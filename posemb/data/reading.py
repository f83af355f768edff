"""Streams a source into the cache once, as clean UTF-8 text and an index of its documents."""

import collections
import dataclasses
import hashlib
import json
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from posemb.data import overlap
from posemb.data.cache import Cache, entry_name
from posemb.data.documents import INDEX, Documents, Pairs, mapped
from posemb.data.files import File
from posemb.data.gutenberg import without_boilerplate
from posemb.data.sources import BUILTIN, Item, Source
from posemb.errors import require
from posemb.system import console
from posemb.system.text import printable

TEXT, ROWS, ABOUT = "text.bin", "index.bin", "about.json"
ROW = struct.Struct("<qqQqqq")  # one row of INDEX
# Raise it whenever the same files would be read differently. Cached tokens and tokenizers are keyed
# by their text, so they stay valid.
VERSION = 2
MOST_NOTES = 10


@dataclasses.dataclass(frozen=True)
class Stored:
    """A source in the cache. Documents are sorted longest first, so file names do not matter."""

    entry: str
    content: Documents | Pairs
    notes: list[str]
    of_records: bool


def read_source(source: Source, cache: Cache, most_bytes: int | None = None) -> Stored:
    """Reads the source, unless the cache has it for files of the same sizes and times."""
    files, notes = source.files(str(cache.root))

    def build(folder: Path) -> None:
        size = sum(file.size for file in files)
        cache.require_room(min(size, most_bytes or size))
        _write(source, files, folder, most_bytes)

    name = entry_name("text", VERSION, source, most_bytes, *files)
    stored = open_stored(cache.entry(name, build))
    if source.location != BUILTIN:
        for note in notes + stored.notes:
            console.note_once(printable(note))
    return stored


def open_stored(folder: Path) -> Stored:
    about = json.loads((folder / ABOUT).read_bytes())
    documents = Documents(
        mapped(folder / TEXT, np.uint8), mapped(folder / ROWS, INDEX), about["files"]
    )
    content: Documents | Pairs = documents
    if about["pairs"]:
        content = Pairs(documents.take(slice(0, None, 2)), documents.take(slice(1, None, 2)))
    return Stored(folder.name, content, about["notes"], about["records"])


def _write(source: Source, files: list[File], folder: Path, most_bytes: int | None) -> None:
    size = sum(file.size for file in files)
    of_files: list[str] = []
    with (
        (folder / TEXT).open("wb") as text,
        (folder / ROWS).open("wb") as rows,
        console.counting_bytes("Reading", min(size, most_bytes or size)) as on_read,
    ):
        writer = _Writer(text, rows, most_bytes)
        for item in source.read(files, on_read, of_files.append):
            writer.add(item)
            if writer.is_full:
                break
        text.truncate()
    documents = Documents(np.zeros(0), np.fromfile(folder / ROWS, INDEX), list(writer.names))
    holds = "pairs. Give each line a source and a target" if source.of_pairs else "text"
    require(len(documents), f"The corpus {source.location} holds no {holds}. Check the path.")
    unit = "pair" if source.of_pairs else "record" if source.holds_records(files) else "file"
    notes = of_files[:MOST_NOTES]
    if more := len(of_files) - len(notes):
        notes.append(f"There are {more:,} more such notes on the files of {source.location}.")
    if count := writer.counts["empty"]:
        what = "pair(s) with an empty side" if source.of_pairs else f"empty {unit}(s)"
        notes.append(f"Left out {count:,} {what}, such as {writer.first_empty}.")
    if count := writer.counts["books"]:
        notes.append(f"Removed Project Gutenberg's header and licence from {count:,} book(s).")
    are_records = len(documents) > 1 and documents.index["line"].all()
    if source.rows == "auto" and are_records and overlap.is_mostly_short(documents):
        notes.append(
            f"Each of the short records of {source.location} is a document, so their order is "
            "lost. If they are the lines of a text, join them with data.rows=lines."
        )
    if not source.of_pairs:
        order = np.lexsort((documents.digests, -documents.sizes))
        repeats = np.append(False, np.diff(documents.digests[order]) == 0)
        documents.index[order[~repeats]].tofile(folder / ROWS)
        if repeats.any():
            example = documents.name(order[repeats][0])
            notes.append(f"Left out {repeats.sum():,} duplicate {unit}(s), such as {example}.")
    names = [printable(name) for name in documents.files]
    about = {"files": names, "pairs": source.of_pairs, "records": unit != "file"}
    (folder / ABOUT).write_text(json.dumps(about | {"notes": notes}))


class _Writer:
    def __init__(self, text: IO[bytes], rows: IO[bytes], most_bytes: int | None) -> None:
        self.text, self.rows, self.most_bytes, self.size = text, rows, most_bytes, 0
        self.names: dict[str, int] = {}
        self.counts: collections.Counter[str] = collections.Counter()
        self.first_empty, self.is_full = "", False

    def add(self, item: Item) -> None:
        before, sides = self.size, item.sides
        if len(sides) == 1:
            sides = [self._document(sides[0])]
        written = [self._append(blocks) for blocks in sides]
        if all(filled for *_, filled in written):
            file = self.names.setdefault(item.name, len(self.names))
            for start, size, digest, _ in written:
                self.rows.write(ROW.pack(start, size, digest, file, item.line, True))
            return
        self.size = self.text.seek(before)
        self.counts["empty"] += 1
        self.first_empty = self.first_empty or (
            f"{item.name}, line {item.line}" if item.line else item.name
        )

    def _document(self, blocks: Iterable[str]) -> Iterator[str]:
        """Yields the text without boilerplate, cut at `most_bytes`, and ending in a newline."""
        last = "\n"
        for block in without_boilerplate(blocks, lambda: self.counts.update(books=1)):
            room = None if self.most_bytes is None else self.most_bytes - self.size
            content = b"" if room is None else block.encode()
            if is_last := room is not None and len(content) >= room:
                block = content[:room].decode(errors="ignore")  # drops half a character
            last = block[-1:] or last
            yield block
            if is_last:
                self.is_full = True
                break
        if last != "\n":
            yield "\n"

    def _append(self, blocks: Iterable[str]) -> tuple[int, int, int, bool]:
        start, digest, filled = self.size, hashlib.sha256(), False
        for block in blocks:
            content = block.encode()
            self.size += self.text.write(content)
            digest.update(content)
            filled = filled or bool(block.strip())
        return start, self.size - start, int.from_bytes(digest.digest()[:8]), filled
