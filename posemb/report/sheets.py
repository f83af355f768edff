"""A report's tables in words, ready for any format."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from matplotlib.ticker import EngFormatter

from posemb.report.comparison import Comparison, Entry
from posemb.report.curves import METRICS, RATES, Panel
from posemb.report.intervals import NO_INTERVAL, Estimate
from posemb.report.keys import RunKey
from posemb.report.verdicts import LEAST_GAIN, Reach

UNITS = {"loss": "nats per target", "bits_per_byte": "bits per byte"}


@dataclasses.dataclass(frozen=True)
class Sheet:
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]
    words: tuple[int, ...] = (0,)  # the columns that align left
    brief: bool = False  # whether the terminal shows it too


def score_text(panel: Panel, value: float) -> str:
    if panel.metric in RATES:
        return f"{math.floor(1000 * value + 1e-9) / 10}%"  # only a perfect score reads 100
    shown = panel.shown(value)
    digits = 3 if panel.metric == "bits_per_byte" else 2
    return f"{shown:.{digits}f}" if shown < 1e6 else f"{shown:.2e}"


def signed(value: float, digits: int = 3) -> str:
    """A value too small for these digits gets more, so that its sign can be seen."""
    if not value or abs(value) < 1e-6:
        return f"{0:.{digits}f}"
    return f"{value:+.{max(digits, math.ceil(-math.log10(min(abs(value), 1)) - 0.3))}f}"


def with_interval(found: Estimate | None, text: Callable[[float], str] = signed) -> str:
    if found is None:
        return ""
    if not found.bounded:
        return f"{text(found.value)} [{NO_INTERVAL}]"
    return f"{text(found.value)} [{text(found.low)}, {text(found.high)}]"


def reach_text(reach: Reach | str, trained: int) -> list[str]:
    if isinstance(reach, str):
        return [reach, ""]
    return [f"{n:,} ({n / trained:.3g}x)" for n in (reach.shown, reach.possible)]


def sheets_of(comparison: Comparison, tolerance: float) -> list[Sheet]:
    found = [
        _verdicts(comparison, tolerance),
        _differences(comparison),
        _scores(comparison),
        _context(comparison),
        _source_use(comparison),
    ]
    return [sheet for sheet in found if sheet.rows]


def _lengths(panel: Panel, lengths: Sequence[int]) -> list[str]:
    return [f"{n:,}{' (trained)' * (n in panel.train_lengths)}" for n in lengths]


def _rounded(count: float | None) -> str:
    return EngFormatter(sep="")(float(f"{count:.3g}")) if count else ""


def _scores(comparison: Comparison) -> Sheet:
    panel = comparison.panel

    def cell(entry: Entry, length: int) -> str:
        point = entry.curve.points.get(length, "")
        if isinstance(point, str):
            return entry.curve.why_not(length)
        found = with_interval(entry.scores.get(length), lambda v: score_text(panel, v))
        return found or score_text(panel, point)

    return Sheet(
        f"{METRICS[panel.metric].capitalize()} by length",
        f"With 95% intervals over {comparison.units} and seeds, best first by the longest length. "
        "All models share much of that width, so compare by the paired differences.",
        ["model", "seeds", "parameters", "tokens/s", *_lengths(panel, panel.axis)],
        [
            [
                e.curve.title,
                str(len(e.runs)),
                *map(_rounded, (e.runs[0].parameters, e.tokens_per_second)),
                *(cell(e, n) for n in panel.axis),
            ]
            for e in comparison.entries
        ],
    )


def _differences(comparison: Comparison) -> Sheet:
    panel, baseline = comparison.panel, comparison.baseline
    within = [n for n in panel.axis if n <= baseline.curve.train_length]
    lengths = sorted({*within[-1:], panel.axis[-1]})
    text = (lambda v: signed(100 * v, 1)) if panel.metric in RATES else signed
    flagged = any(entry.unequal for entry in comparison.rivals)
    header = ["model"]
    for name in _lengths(panel, lengths):
        header += [name, "reading"]
    rows = []
    for entry in comparison.rivals:
        row = [entry.curve.title]
        for n in lengths:
            row += [with_interval(entry.differences.get(n), text), comparison.reading(entry, n)]
        rows.append(row + [", ".join(entry.unequal)] * flagged)
    unit = UNITS.get(panel.metric, f"points of {METRICS[panel.metric]}")
    return Sheet(
        f"Differences from {baseline.curve.title}",
        f"In {unit}, with paired 95% intervals over {comparison.units} and seeds.",
        header + ["unequal"] * flagged,
        rows,
        words=(*range(0, len(header), 2), len(header)),
        brief=panel.metric != "accuracy",
    )


def _verdicts(comparison: Comparison, tolerance: float) -> Sheet:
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
    rows = []
    for one in verdicts:
        trained = one.curve.train_length
        reaches = [*reach_text(one.stable, trained), *reach_text(one.uses_context, trained)]
        rows.append([one.curve.title, str(len(one.curve.seeds)), *reaches[: 2 + 2 * controlled]])
    return Sheet(
        "Verdicts",
        note + "A verdict needs the whole 95% interval; 'at most' is what it does not rule out.",
        ["model", "seeds", "stable to", "at most", *["uses context to", "at most"] * controlled],
        rows,
        brief=True,
    )


def _context(comparison: Comparison) -> Sheet:
    rows = [
        [
            one.curve.title,
            f"{length:,}",
            *map(with_interval, (gains.over_training, gains.over_window, gains.over_swapped)),
            with_interval(gains.repeat_loss, "{:.3f}".format),
            with_interval(gains.repeat_over_window),
        ]
        for one in comparison.verdicts
        for length, gains in one.gains.items()
        if gains.over_window
    ]
    counts = [g.repeat_targets for one in comparison.verdicts for g in one.gains.values()]
    against = ["against training length", "against window", "against swapped"]
    return Sheet(
        "What more context saves",
        "In nats per target, with paired 95% intervals. Far repeats are the targets (up to "
        f"{max(counts, default=0):,}) that end an n-gram last seen over a training length back.",
        ["model", "length", *against, "loss on far repeats", "far repeats, against window"],
        rows,
    )


def _source_use(comparison: Comparison) -> Sheet:
    axis = comparison.panel.axis
    return Sheet(
        "What the true source saves over a shuffled one",
        f"In nats per target, with paired 95% intervals over {comparison.units} and seeds.",
        ["model", *_lengths(comparison.panel, axis)],
        [
            [entry.curve.title, *(with_interval(entry.source_gains.get(n)) for n in axis)]
            for entry in comparison.entries
            if entry.source_gains
        ],
        brief=True,
    )


def models_sheet(comparisons: Sequence[Comparison]) -> Sheet:
    rows: dict[RunKey, list[str]] = {}
    for entry in (entry for one in comparisons for entry in one.entries):
        runs, curve = entry.runs, entry.curve
        rows[curve.key] = rows.get(curve.key) or [
            curve.title,
            str(len(runs)),
            str(sum(run.diverged for run in runs)),
            f"{runs[0].parameters:,}",
            f"{curve.train_length:,}",
            next((f"{run.tokens:,}" for run in runs if run.tokens), ""),
            f"{entry.tokens_per_second:,.0f}" if entry.tokens_per_second else "",
            "; ".join(dict.fromkeys(filter(None, (run.hardware for run in runs)))),
            curve.rows[0]["mask"] or "none",
        ]
    header = ["model", "seeds", "diverged", "parameters", "training length", "tokens trained"]
    return Sheet(
        "Models",
        "Tokens/s is the median seen in training, whatever else the hardware was doing. "
        "`posemb bench` compares speeds fairly.",
        [*header, "tokens/s", "hardware", "mask"],
        list(rows.values()),
        words=(0, 7, 8),
        brief=True,
    )
