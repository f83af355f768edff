"""Reads the rows of CSV and TSV files, and picks the columns that the header names."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from posemb.errors import UsageError, require
from posemb.system.text import LONGEST_LINE, format_of

PAIR_KEYS = ("source", "target")
OPENED = re.compile(r'"[^"]*+(?:""[^"]*+)*+')
QUOTED = re.compile(rf'{OPENED.pattern}"')
CELL = re.compile(rf'(?:^|\t)({QUOTED.pattern}|[^"\t\n]*+)')
ROW = re.compile(rf"(?:{CELL.pattern})++")
NUMBER = re.compile(r"[-+.\deE]*+")  # writers that quote text leave numbers and blanks bare
EXCEL_SEPARATOR = re.compile("sep=(.)")
ROWS_LOOKED_AT = 1000

Keys = tuple[str, ...]
Record = tuple[int, list[str]]  # a line or row number, and the text under each key or column
Say = Callable[[str], None]  # takes a note for the user


def tsv_rows(path: str, lines: Iterator[str], again: Iterator[str], say: Say) -> Iterator[Record]:
    """Reads TSV. Quotes are literal, unless every text cell has them or a cell needs them.

    `again` yields the same lines a second time, and is read only if a quote is left open.
    """
    rows = (row for row in _tsv_cells(path, lines, again, say) if any(map(str.strip, row[1])))
    head = list(itertools.islice(rows, ROWS_LOOKED_AT))
    texts = [cell for _, cells in head for cell in cells if not NUMBER.fullmatch(cell)]
    quoted = bool(texts) and all(map(QUOTED.fullmatch, texts))
    for number, cells in itertools.chain(head, rows):
        require(
            not quoted or all(QUOTED.fullmatch(c) or NUMBER.fullmatch(c) for c in cells),
            f"{path}, line {number}, has a cell without the quotes that all earlier ones have. "
            "Quote it, or use CSV.",
        )
        yield number, [_unquoted(cell, quoted) for cell in cells]


def _tsv_cells(path: str, lines: Iterator[str], again: Iterator[str], say: Say) -> Iterator[Record]:
    """Splits lines at tabs. Quotes can hold tabs and newlines if the whole file is valid CSV."""
    numbered, is_settled = enumerate(lines, 1), False
    for number, line in numbered:
        cells = line.split("\t")
        if not is_settled and any(map(OPENED.fullmatch, cells)):
            is_settled, stray = True, _first_misquoted(again)
            if stray is None:
                say(f"{path}, line {number}, has a cell in quotes that hold a line break or a tab.")
                rows = _joined(itertools.chain([(number, line)], numbered))
                yield from ((first, CELL.findall(row)) for first, row in rows)
                return
            if len(cells) == 1:  # with more columns, a row that was cut in two has too few
                say(
                    f"Warning: {path}, line {number}, leaves a quote open, but line {stray} is not "
                    "quoted as a spreadsheet would, so quotes are text and each line is a record."
                )
        yield number, cells


def _joined(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Joins each line with the lines that follow it while a quote is open."""
    rest = iter(lines)
    for number, line in rest:
        parts, quotes, size = [line], line.count('"'), len(line)
        while quotes % 2 and size <= LONGEST_LINE and (following := next(rest, None)):
            parts.append(following[1])
            quotes, size = quotes + parts[-1].count('"'), size + len(parts[-1]) + 1
        yield number, "\n".join(parts)


def _first_misquoted(lines: Iterator[str]) -> int | None:
    """Returns the first line with a stray quote or a different width under CSV's rules."""
    widths = set()
    for number, row in _joined(enumerate(lines, 1)):
        if row.strip():
            widths.add(len(CELL.findall(row)))
            if len(widths) > 1 or not ROW.fullmatch(row):
                return number
    return None


def _unquoted(cell: str, always: bool) -> str:
    is_needed = always or any(mark in cell for mark in ('""', "\t", "\n"))
    return cell[1:-1].replace('""', '"') if is_needed and QUOTED.fullmatch(cell) else cell


def csv_rows(path: str, lines: Iterator[str], keys: Keys) -> Iterator[Record]:
    """Commas separate the cells, unless the first line shows that something else does."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    head = [line + "\n" for line in itertools.islice(lines, ROWS_LOOKED_AT)]
    first = next((line for line in head if line.strip()), "")
    if declared := EXCEL_SEPARATOR.fullmatch(first.rstrip("\n")):
        separator, head[head.index(first)] = declared[1], "\n"
    else:
        cells = {mark: next(csv.reader([first], delimiter=mark), []) for mark in ",;\t|"}
        naming = [mark for mark in cells if _places(cells[mark], keys) is not None]
        separator = next(iter(naming or [mark for mark in cells if len(cells[mark]) > 1]), ",")
    header = next(csv.reader([first], delimiter=separator), [])
    spaced = _places(header, keys) is not None and f"{separator} " in first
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


def _places(header: list[str], keys: Keys) -> list[int] | None:
    """Returns the column of each key, or None if this row does not name them all."""
    names = [cell.strip().strip('"').lower() for cell in header]
    if any(key.lower() not in names for key in keys):
        return None
    return [names.index(key.lower()) for key in keys]


def columns(
    path: str, rows: Iterator[Record], keys: Keys, remedy: str, say: Say
) -> Iterator[Record]:
    """Picks the keys' columns by the header. A file of pairs in two columns needs no header."""
    if (first := next(rows, None)) is None:
        return
    width, places = len(first[1]), _places(first[1], keys)
    if places is None:
        require(
            keys == PAIR_KEYS,
            f"{path}, line {first[0]}, does not name the columns {list(keys)}; it has "
            f"{[cell[:40] for cell in first[1]]}. Start the file with a header. {remedy}",
        )
        say(f"{path} has no header naming source and target, so every line is a pair.")
        width, places, rows = 2, [0, 1], itertools.chain([first], rows)
    separated = "tab-separated" if format_of(path) == ".tsv" else "separated"
    for number, cells in rows:
        require(
            len(cells) == width,
            f"{path}, line {number}, has {len(cells)} {separated} fields, not {width}. Fix the "
            "line, start the file with a header, or use JSON Lines for text that holds separators.",
        )
        require(
            len(keys) == 1 or _places(cells, keys) is None,
            f"{path}, line {number}, looks like a header. Keep only one, on the first line.",
        )
        yield number, [cells[place] for place in places]
