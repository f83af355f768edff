"""Text under named keys, from JSON Lines, Parquet, CSV and TSV files."""

import csv
import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from posemb import console
from posemb.data.files import File
from posemb.errors import UsageError, require
from posemb.text import LONGEST_LINE, OnRead, format_of, lines_of, text_blocks

TABLES = (".csv", ".tsv")
FORMATS = (".jsonl", ".ndjson", ".json", ".parquet", *TABLES)
PAIR_KEYS = ("source", "target")
QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
EXCEL_SEPARATOR = re.compile("sep=(.)")
ROWS_LOOKED_AT = 1000
PARQUET_BATCH_BYTES = 1 << 23

Record = tuple[int, list[str]]  # a line or row number, and the text under each key


@dataclasses.dataclass(frozen=True)
class Fields:
    """Which texts to take from each record, and how its file is encoded."""

    keys: tuple[str, ...] = ("text",)
    encoding: str = "utf-8"

    @property
    def remedy(self) -> str:
        if len(self.keys) == 2:
            return "Set data.source_key and data.target_key."
        return "Set data.text_key (or data.eval_text_key); for pairs, data.objective=pairs."

    def blocks(self, file: File, on_read: OnRead) -> Iterator[str]:
        remedy = "Set data.encoding (such as cp1252 or utf-16-le), or leave the file out."
        return text_blocks(file.path, self.encoding, remedy, on_read)

    def lines(self, file: File, on_read: OnRead) -> Iterator[str]:
        return lines_of(file.path, self.blocks(file, on_read))

    def pick(self, record: Mapping[str, Any], where: str) -> list[str]:
        """A dotted key looks inside nested records. A null is empty text."""
        texts = []
        for key in self.keys:
            value: Any = record
            for part in [key] if key in record else key.split("."):
                value = value.get(part, ...) if isinstance(value, Mapping) else ...
            if not isinstance(value, str | bytes | None):
                raise UsageError(
                    f"{where} has no text under {key!r}; its keys are {_keys(record)}. "
                    + self.remedy
                )
            try:  # JSON can spell half a surrogate pair, and other formats hold any bytes
                texts.append((value.encode() if isinstance(value, str) else value or b"").decode())
            except UnicodeError as error:
                raise UsageError(
                    f"{where} has invalid Unicode under {key!r} ({error.args[-1]}). "
                    "Fix or remove it."
                ) from None
        return texts


def _keys(record: Mapping[str, Any]) -> list[str]:
    return [
        name
        for key, value in record.items()
        for name in ([f"{key}.{k}" for k in value] if isinstance(value, Mapping) else [key])
    ]


def read_records(file: File, fields: Fields, on_read: OnRead) -> Iterator[Record]:
    kind = format_of(file.path)
    if kind == ".parquet":
        return _parquet(file, fields, on_read)
    lines = fields.lines(file, on_read)
    if kind in TABLES:
        rows = _tsv(file.path, lines) if kind == ".tsv" else _csv(file.path, lines, fields)
        return _columns(file.path, rows, fields)
    return _json_lines(file.path, lines, fields)


def _json_lines(path: str, lines: Iterator[str], fields: Fields) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            where, remedy = f"{path}, line {number},", "Give each line one whole JSON object."
            try:
                record = json.loads(line.removeprefix("\ufeff"))  # as left by joining files
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise UsageError(f"{where} is not valid JSON ({reason}). {remedy}") from None
            require(isinstance(record, dict), f"{where} is not a JSON object. {remedy}")
            yield number, fields.pick(record, where)


def _parquet(file: File, fields: Fields, on_read: OnRead) -> Iterator[Record]:
    import pyarrow
    from pyarrow import parquet

    try:
        with epath.Path(file.path).open("rb") as stored:
            table = parquet.ParquetFile(
                stored, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            names, meta = table.schema_arrow.names, table.metadata
            wanted = [key if key in names else key.partition(".")[0] for key in fields.keys]
            # With a key missing, every column is read, so that the error can list them.
            columns = list(dict.fromkeys(wanted)) if set(wanted) <= set(names) else None
            size = sum(meta.row_group(i).total_byte_size for i in range(meta.num_row_groups))
            rows = min(PARQUET_BATCH_BYTES * meta.num_rows // max(size, 1) + 1, 1024)
            numbers = itertools.count(1)
            for batch in table.iter_batches(rows, columns=columns, use_threads=False):
                for record, number in zip(batch.to_pylist(), numbers, strict=False):
                    yield number, fields.pick(record, f"{file.path}, row {number},")
                on_read(file.size * len(batch) // meta.num_rows)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UsageError(
            f"{file.path} is not a readable Parquet file ({error}). Fetch it again."
        ) from None


def _tsv(path: str, lines: Iterator[str]) -> Iterator[Record]:
    """Quotes are text, unless they wrap every cell, or wrap one whose own quotes are doubled."""
    rows = ((n, line.split("\t")) for n, line in enumerate(lines, 1) if line.strip())
    head = list(itertools.islice(rows, ROWS_LOOKED_AT))
    quoted = all(QUOTED.fullmatch(cell) for _, cells in head for cell in cells)
    for number, cells in itertools.chain(head, rows):
        require(
            not quoted or all(map(QUOTED.fullmatch, cells)),
            f"{path}, line {number}, has a cell without the quotes that all earlier ones have. "
            "Quote it, or use CSV.",
        )
        yield number, [_unquoted(cell, quoted) for cell in cells]


def _unquoted(cell: str, always: bool) -> str:
    is_quoted = always or ('""' in cell[1:-1] and QUOTED.fullmatch(cell))
    return cell[1:-1].replace('""', '"') if is_quoted else cell


def _csv(path: str, lines: Iterator[str], fields: Fields) -> Iterator[Record]:
    """Commas separate the cells, unless the first line shows that something else does."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    head = [line + "\n" for line in itertools.islice(lines, ROWS_LOOKED_AT)]
    first = next((line for line in head if line.strip()), "")
    if declared := EXCEL_SEPARATOR.fullmatch(first.rstrip("\n")):
        separator, head[head.index(first)] = declared[1], "\n"
    else:
        cells = {mark: next(csv.reader([first], delimiter=mark), []) for mark in ",;\t|"}
        naming = [mark for mark in cells if _places(cells[mark], fields.keys) is not None]
        separator = next(iter(naming or [mark for mark in cells if len(cells[mark]) > 1]), ",")
    header = next(csv.reader([first], delimiter=separator), [])
    spaced = _places(header, fields.keys) is not None and f"{separator} " in first
    every = itertools.chain(head, (line + "\n" for line in lines))
    reader, number = csv.reader(every, delimiter=separator, skipinitialspace=spaced, strict=True), 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                yield number, row
            number = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {number}, is not valid CSV ({error}). Check its quotes."
        ) from None


def _places(header: list[str], keys: Sequence[str]) -> list[int] | None:
    """The column of each key, if this row names them all."""
    names = [cell.strip().strip('"').lower() for cell in header]
    if any(key.lower() not in names for key in keys):
        return None
    return [names.index(key.lower()) for key in keys]


def _columns(path: str, rows: Iterator[Record], fields: Fields) -> Iterator[Record]:
    """A first row that names the keys is a header. Two bare columns of pairs need none."""
    if (first := next(rows, None)) is None:
        return
    width, places = len(first[1]), _places(first[1], fields.keys)
    if places is None:
        require(
            fields.keys == PAIR_KEYS,
            f"{path}, line {first[0]}, does not name the columns {list(fields.keys)}; it has "
            f"{[cell[:40] for cell in first[1]]}. Start the file with a header. {fields.remedy}",
        )
        console.note(f"{path} has no header naming source and target, so every line is a pair.")
        width, places, rows = 2, [0, 1], itertools.chain([first], rows)
    separated = "tab-separated" if format_of(path) == ".tsv" else "separated"
    for number, cells in rows:
        require(
            len(cells) == width,
            f"{path}, line {number}, has {len(cells)} {separated} fields, not {width}. Fix the "
            "line, start the file with a header, or use JSON Lines for text that holds separators.",
        )
        require(
            len(fields.keys) == 1 or _places(cells, fields.keys) is None,
            f"{path}, line {number}, looks like a header. Keep only one, on the first line.",
        )
        yield number, [cells[place] for place in places]
