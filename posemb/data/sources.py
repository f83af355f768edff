"""Where documents and pairs come from: the standard library, files, TFDS or the Hub."""

import dataclasses
import functools
import itertools
import os
import sysconfig
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from posemb.config.schema import BUILTIN, Data, Rows
from posemb.data import hub, records, tfds
from posemb.data.cache import Cache
from posemb.data.documents import TOKEN_FORMATS
from posemb.data.files import File, find_files
from posemb.data.records import Fields
from posemb.data.tables import Say
from posemb.errors import UsageError, require
from posemb.system.paths import is_remote
from posemb.system.text import OnRead, format_of

STDLIB = sysconfig.get_path("stdlib")
# Installed packages, tests, and generated tables, which are not text that anyone wrote.
NOT_BUILTIN = {
    *("site-packages", "dist-packages", "test", "tests", "idle_test"),
    *("encodings", "pydoc_data"),
}
ROWS_LOOKED_AT = 1000


class Item(NamedTuple):
    """A document, or the two sides of a pair, each as blocks of text."""

    name: str  # of its file or dataset
    line: int  # 0 for a whole file
    sides: list[Iterable[str]]


@dataclasses.dataclass(frozen=True)
class Source:
    location: str
    fields: Fields = dataclasses.field(default_factory=Fields)
    targets: str | None = None  # the second of two parallel files
    split: str = "train"
    data_dir: str | None = None
    rows: Rows | None = None  # pairs have none
    token_type: str | None = dataclasses.field(default=None, repr=False)  # it decides no text

    @classmethod
    def of(cls, data: Data, purpose: str = "train", location: str | None = None) -> "Source":
        """The text of `data.PURPOSE_source`, or for training of `location` or `data.source`."""
        location, targets, split = (
            location or data.source,
            data.target_source,
            data.split or "train",
        )
        keys: tuple[str, ...] = (data.text_key or "text",)
        if purpose == "eval":
            location, targets = str(data.eval_source), data.eval_target_source
            split, keys = data.eval_split or "test", (data.eval_text_key or keys[0],)
        elif purpose == "validation":
            location, targets = str(data.validation_source), data.validation_target_source
            split = data.validation_split or "validation"
        if data.objective == "pairs":
            keys = (data.source_key or "source", data.target_key or "target")
        fields = records.Fields(keys, data.encoding or "utf-8")
        data_dir = data.data_dir if location.startswith(tfds.PREFIX) else None
        return cls(location, fields, targets, split, data_dir, data.rows, data.token_type)

    @property
    def of_pairs(self) -> bool:
        return len(self.fields.keys) == 2

    @functools.cached_property
    def _dataset(self) -> tfds.Dataset | None:
        name = self.location.removeprefix(tfds.PREFIX)
        return tfds.Dataset(name, self.split, self.data_dir) if name != self.location else None

    @property
    def on_hub(self) -> hub.Dataset | None:
        return hub.Dataset.of(self.location, self.split) if hub.is_dataset(self.location) else None

    def local(self, file: File) -> File:
        """One of `files`, fetched if it is on the Hub."""
        return self.on_hub.fetched(file) if self.on_hub else file

    def files(self, cache: Cache) -> tuple[list[File], list[str]]:
        """Returns every file to read, and notes on those that are left out."""
        if self.location == BUILTIN:
            return [File.at(path) for path in sorted(_standard_library())], []
        if self._dataset:
            return self._dataset.files(), []
        if self.targets:
            return [File.at(self.location), File.at(self.targets)], []
        root = str(cache.root)
        files, notes = self.on_hub.files(cache) if self.on_hub else find_files(self.location, root)
        plain = [file.path for file in files if format_of(file.path) not in records.FORMATS]
        if plain and self.of_pairs:
            raise UsageError(
                f"Pairs come from {', '.join(records.FORMATS)} files, or from two parallel files, "
                f"not from {plain[0]} alone. Leave it out, or name the file of targets too."
            )
        is_ids = {format_of(file.path) in TOKEN_FORMATS: file.path for file in files}
        if len(is_ids) > 1:
            raise UsageError(
                f"{self.location} holds token ids, such as {is_ids[True]}, and other files, such "
                f"as {is_ids[False]}. Name one kind, with a glob."
            )
        if 0 < len(plain) < len(files):
            notes.append(
                f"Beside the records, {len(plain)} other file(s) are read as one document each, "
                f"such as {plain[0]}. A glob would leave them out."
            )
        return files, notes

    def holds_records(self, files: list[File]) -> bool:
        return bool(self._dataset) or any(format_of(f.path) in records.FORMATS for f in files)

    def holds_ids(self, files: list[File]) -> bool:
        return not self.of_pairs and any(format_of(f.path) in TOKEN_FORMATS for f in files)

    def read(self, files: list[File], on_read: OnRead, say: Say) -> Iterator[Item]:
        if self._dataset:
            rows = self._dataset.records(self.fields, on_read)
            yield from self._documents(str(self._dataset), rows, say)
        elif self.targets:
            yield from _items(self.location, self._parallel(files, on_read))
        else:
            for file in files:
                yield from self._read_file(self.local(file), on_read, say)

    def _read_file(self, file: File, on_read: OnRead, say: Say) -> Iterator[Item]:
        if self.location == BUILTIN:
            with tokenize.open(file.path) as code:
                yield Item(os.path.relpath(file.path, STDLIB), 0, [[code.read()]])
        elif format_of(file.path) in records.FORMATS:
            rows = records.read_records(file, self.fields, on_read, say)
            yield from self._documents(file.path, rows, say)
        else:
            yield Item(file.path, 0, [self.fields.blocks(file, on_read)])

    def _documents(self, name: str, rows: Iterator[records.Record], say: Say) -> Iterator[Item]:
        """Yields each record, or all as one document if they are the lines of a text."""
        items, are_lines = _items(name, rows), self.rows == "lines"
        if self.rows == "auto":
            items, ahead = itertools.tee(items)
            are_lines = _look_like_lines(map(_text, ahead))
            del ahead  # or it would keep every record in memory
            if are_lines:
                say(f"The rows of {name} are lines, so they are joined, as with data.rows=lines.")
        if are_lines:
            yield Item(name, 0, [(_text(item).removesuffix("\n") + "\n" for item in items)])
        else:
            yield from items

    def _parallel(self, files: list[File], on_read: OnRead) -> Iterator[records.Record]:
        rows = itertools.zip_longest(*(self.fields.lines(file, on_read) for file in files))
        for number, row in enumerate(rows, 1):
            if None not in row:
                yield number, list(row)
                continue
            require(
                not any(line and line.strip() for line in row),
                f"{files[row.index(None)].path} ends before the other file, so line {number} has "
                "no partner. Align the files.",
            )


def short_names(locations: Sequence[str]) -> list[str]:
    """The shortest end of each path that tells it from the others. Datasets keep their names."""

    def shortened(location: str) -> str:
        if not os.path.isabs(location) and not is_remote(location):
            return location
        steps, others = location.split("/"), set(locations) - {location}
        ends = ("/".join(steps[-count:]) for count in range(1, len(steps)))
        telling = (end for end in ends if not any(f"/{o}".endswith(f"/{end}") for o in others))
        return next((end for end in telling if not end.startswith("*")), location)

    return list(map(shortened, locations))


def _items(name: str, rows: Iterable[records.Record]) -> Iterator[Item]:
    """Normalises byte-order marks and line endings inside records, as is done for files."""
    for line, texts in rows:
        clean = (t.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n") for t in texts)
        yield Item(name, line, [[text] for text in clean])


def _text(item: Item) -> str:
    return "".join(item.sides[0])


def _look_like_lines(texts: Iterator[str]) -> bool:
    """Whether the first rows are lines with their endings, and over a tenth of them are blank."""
    blank = filled = 0
    for text in itertools.islice(texts, ROWS_LOOKED_AT):
        if not text.strip():
            blank += 1
        elif text.find("\n") == len(text) - 1:
            filled += 1
        else:
            return False
    return filled > 1 and 10 * blank > blank + filled


def _standard_library() -> Iterator[str]:
    for folder, subfolders, names in os.walk(STDLIB):
        # The build's own settings would make the corpus differ between machines.
        subfolders[:] = [s for s in subfolders if s not in NOT_BUILTIN and "config-" not in s]
        for name in names:
            if name.endswith(".py") and not name.startswith(("_sysconfigdata", "sitecustomize")):
                yield os.path.join(folder, name)
