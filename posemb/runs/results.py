"""The CSV tables of a run: their columns, and how they are read and written."""

import csv
import dataclasses
import functools
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow.csv

from posemb.errors import UsageError, require
from posemb.runs.compat import LATER_COLUMNS
from posemb.system.storage import write_bytes
from posemb.system.text import printable, read_text

Row = dict[str, Any]
Identity = tuple[Any, ...]

ARROW_TYPES = {str: "string", int: "int64", float: "double"}
# A spreadsheet would run a cell that starts with one of these. A leading apostrophe keeps it text.
QUOTED = ("=", "+", "-", "@", "\t", "'")
ANSWERS = {"examples": int, "accuracy": float, "exact_match": float}
GAINS = dict.fromkeys(("gain", "gain_low", "gain_high"), float)
ATTENTION_FIGURES = dict.fromkeys(("mass", "entropy", "score", "bias"), float)
# These are blank where they do not apply, or where the status says why there is no number.
FIGURES = {"loss", "perplexity", "bits_per_byte", "unknown_rate", "stride", "metric_value"}
FIGURES |= {*ANSWERS, *GAINS, *ATTENTION_FIGURES, "share", "reach"}
STAGES = "stages"  # a folder of the runs that a run began from, which have no results
TOKEN_LOSSES = "token_losses"  # a folder of Parquet files


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, type]
    key: tuple[str, ...]  # a new row replaces the rows that agree with it in these

    def identity(self, row: Row) -> Identity:
        return tuple(storable(row[column]) for column in self.key)

    def grouped(self, rows: Iterable[Row]) -> dict[Identity, list[Row]]:
        groups: dict[Identity, list[Row]] = {}
        for row in rows:
            groups.setdefault(self.identity(row), []).append(row)
        return groups

    @functools.cached_property
    def _required(self) -> list[str]:
        return [name for name in self.columns if name not in LATER_COLUMNS.get(self.name, ())]

    def blank(self) -> Row:
        """The start of a row that has a status in place of its numbers."""
        return {name: None if name in FIGURES else kind() for name, kind in self.columns.items()}

    def read(self, folder: Path) -> list[Row]:
        path = folder / self.name
        if not path.exists():
            return []
        text = read_text(path)
        try:
            return self._parse(text)
        except (UsageError, csv.Error, pyarrow.ArrowInvalid) as error:
            remedy = "Restore it, or delete it and run `posemb eval` again."
            where = re.search(r"Row #([0-9]+): (.*)", str(error), re.DOTALL)
            problem = f", line {where[1]}: {where[2]}" if where else f", line 1: {error}"
            raise UsageError(f"{path}{problem}. {remedy}") from None

    def _parse(self, text: str) -> list[Row]:
        header = next(csv.reader(io.StringIO(text)), [])
        require(
            len(header) != 1,
            "its cells are not separated by commas (a spreadsheet may use semicolons or tabs)",
        )
        missing = [name for name in self._required if name not in header]
        require(not missing, f"it lacks the columns {', '.join(missing)}")
        require(len(set(header)) == len(header), "two columns have one name")
        kinds = self.columns | {name: str for name in header if name not in self.columns}
        table = pyarrow.csv.read_csv(
            io.BytesIO(text.encode() + b"\n"),
            pyarrow.csv.ReadOptions(use_threads=False),  # threads would not number the rows
            pyarrow.csv.ParseOptions(newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types={name: ARROW_TYPES[kind] for name, kind in kinds.items()},
                null_values=[""],
                include_columns=list(kinds),
                include_missing_columns=True,
            ),
        )
        columns = table.to_pydict()
        for name in (name for name, kind in kinds.items() if kind is str):
            columns[name] = [(cell or "").removeprefix("'") for cell in columns[name]]
        needed, rows = [name for name in self._required if name not in FIGURES], []
        for number, cells in enumerate(zip(*columns.values(), strict=True), 2):
            if all(cell in (None, "") for cell in cells):
                continue
            rows.append(row := dict(zip(columns, cells, strict=True)))
            if not row["status"].isidentifier():
                raise UsageError(f"Row #{number}: it has no status, so it is not one of the rows")
            for name in needed + ["loss"] * (row["status"] == "ok" and "loss" in self.columns):
                if row[name] is None:
                    raise UsageError(f"Row #{number}: its {name} is blank")
        return rows

    def write(self, folder: Path, rows: Iterable[Row]) -> None:
        write_bytes(folder / self.name, self.content(list(rows)))

    def content(self, rows: list[Row]) -> bytes:
        text = io.StringIO()
        names = dict.fromkeys([*self.columns, *(name for row in rows for name in row)])
        writer = csv.DictWriter(text, names, lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow({name: _as_cell(value) for name, value in row.items()})
        return text.getvalue().encode()


def storable(value: Any) -> Any:
    """Escapes carriage returns and bytes that are not UTF-8, which a file's name may hold."""
    return printable(value).replace("\r", "\\r") if isinstance(value, str) else value


def _as_cell(value: Any) -> Any:
    value = storable(value)
    return f"'{value}" if isinstance(value, str) and value.startswith(QUOTED) else value


_RUN = {"run": str, "label": str, "method": str, "variant": str, "seed": int}
_BIN = {"train_length": int, "length": int, "first": int, "last": int, "tokens": int, "loss": float}
_END = {"status": str, "targets": str}
RESULTS = Table(
    "results.csv",
    _RUN
    | {"protocol": str, "train_length": int, "length": int, "tokens": int}
    | {"loss": float, "perplexity": float, "bits_per_byte": float}
    | _END
    | ANSWERS
    | GAINS
    | {"unknown_rate": float, "stride": int, "start_token": str, "mask": str, "text": str}
    | {"devices": str, "attention": str, "metric": str, "metric_value": float, "options": str},
    key=("variant", "protocol", "targets", "length"),
)
POSITIONS = Table("positions.csv", _RUN | _BIN | _END, key=("variant", "targets"))
DISTANCES = Table(
    "distances.csv",
    _RUN | {"protocol": str} | _BIN | _END | ANSWERS,
    key=("variant", "targets", "length"),
)
SUMS = dict.fromkeys(("examples", "tokens", "bytes", "correct", "exact", "repeat_tokens"), int)
SUMS_OF_NATS = {"nats": float, "repeat_nats": float}
DOCUMENTS = Table(
    "documents.csv",
    _RUN
    | {"protocol": str, "length": int, "condition": str}
    | {"unit": int, "document": str, "passage": int}
    | SUMS
    | SUMS_OF_NATS
    | _END,
    key=("variant", "protocol", "targets", "length", "condition"),
)
_DISTANCE = {"train_length": int, "length": int, "first": int, "last": int}
ATTENTION = Table(
    "attention.csv",
    _RUN | {"layer": int, "head": int} | _DISTANCE | ATTENTION_FIGURES | _END,
    key=("variant", "targets", "length"),
)
RECEPTIVE_FIELD = Table(
    "receptive_field.csv",
    _RUN | _DISTANCE | {"share": float, "reach": int} | _END,
    key=("variant", "targets", "length"),
)
# An evaluator's own metrics. Each is a sum of totals over a sum of counts, by unit as in DOCUMENTS.
EVALUATOR_METRICS = Table(
    "evaluator_metrics.csv",
    _RUN
    | {"protocol": str, "length": int, "metric": str, "better": str}  # lower or higher
    | {"unit": int, "document": str, "passage": int, "total": float, "count": float}
    | _END
    | {"kind": str},  # rate, or blank
    key=("variant", "protocol", "targets", "length"),
)
TABLES = (RESULTS, POSITIONS, DISTANCES, DOCUMENTS, ATTENTION, RECEPTIVE_FIELD, EVALUATOR_METRICS)
