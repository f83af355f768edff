"""A report's tables. They hold numbers until a format asks for their text."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from posemb.evaluation.conditions import LEAST_GAIN
from posemb.intervals import NO_INTERVAL, Estimate
from posemb.report.comparison import Comparison, Entry
from posemb.report.curves import Panel
from posemb.report.scores import BITS, Metric
from posemb.report.verdicts import FIXED_TARGETS, MOST_OF_THE_GAIN, Gains, LengthBounds

UNKNOWN = "unknown"
MOST_LENGTHS = 6  # in the main table


class Number(NamedTuple):
    value: float | Estimate | None
    text: Callable[[float], str] = "{:,.0f}".format
    is_best: bool = False  # in its column

    def parts(self) -> tuple[str, str]:
        """The value's text, and its interval's."""
        value, text, _ = self
        if not isinstance(value, Estimate):
            return "" if value is None else text(value), ""
        ends = f"{text(value.low)}, {text(value.high)}" if value.bounded else NO_INTERVAL
        return text(value.value), f"[{ends}]"

    def __str__(self) -> str:
        return " ".join(self.parts()).rstrip()


Cell = Number | str  # in a column of numbers, a string says why the number is missing


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    note: str
    header: list[str]
    rows: Sequence[Sequence[Cell]]
    words: tuple[int, ...] = (0,)  # the columns that hold no numbers, and align left
    key: str = ""  # its name in wandb

    def texts(self) -> list[list[str]]:
        return [[str(cell) for cell in row] for row in self.rows]

    def without_empty_columns(self) -> "Table":
        kept = [n for n, cells in enumerate(zip(*self.texts(), strict=True)) if any(cells)]
        header, *rows = ([row[n] for n in kept] for row in (self.header, *self.rows))
        words = tuple(new for new, old in enumerate(kept) if old in self.words)
        return dataclasses.replace(self, header=list(map(str, header)), rows=rows, words=words)


def score(metric: Metric, number: float | Estimate) -> Number:
    def text(value: float) -> str:
        if metric.is_rate and metric.better == "lower":  # only a perfect score reads 0
            return f"{np.format_float_positional(100 * value, 3, fractional=False, trim='-')}%"
        if metric.is_rate:
            return f"{math.floor(1000 * value + 1e-9) / 10}%"  # only a perfect score reads 100
        if metric.is_own:
            return f"{value:.5g}"
        return f"{value:.{3 if metric == BITS else 2}f}" if value < 1e6 else f"{value:.2e}"

    if isinstance(number, Estimate):
        return Number(Estimate(*map(metric.shown, number)), text)
    return Number(metric.shown(number), text)


def signed(value: float, digits: int = 3) -> str:
    """A value too small for these digits gets more, so that its sign can be seen."""
    if not value or abs(value) < 1e-6:
        return f"{0:.{digits}f}"
    return f"{value:+.{max(digits, math.ceil(-math.log10(min(abs(value), 1)) - 0.3))}f}"


nats = functools.partial(Number, text=signed)


def gap(metric: Metric, number: float | Estimate | None) -> Number:
    """Formats a difference between two scores in this metric."""
    if metric.is_rate:
        return Number(number, lambda value: signed(100 * value, 1))
    return Number(number, "{:+.3g}".format if metric.is_own else signed)


def percent(share: float) -> str:
    return f"{round(100 * share):,}%"


def times(length: float, trained: int) -> str:
    return f"{np.format_float_positional(length / trained, 3, fractional=False, trim='-')}x"


def size_cells(gains: Gains) -> list[Cell]:
    """The gain, the headroom, and the share of it, which says nothing of a model that loses."""
    loses = gains.gain is None or gains.gain.high < 0
    share: Cell = "none" if loses and gains.share else Number(gains.share, percent)
    return [nats(gains.gain), nats(gains.headroom), share]


def main_table(comparison: Comparison, tolerance: float) -> Table:
    """The table that answers the question: each model's scores, gain and verdicts."""
    panel, entries = comparison.panel, comparison.entries
    longest, lengths = panel.deciding_length, panel.axis
    if comparison.verdicts or len(lengths) > MOST_LENGTHS:
        lengths = [n for n in lengths if n == longest or n in panel.train_lengths]
    columns: dict[str, list[Cell]] = {"model": [entry.curve.title for entry in entries]}
    seeds, notes = {len(entry.runs) for entry in entries}, []
    if len(seeds) > 1:
        columns["seeds"] = [Number(len(entry.runs)) for entry in entries]
    elif min(seeds) > 1:
        notes.append(f"Each model has {min(seeds)} seeds.")
    if any(entry.is_a_lead for entry in entries):
        notes.append("A model with one seed gives only a lead.")
    for n in lengths:
        cells = [_score(entry, n, entry.curve.points.get(n, "")) for entry in entries]
        columns[f"at {_length(panel, n)}"] = _with_best(cells, entries, panel.metric.better)
    if comparison.verdicts:
        sizes = [size_cells(g) if (g := entry.gains(longest)) else [""] * 3 for entry in entries]
        gains, headrooms, shares = map(list, zip(*sizes, strict=True))
        columns["gain"] = _with_best(gains, entries, "higher")
        columns |= {"headroom": headrooms, "share": shares}
        columns["stable to"] = [_verdict(entry, "stable") for entry in entries]
        if panel.protocol == FIXED_TARGETS:
            columns["uses context to"] = [_verdict(entry, "uses_context") for entry in entries]
        notes.append(
            f"The gain is what {longest:,} tokens save against the training length, in nats per "
            "target."
        )
        if any(map(str, headrooms)):
            notes.append("The headroom is what a cache of n-grams saves. The share is their ratio.")
        notes.append(f"Intervals are at 95%, over {panel.units_in_words} and seeds.")
        notes.append(f"A stable model's loss rises by at most {100 * tolerance:g}%.")
    title = f"{panel.metric.heading} by length, {panel.protocol}, {panel.caption}"
    rows = list(zip(*columns.values(), strict=True))
    return Table(title, " ".join(notes), list(columns), rows, key="main").without_empty_columns()


def _with_best(cells: list[Cell], entries: Sequence[Entry], better: str) -> list[Cell]:
    """Marks the cells that read as the best one does, among models that learned."""
    rivals = {
        n: cell
        for n, cell in enumerate(cells)
        if isinstance(cell, Number) and cell.value is not None and not entries[n].unlearned
    }
    if len(rivals) < 2:
        return cells
    best = (max if better == "higher" else min)(rivals.values(), key=lambda cell: cell.value or 0)
    tied = {n: c._replace(is_best=c.parts()[0] == best.parts()[0]) for n, c in rivals.items()}
    return [tied.get(n, cell) for n, cell in enumerate(cells)]


def _score(entry: Entry, length: int, value: float | Estimate | str) -> Cell:
    curve = entry.curve
    return curve.why_not(length) if isinstance(value, str) else score(curve.metric, value)


def _verdict(entry: Entry, question: str) -> str:
    bounds: LengthBounds | str = getattr(entry.verdict, question, "")
    return bounds if isinstance(bounds, str) else times(bounds.shown, entry.curve.train_length)


def _length(panel: Panel, length: int) -> str:
    return f"{length:,} (trained)" if length in panel.train_lengths else f"{length:,}"


def tables_of(comparison: Comparison, tolerance: float) -> list[Table]:
    """The detail behind the main table."""
    tables = [table(comparison) for table in (_scores, _differences, _context, _source_use)]
    tables.insert(2, _verdicts(comparison, tolerance))
    return [table.without_empty_columns() for table in tables if table.rows]


def _scores(comparison: Comparison) -> Table:
    panel = comparison.panel
    name = "own_metric" if panel.metric.is_own else panel.metric.title.replace(" ", "_")
    return Table(
        f"{panel.metric.heading} by length",
        f"With 95% intervals over {panel.units_in_words} and seeds. All models share much of that "
        "width, so compare them by the paired differences.",
        ["model", *(_length(panel, n) for n in panel.axis)],
        [
            [e.curve.title, *(_score(e, n, e.curve.scores.get(n, "")) for n in panel.axis)]
            for e in comparison.entries
        ],
        key=f"{name}_by_length",
    )


def _differences(comparison: Comparison) -> Table:
    panel, baseline = comparison.panel, comparison.baseline
    within = [n for n in panel.axis if n <= baseline.curve.train_length]
    lengths = sorted({*within[-1:], panel.deciding_length})
    header = ["model"]
    for length in lengths:
        header += [_length(panel, length), f"reading at {length:,}"]
    rows = []
    for entry in comparison.rivals:
        row: list[Cell] = [entry.curve.title]
        for n in lengths:
            row += [gap(panel.metric, entry.differences.get(n)), comparison.reading(entry, n)]
        rows.append([*row, ", ".join(entry.unequal), ", ".join(entry.unknown)])
    return Table(
        f"Differences from {baseline.curve.title}",
        f"In {panel.metric.unit}, with paired 95% intervals.",
        [*header, "unequal", "unknown"],
        rows,
        words=(*range(0, len(header), 2), len(header), len(header) + 1),
        key="differences",
    )


def _verdicts(comparison: Comparison, tolerance: float) -> Table:
    questions = {"stable": "stable to"}
    note = (
        f"A model is stable to a length if its loss up to there is at most {100 * tolerance:g}% "
        "above that at the training length. "
    )
    if comparison.panel.protocol == FIXED_TARGETS:
        questions["uses_context"] = "uses context to"
        note += (
            f"It uses context to a length that saves over {LEAST_GAIN} nats against every shorter "
            "one, and against an input whose oldest text is from another document. "
        )
    rows = []
    for one in comparison.verdicts:
        row: list[Cell] = [one.curve.title]
        for to in (getattr(one, question) for question in questions):
            row += [to, ""] if isinstance(to, str) else [Number(to.shown), Number(to.possible)]
        best, length = one.best or (None, None)
        rows.append([*row, nats(best), Number(length)])
    note += "A verdict needs the whole 95% interval, and 'at most' is what that does not rule out."
    header = ["model", *(f"{name}{end}" for name in questions.values() for end in ("", " at most"))]
    header += ["best gain", f"{MOST_OF_THE_GAIN:.0%} of it by"]
    return Table("Verdicts", note, header, rows, key="verdicts")


def _context(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = [
        [
            one.curve.title,
            Number(length),
            *size_cells(gains),
            *map(nats, (gains.over_swapped, gains.over_window, gains.repeat_over_window)),
        ]
        for one in comparison.verdicts
        for length, gains in one.gains.items()
        if gains.gain
    ]
    controls = ["against swapped", "against window", "far repeats, against window"]
    return Table(
        "What more context saves",
        "In nats per target, with paired 95% intervals.",
        ["model", "length", "gain", "headroom", "share", *controls],
        rows,
        key="what_more_context_saves",
    )


def _source_use(comparison: Comparison) -> Table:
    panel = comparison.panel
    return Table(
        "What the true source saves over a shuffled one",
        "In nats per target, with paired 95% intervals.",
        ["model", *(_length(panel, n) for n in panel.axis)],
        [
            [entry.curve.title, *(nats(entry.source_gains.get(n)) for n in panel.axis)]
            for entry in comparison.entries
            if entry.source_gains
        ],
        key="what_the_true_source_saves_over_a_shuffled_one",
    )
