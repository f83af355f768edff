"""Reads the text under named keys from JSON, JSON Lines, Parquet, CSV and TSV files."""

import dataclasses
import io
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from posemb.data import tables
from posemb.data.files import File
from posemb.data.tables import Record, Say
from posemb.errors import UsageError, require
from posemb.system.text import OnRead, format_of, lines_of, text_blocks

TABLES = (".csv", ".tsv")
FORMATS = (".jsonl", ".ndjson", ".json", ".parquet", *TABLES)
LAYOUT = "Give each line one whole JSON object, or the file one array of them."
LONGEST_ARRAY = 1 << 28
PARQUET_BATCH_BYTES = 1 << 23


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
        remedy = (
            "If it is text, set data.encoding (such as cp1252 or utf-16-le). If it is an archive "
            "or a document (.zip, .tar, .pdf, .xlsx), extract its text, or leave it out."
        )
        return text_blocks(file.path, self.encoding, remedy, on_read)

    def lines(self, file: File, on_read: OnRead) -> Iterator[str]:
        return lines_of(file.path, self.blocks(file, on_read))

    def pick(self, record: Mapping[str, Any], where: str) -> list[str]:
        """Returns the text under each key. A dotted key reads nested records; a null is empty."""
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
            try:  # JSON can hold half a surrogate pair, and other formats can hold any bytes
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


def read_records(file: File, fields: Fields, on_read: OnRead, say: Say) -> Iterator[Record]:
    kind, path = format_of(file.path), file.path
    if kind == ".parquet":
        return _parquet(file, fields, on_read)
    if kind not in TABLES:
        return _json(path, fields.blocks(file, on_read), fields)
    lines = fields.lines(file, on_read)
    if kind == ".tsv":
        rows = tables.tsv_rows(path, lines, fields.lines(file, lambda count: None), say)
    else:
        rows = tables.csv_rows(path, lines, fields.keys)
    return tables.columns(path, rows, fields.keys, fields.remedy, say)


def _json(path: str, blocks: Iterator[str], fields: Fields) -> Iterator[Record]:
    head = ""
    while not head.strip() and (block := next(blocks, None)) is not None:
        head += block
    blocks = itertools.chain([head], blocks)
    if head.lstrip().startswith("["):
        unit, records = "record", _json_array(path, blocks)
    else:
        unit, records = "line", _json_lines(path, blocks)
    for number, record in records:
        where = f"{path}, {unit} {number},"
        require(isinstance(record, dict), f"{where} is not a JSON object. {LAYOUT}")
        yield number, fields.pick(record, where)


def _json_array(path: str, blocks: Iterator[str]) -> Iterator[tuple[int, Any]]:
    text = io.StringIO()
    for block in blocks:
        text.write(block)
        require(
            text.tell() <= LONGEST_ARRAY,
            f"{path} is an array of over {LONGEST_ARRAY:,} characters, which would be read into "
            "memory whole. Convert it to JSON Lines, as `jq -c '.[]'` does.",
        )
    return enumerate(_parsed(text.getvalue(), path), 1)


def _json_lines(path: str, blocks: Iterator[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines_of(path, blocks), 1):
        if line.strip():  # joining files can leave a byte-order mark at the start of any line
            yield number, _parsed(line.removeprefix("\ufeff"), path, number)


def _parsed(text: str, path: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line, reason = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise UsageError(f"{path}, line {line}, is not valid JSON ({reason}). {LAYOUT}") from None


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
        if getattr(error, "errno", None):  # a storage error; Arrow's own have no errno
            raise
        raise UsageError(
            f"{file.path} is not a readable Parquet file ({error}). Fetch it again."
        ) from None
