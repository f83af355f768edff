"""A report's tables. They hold numbers until a format asks for their text."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import EngFormatter

from posemb.intervals import NO_INTERVAL, Estimate
from posemb.report.comparison import Comparison, Entry
from posemb.report.curves import Panel
from posemb.report.metrics import BITS, Metric
from posemb.report.verdicts import LEAST_GAIN, Reach
from posemb.evaluation.conditions import WINDOWED

UNKNOWN = "unknown"


class Number(NamedTuple):
    value: float | Estimate | None
    text: Callable[[float], str] = "{:,.0f}".format

    def parts(self) -> tuple[str, str]:
        """The value's text, and its interval's."""
        found, text = self
        if not isinstance(found, Estimate):
            return "" if found is None else text(found), ""
        ends = f"{text(found.low)}, {text(found.high)}" if found.bounded else NO_INTERVAL
        return text(found.value), f"[{ends}]"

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


def score(metric: Metric, found: float | Estimate) -> Number:
    def text(value: float) -> str:
        if metric.is_rate and metric.better == "lower":  # only a perfect score reads 0
            return f"{np.format_float_positional(100 * value, 3, fractional=False, trim='-')}%"
        if metric.is_rate:
            return f"{math.floor(1000 * value + 1e-9) / 10}%"  # only a perfect score reads 100
        if metric.is_own:
            return f"{value:.5g}"
        return f"{value:.{3 if metric == BITS else 2}f}" if value < 1e6 else f"{value:.2e}"

    if isinstance(found, Estimate):
        return Number(Estimate(*map(metric.shown, found)), text)
    return Number(metric.shown(found), text)


def signed(value: float, digits: int = 3) -> str:
    """A value too small for these digits gets more, so that its sign can be seen."""
    if not value or abs(value) < 1e-6:
        return f"{0:.{digits}f}"
    return f"{value:+.{max(digits, math.ceil(-math.log10(min(abs(value), 1)) - 0.3))}f}"


_nats = functools.partial(Number, text=signed)


def gap(metric: Metric, found: float | Estimate | None) -> Number:
    """Formats a difference between two scores in this metric."""
    if metric.is_rate:
        return Number(found, lambda value: signed(100 * value, 1))
    return Number(found, "{:+.3g}".format if metric.is_own else signed)


def reach_cells(reach: Reach | str, trained: int) -> list[Cell]:
    if isinstance(reach, str):
        return [reach, ""]
    lengths = reach.shown, reach.possible
    return [Number(length, lambda n: f"{n:,} ({n / trained:.3g}x)") for length in lengths]


def tables_of(comparison: Comparison, tolerance: float) -> list[Table]:
    others = (_differences, _scores, _context, _source_use)
    found = [_verdicts(comparison, tolerance), *(table(comparison) for table in others)]
    return [table.without_empty_columns() for table in found if table.rows]


def _lengths(panel: Panel, lengths: Sequence[int]) -> list[str]:
    return [f"{n:,}{' (trained)' * (n in panel.train_lengths)}" for n in lengths]


def _rounded(count: float) -> str:
    return EngFormatter(sep="")(float(f"{count:.3g}"))


def _scores(comparison: Comparison) -> Table:
    panel = comparison.panel
    name = "own_metric" if panel.metric.is_own else panel.metric.title.replace(" ", "_")

    def cell(entry: Entry, length: int) -> Cell:
        point = entry.curve.points.get(length, "")
        if isinstance(point, str):
            return entry.curve.why_not(length)
        return score(panel.metric, entry.scores.get(length, point))

    return Table(
        f"{panel.metric.heading} by length",
        f"With 95% intervals over {comparison.units} and seeds, best first by the longest length. "
        "All models share much of that width, so compare by the paired differences.",
        ["model", "seeds", "parameters", "tokens/s", *_lengths(panel, panel.axis)],
        [
            [
                e.curve.title,
                Number(len(e.runs)),
                UNKNOWN if e.runs[0].outside else Number(e.runs[0].parameters, _rounded),
                Number(e.tokens_per_second, _rounded),
                *(cell(e, n) for n in panel.axis),
            ]
            for e in comparison.entries
        ],
        key=f"{name}_by_length",
    )


def _differences(comparison: Comparison) -> Table:
    panel, baseline = comparison.panel, comparison.baseline
    within = [n for n in panel.axis if n <= baseline.curve.train_length]
    lengths = sorted({*within[-1:], panel.axis[-1]})
    header = ["model"]
    for length, name in zip(lengths, _lengths(panel, lengths), strict=True):
        header += [name, f"reading at {length:,}"]
    rows = []
    for entry in comparison.rivals:
        row: list[Cell] = [entry.curve.title]
        for n in lengths:
            row += [gap(panel.metric, entry.differences.get(n)), comparison.reading(entry, n)]
        rows.append([*row, ", ".join(entry.unequal), ", ".join(entry.unknown)])
    return Table(
        f"Differences from {baseline.curve.title}",
        f"In {panel.metric.unit}, with paired 95% intervals over {comparison.units} and seeds.",
        [*header, "unequal", "unknown"],
        rows,
        words=(*range(0, len(header), 2), len(header), len(header) + 1),
        key="differences",
    )


def _verdicts(comparison: Comparison, tolerance: float) -> Table:
    verdicts = comparison.verdicts
    controlled = comparison.panel.protocol == "fixed_targets"
    note = (
        f"Stable to: up to this length, the loss is at most {100 * tolerance:g}% above that at "
        "the training length. "
    )
    note += controlled * (
        f"Uses context to: the longest length that saves over {LEAST_GAIN} nats against each of "
        "three: the training length, a window of that length, and an older half from another "
        "document. "
    )
    header = ["model", "seeds", "stable to", "stable to at most"]
    header += ["uses context to", "uses context to at most"] * controlled
    header += ["controls"] * any(one.lacks_a_control for one in verdicts)
    rows = []
    for one in verdicts:
        trained = one.curve.train_length
        row: list[Cell] = [one.curve.title, Number(len(one.curve.seeds))]
        row += [*reach_cells(one.stable, trained), *reach_cells(one.uses_context, trained)]
        rows.append([*row, ", ".join(one.controls)][: len(header)])
    if "controls" in header:
        note += "A model that cannot have both controls is held to those listed. "
    note += "A verdict needs the whole 95% interval; 'at most' is what it does not rule out."
    return Table("Verdicts", note, header, rows, words=(0, 6), key="verdicts")


def _context(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = [
        [
            one.curve.title,
            Number(length),
            _nats(gains.over_training),
            _nats(gains.over_window) if WINDOWED in gains.controls else "unsupported",
            _nats(gains.over_swapped),
            Number(gains.repeat_loss, "{:.3f}".format),
            _nats(gains.repeat_over_window),
        ]
        for one in comparison.verdicts
        for length, gains in one.gains.items()
        if gains.over_window or gains.tests
    ]
    counts = [g.repeat_targets for one in comparison.verdicts for g in one.gains.values()]
    against = ["against training length", "against window", "against swapped"]
    return Table(
        "What more context saves",
        "In nats per target, with paired 95% intervals. Far repeats are the targets (up to "
        f"{max(counts, default=0):,}) that end an n-gram last seen over a training length back.",
        ["model", "length", *against, "loss on far repeats", "far repeats, against window"],
        rows,
        key="what_more_context_saves",
    )


def _source_use(comparison: Comparison) -> Table:
    axis = comparison.panel.axis
    return Table(
        "What the true source saves over a shuffled one",
        f"In nats per target, with paired 95% intervals over {comparison.units} and seeds.",
        ["model", *_lengths(comparison.panel, axis)],
        [
            [entry.curve.title, *(_nats(entry.source_gains.get(n)) for n in axis)]
            for entry in comparison.entries
            if entry.source_gains
        ],
        key="what_the_true_source_saves_over_a_shuffled_one",
    )
