"""Source and target text, from TSV, JSON Lines or two parallel files. One pair is one line."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from posemb import console
from posemb.errors import UsageError, require
from posemb.text import read_text

SUFFIXES = (".tsv", ".jsonl", ".ndjson")
QUOTED = re.compile(r'"(?:[^"]|"")*"')


@dataclasses.dataclass(frozen=True)
class Pair:
    source: bytes
    target: bytes
    line: int

    @property
    def digest(self) -> str:
        return hashlib.sha256(b"%d:%b%b" % (len(self.source), self.source, self.target)).hexdigest()


@dataclasses.dataclass(frozen=True)
class PairFiles:
    path: str
    target_path: str | None = None
    keys: tuple[str, str] = (
        "source",
        "target",
    )  # in JSON Lines, and in a TSV header if there is one

    def read(self) -> list[Pair]:
        path = Path(self.path)
        if self.target_path:
            found = self._parallel(path, Path(self.target_path))
        else:
            require(
                path.suffix.lower() in SUFFIXES,
                f"Pairs come from a .tsv or .jsonl file, or from two parallel files, not from "
                f"{path} alone. Rename it, or name the file of targets too.",
            )
            found = self._tsv(path) if path.suffix.lower() == ".tsv" else self._json_lines(path)
        pairs, empty = [], []
        for line, source, target in found:
            if source.strip() and target.strip():
                pairs.append(Pair(source.encode(), target.encode(), line))
            else:
                empty.append(line)
        say_left_out(f"with an empty side in {path}", empty)
        require(pairs, f"{path} holds no pairs. Give each line a source and a target.")
        return pairs

    def _parallel(self, path: Path, target_path: Path) -> Iterator[tuple[int, str, str]]:
        sources, targets = (read_text(p).rstrip("\n").split("\n") for p in (path, target_path))
        require(
            len(sources) == len(targets),
            f"{path} has {len(sources)} lines and {target_path} has {len(targets)}, so line "
            f"{min(len(sources), len(targets)) + 1} has no partner. Align the files.",
        )
        return zip(range(1, len(sources) + 1), sources, targets, strict=True)

    def _tsv(self, path: Path) -> Iterator[tuple[int, str, str]]:
        """A first line that names both keys is a header, and picks the columns."""
        rows = [(number, line.split("\t")) for number, line in _lines(path)]
        # Quotes are text, unless every cell is wrapped in them, as some exporters do.
        if all(QUOTED.fullmatch(cell) for _, cells in rows for cell in cells):
            rows = [(n, [cell[1:-1].replace('""', '"') for cell in cells]) for n, cells in rows]
        width, columns = 2, [0, 1]
        header = [cell.strip().strip('"').lower() for cell in rows[0][1]] if rows else []
        if all(key.lower() in header for key in self.keys):
            width, columns, rows = (
                len(header),
                [header.index(key.lower()) for key in self.keys],
                rows[1:],
            )
        else:
            require(
                self.keys == PairFiles.keys,
                f"The first line of {path} does not name the columns {self.keys}. Add a header.",
            )
        for number, cells in rows:
            require(
                len(cells) == width,
                f"{path}, line {number}, has {len(cells)} tab-separated fields, not {width}. "
                "Fix the line, or use JSON Lines for text that holds tabs or newlines.",
            )
            require(
                {cell.strip().lower() for cell in cells} != {key.lower() for key in self.keys},
                f"{path}, line {number}, looks like a header. Keep only one, on the first line.",
            )
            yield number, cells[columns[0]], cells[columns[1]]

    def _json_lines(self, path: Path) -> Iterator[tuple[int, str, str]]:
        for number, line in _lines(path):
            where = f"{path}, line {number},"
            try:
                record = json.loads(line)
                json.dumps(record, ensure_ascii=False).encode()  # refuses half a surrogate pair
            except (ValueError, RecursionError) as error:
                raise UsageError(
                    f"{where} is not valid JSON ({error}). Fix or remove it."
                ) from None
            require(isinstance(record, dict), f"{where} is not a JSON object. Fix or remove it.")
            for key in self.keys:
                require(
                    isinstance(record.get(key), str),
                    f"{where} has no text under {key!r}; its keys are {list(record)}. "
                    "Set data.source_key and data.target_key.",
                )
            yield number, record[self.keys[0]], record[self.keys[1]]


def _lines(path: Path) -> list[tuple[int, str]]:
    return [(n, line) for n, line in enumerate(read_text(path).split("\n"), 1) if line.strip(" ")]


def say_left_out(why: str, lines: list[int]) -> None:
    if lines:
        console.note(f"Left out {len(lines):,} pair(s) {why}; the first is on line {min(lines)}.")
