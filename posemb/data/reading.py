"""Streams a source into the cache once, as clean UTF-8 text and an index of its documents.

Token ids stay in their own files, so the cache holds only their index.
"""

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
from posemb.data.documents import INDEX, Chain, Documents, Pairs, mapped
from posemb.data.files import File
from posemb.data.gutenberg import without_boilerplate
from posemb.data.sources import BUILTIN, Item, Source
from posemb.data.token_files import TokenFile
from posemb.data.tokenizers.base import ByteTokenizer, Tokenizer
from posemb.errors import UsageError, require
from posemb.system import console
from posemb.system.text import printable

TEXT, ROWS, ABOUT = "text.bin", "index.bin", "about.json"
ROW = struct.Struct("<qqQqqq")  # one row of INDEX
# Raise it whenever the same files would be read differently. Cached tokens and tokenizers are keyed
# by their text, so they stay valid.
VERSION = 2
MOST_NOTES = 10
OF_TEXT, OF_IDS = "text", "ids"  # how an entry's name starts


@dataclasses.dataclass(frozen=True)
class Stored:
    """A source in the cache. Documents are sorted longest first, so file names do not matter."""

    entry: str
    content: Documents | Pairs
    notes: list[str]
    of_records: bool
    commit: str | None = None  # of a dataset on the Hub


def read_source(
    source: Source, cache: Cache, most_bytes: int | None = None, tokenizer: Tokenizer | None = None
) -> Stored:
    """Reads the source, unless the cache has it for files of the same sizes and times.

    Files of token ids need the `tokenizer` that wrote them.
    """
    files, notes = source.files(cache)
    _say(source, notes)  # they give the size of a download before it starts
    if source.holds_ids(files):
        most_ids = most_bytes and most_bytes // overlap.BYTES_PER_ID
        entry = _entry_of_ids(source, files, cache, most_ids, tokenizer)
    else:
        name = entry_name(OF_TEXT, VERSION, source, most_bytes, *files)
        entry = cache.entry(name, lambda folder: _write(source, files, cache, most_bytes, folder))
    stored = open_stored(entry)
    require(stored, f"The files of {source.location} are still being written. Try again later.")
    assert stored is not None
    _say(source, stored.notes)
    return dataclasses.replace(stored, commit=files[0].version) if source.on_hub else stored


def _say(source: Source, notes: list[str]) -> None:
    if source.location != BUILTIN:
        for note in notes:
            console.note_once(printable(note))


def open_stored(folder: Path) -> Stored | None:
    """Returns None if the entry is the index of token files that have changed or gone."""
    about, index = json.loads((folder / ABOUT).read_bytes()), mapped(folder / ROWS, INDEX)
    if "token_files" in about:
        files = [TokenFile(File(*file), *layout) for file, *layout in about["token_files"]]
        if not all(file.is_unchanged for file in files):
            return None
        stream = files[0].mapped() if len(files) == 1 else Chain([f.mapped() for f in files])
        documents = Documents(stream, index, about["files"], about["tokenizer"])
    else:
        documents = Documents(mapped(folder / TEXT, np.uint8), index, about["files"])
    content: Documents | Pairs = documents
    if about["pairs"]:
        content = Pairs(documents.take(slice(0, None, 2)), documents.take(slice(1, None, 2)))
    return Stored(folder.name, content, about["notes"], about["records"])


def _entry_of_ids(
    source: Source, files: list[File], cache: Cache, most: int | None, tokenizer: Tokenizer | None
) -> Path:
    if tokenizer is None or isinstance(tokenizer, ByteTokenizer):
        raise UsageError(
            f"{source.location} holds token ids. Set data.tokenizer to the one that wrote them, "
            "as a path or hf:NAME. nanoGPT's is hf:openai-community/gpt2."
        )
    if source.on_hub and most is None:
        cache.require_room(sum(file.size for file in files))
    needed, room = [], most
    for file in files:
        needed.append(TokenFile.of(source.local(file), tokenizer, source.token_type))
        if room is not None:
            needed[-1] = dataclasses.replace(needed[-1], count=min(needed[-1].count, room))
            if not (room := room - needed[-1].count):
                break
    name = entry_name(OF_IDS, VERSION, tokenizer.digest, *needed)
    return cache.entry(name, lambda folder: _write_index(source, needed, tokenizer, folder))


def _write_index(
    source: Source, files: list[TokenFile], tokenizer: Tokenizer, folder: Path
) -> None:
    names, parts = [printable(file.file.path) for file in files], []
    size = sum(file.mapped().nbytes for file in files)
    with console.counting_bytes("Reading", size) as advance:
        for file, name in zip(files, names, strict=True):
            parts.append(Documents(file.mapped(), file.index(tokenizer, advance), [name]))
    documents = Documents.joined(parts)
    require(len(documents), f"{source.location} holds only end tokens. Check the path.")
    notes = _write_distinct(documents, "document", folder)
    if count := sum(file.count for file in files) - documents.total:
        notes.append(f"Left out {count:,} end token(s) of {source.location} that end no text.")
    if whole := [part.files[0] for part in parts if len(part) == 1]:
        notes.append(
            f"{len(whole):,} file(s), such as {whole[0]}, are one document each, since no end "
            f"token ({tokenizer.specials.end}) divides them."
        )
    about = {"files": names, "pairs": False, "records": True, "notes": notes}
    layout = {"token_files": list(map(dataclasses.astuple, files)), "tokenizer": tokenizer.digest}
    (folder / ABOUT).write_text(json.dumps(about | layout))


def _write_distinct(documents: Documents, unit: str, folder: Path) -> list[str]:
    """Writes the index longest first, without duplicates. Returns a note on those, if any."""
    order = np.lexsort((documents.digests, -documents.sizes))
    is_first = np.zeros(len(order), bool)
    is_first[np.unique(documents.digests[order], return_index=True)[1]] = True
    documents.index[order[is_first]].tofile(folder / ROWS)
    repeats = order[~is_first]
    if not len(repeats):
        return []
    return [f"Left out {len(repeats):,} duplicate {unit}(s), such as {documents.name(repeats[0])}."]


def _write(
    source: Source, files: list[File], cache: Cache, most_bytes: int | None, folder: Path
) -> None:
    size = sum(file.size for file in files)
    cache.require_room(min(size, most_bytes or size))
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
        notes += _write_distinct(documents, unit, folder)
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
