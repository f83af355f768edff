"""Groups result rows into comparable panels, and into curves that pool seeds and nothing else."""

import collections
import dataclasses
import functools
import math
import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from posemb.evaluation.conditions import PLAIN
from posemb.intervals import Estimate, Lineage, Sample, estimate
from posemb.report.keys import RunKey, Title, titles_of
from posemb.report.plots.style import Look, looks_for
from posemb.report.scores import (
    ACCURACY,
    BITS,
    EXACT_MATCH,
    LOSS,
    Metric,
    Sums,
    measured,
    own_metrics,
    sums_of,
)
from posemb.runs.results import Row


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    title: str  # the name without the number of seeds
    full_title: str
    metric: Metric
    rows: list[Row]
    # The metric's mean over seeds, or the status that says why there is none.
    points: dict[int, float | str]
    by_seed: dict[int, list[float]]  # each seed's value, at the points that have a mean
    bits: dict[int, float]  # per byte, where it is known
    look: Look
    _samples: dict[object, Sample | None] = dataclasses.field(default_factory=dict)

    def sample(
        self, length: int, metric: Metric | None = None, condition: str = PLAIN
    ) -> Sample | None:
        """Each seed's sums, by default for the curve's own metric. None if any lacks them."""
        place = length, metric or self.metric, condition
        if place not in self._samples:  # every model is compared with the same baseline
            self._samples[place] = self._sample(*place) if length in self.by_seed else None
        return self._samples[place]

    def _sample(self, length: int, metric: Metric, condition: str) -> Sample | None:
        rows = sorted((r for r in self.rows if r["length"] == length), key=lambda r: r["lineage"])
        sums = [one for row in rows if isinstance(one := sums_of(row, metric, condition), Sums)]
        if len(sums) < len(rows):
            return None
        if len({len(one.counts) for one in sums}) > 1:  # the seeds' documents cannot be matched
            sums = [Sums(np.array([one.value]), np.ones(1)) for one in sums]
        totals, counts = np.array(sums).swapaxes(0, 1)
        if metric.is_own:  # it may count other things for each seed, and be negative
            return Sample(self.seeds, totals, counts, metric.is_rate, signed=not metric.is_rate)
        return Sample(self.seeds, totals, counts[0], metric.is_rate)

    @functools.cached_property
    def scores(self) -> dict[int, Estimate]:
        return {n: estimate(sample) for n in self.points if (sample := self.sample(n))}

    @property
    def key(self) -> RunKey:
        return self.rows[0]["run_key"]

    @functools.cached_property
    def seeds(self) -> tuple[Lineage, ...]:
        return tuple(sorted({row["lineage"] for row in self.rows}))

    @functools.cached_property
    def draws(self) -> list[int]:
        """The number of distinct seeds at each stage of training, from the oldest parent on."""
        return [len(set(values)) for values in zip(*self.seeds, strict=True)]

    @property
    def independent(self) -> bool:
        return min(self.draws) == len(self.seeds)

    @property
    def name(self) -> str:
        count, word = len(self.seeds), "seeds" if self.independent else "related runs"
        return f"{self.title} ({count} {word})" if count > 1 else self.title

    @property
    def protocol(self) -> str:
        return self.rows[0]["protocol"]

    @property
    def method(self) -> str:
        return self.rows[0]["method"]

    @property
    def control(self) -> bool:
        return "control" in self.rows[0]

    @property
    def train_length(self) -> int:
        return self.rows[0]["train_length"]

    def why_not(self, length: int) -> str:
        """Says why there is no number at this length, and for how many seeds."""
        status = str(self.points.get(length, "not_measured"))
        words = status.replace("_", " ")
        if len(self.seeds) == 1 or status not in ("non_finite", "out_of_memory"):
            return words
        failed = sum(measured(r, self.metric) == status for r in self.rows if r["length"] == length)
        return f"{words} in {failed} of {len(self.seeds)} seeds"


@dataclasses.dataclass(frozen=True, eq=False)
class Panel:
    """Curves that were scored on the same targets by the same protocol."""

    protocol: str
    metric: Metric
    targets: str
    tokens: int | None  # the number of targets, if it is the same at every point
    train_lengths: list[int]
    curves: list[Curve]
    number: int = 0  # counts from 1 among panels that would otherwise share a caption
    size: str = ""  # in a ladder, the one size that its models have

    @property
    def conditions(self) -> str:
        """The words of `targets` that follow its fingerprint."""
        return "".join(self.targets.partition(", ")[1:])

    @property
    def caption(self) -> str:
        targets = f"{self.tokens:,} targets" if self.tokens else "different examples at each length"
        scored = "whole documents" if self.metric == BITS else targets
        scored += f" (set {self.number})" if self.number else ""
        return scored + self.conditions + (f", {self.size}" if self.size else "")

    @property
    def title(self) -> str:
        return f"{self.protocol}, {self.metric.title}"

    @functools.cached_property
    def axis(self) -> list[int]:
        return sorted({x for curve in self.curves for x in curve.points})

    @functools.cached_property
    def deciding_length(self) -> int:
        """The longest length at which some model scores. Where all fail, none can be ranked."""
        curves = [curve for curve in self.curves if not curve.control]
        lengths = {x for curve in curves for x in curve.by_seed}
        if self.metric.is_rate and self.metric.better == "higher" and self.units:
            lengths = {n for curve in curves for n, rate in curve.scores.items() if rate.low > 0}
        return max(lengths, default=self.axis[-1])

    @functools.cached_property
    def units(self) -> list[Row]:
        """The rows of documents.csv behind one of its points."""
        rows = (row for curve in self.curves for row in curve.rows if row["status"] == "ok")
        return next((row["units"] for row in rows if row.get("units")), [])

    @property
    def units_in_words(self) -> str:
        """What its intervals resample."""
        units = self.units
        if any(unit["passage"] for unit in units):
            documents = sum(unit["passage"] <= 1 for unit in units)
            return f"{len(units)} passages of {documents} document{'s' if documents > 1 else ''}"
        if len(units) < 2:
            return "documents"
        if not units[0]["document"] and self.metric != LOSS:
            return "examples"
        sizes = np.array([unit["tokens"] for unit in units], float)
        effective = round(sizes.sum() ** 2 / (sizes**2).sum())
        uneven = f" (as good as {effective:,} of equal size)" if effective < len(units) else ""
        return f"{len(units):,} documents{uneven}"

    def in_order(self) -> list[Curve]:
        """Sorts the curves best first at the deciding length. Those with no number come last."""
        sign = -1 if self.metric.better == "higher" else 1
        places = [x for x in reversed(self.axis) if x <= self.deciding_length]

        def badness(curve: Curve) -> list[float]:
            values = (curve.points.get(x, "") for x in places)
            return [math.inf if isinstance(v, str) else sign * v for v in values]

        return sorted(self.curves, key=badness)


def grouped(rows: Iterable[Row], *columns: str) -> list[list[Row]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[tuple(row.get(column) for column in columns)].append(row)
    return list(groups.values())


def panels(
    rows: list[Row], protocol: str | None = None, results: Sequence[Row] = ()
) -> list[Panel]:
    """Groups the keyed rows of results.csv, or those of the table of bins that `protocol` names.

    With a table of bins, pass the `results` too, so that a curve looks the same in both figures.
    """
    titles, by_distance = titles_of(rows), protocol == "by_distance"
    everyone = map(_placed, [*rows, *results])
    looks = looks_for({(row["run_key"], "control" in row): row["method"] for row in everyone})
    axis, made = "last" if protocol else "length", []

    def panel(some: list[Row], metric: Metric, targets: str) -> Panel:
        counts, curves = {row["tokens"] for row in some if row["status"] == "ok"}, []
        for own in grouped(some, "run_key", "control"):
            key = own[0]["run_key"]
            curves.append(_curve(own, axis, metric, titles[key], looks[key, "control" in own[0]]))
        tokens = min(counts) if len(counts) == 1 else None
        trained = sorted({row["train_length"] for row in some})
        return Panel(protocol or some[0]["protocol"], metric, targets, tokens, trained, curves)

    alike = ("protocol", "targets", "start_token", "length" if by_distance else "")
    for group in grouped(map(_placed, rows), *alike):
        first = group[0]
        targets = targets_of(
            first, f", {first['protocol']} at {first['length']}" if by_distance else ""
        )
        answers = any(row.get("exact_match") is not None for row in group)
        metrics = [EXACT_MATCH, ACCURACY] if answers else [LOSS]
        metrics += own_metrics(group)
        made += [panel(group, metric, targets) for metric in metrics[: 1 if protocol else None]]
    # Different tokenizers give different targets, which compare only if they cover the same text.
    whole = [r for r in rows if r.get("text") and (r["bits_per_byte"] or r["status"] != "ok")]
    for group in grouped(whole, "protocol", "text", "stride", "start_token"):
        if len({row["targets"] for row in group}) > 1:
            # A run may have scored the same text in several evaluations. The last one counts.
            latest = [same[-1] for same in grouped(group, "run_key", "lineage", "length")]
            made.append(panel(latest, BITS, group[0]["text"]))
    return _numbered(made)


def _numbered(every: list[Panel]) -> list[Panel]:
    """Numbers the panels that differ only in their targets. A table lists their fingerprints."""
    sets: dict[tuple[str, Metric, str], list[Panel]] = collections.defaultdict(list)
    for panel in every:
        sets[panel.protocol, panel.metric, panel.conditions].append(panel)
    numbers = {p: n for some in sets.values() for n, p in enumerate(some, 1) if len(some) > 1}
    return [dataclasses.replace(panel, number=numbers.get(panel, 0)) for panel in every]


def targets_of(row: Row, where: str = "") -> str:
    start = ", after a start token" if row.get("start_token") == "every_window" else ""
    options = f", with {row['options']}" if row.get("options") else ""
    return row["targets"] + where + options + start


def _placed(row: Row) -> Row:
    """Moves a shuffled_source row into the source_length panel, as that curve's control."""
    if row.get("protocol") == "shuffled_source":
        return row | {"protocol": "source_length", "control": True}
    return row


def _curve(rows: list[Row], axis: str, metric: Metric, title: Title, look: Look) -> Curve:
    seeds = {row["lineage"] for row in rows}
    points: dict[int, float | str] = {}
    by_seed, bits = {}, {}
    for group in grouped(rows, axis):
        # A mean over only the seeds that gave a number would be too optimistic.
        x, values = group[0][axis], [measured(row, metric) for row in group]
        numbers = [value for value in values if not isinstance(value, str)]
        failures = [value for value in values if isinstance(value, str)]
        if failures or len(group) < len(seeds):
            points[x] = failures[0] if failures else "seeds_missing"
            continue
        points[x], by_seed[x] = statistics.fmean(numbers, [row["tokens"] for row in group]), numbers
        if metric == LOSS and all(row.get("bits_per_byte") is not None for row in group):
            bits[x] = statistics.fmean(row["bits_per_byte"] for row in group)
    short, full = (f"{name}, shuffled source" if "control" in rows[0] else name for name in title)
    return Curve(short, full, metric, rows, dict(sorted(points.items())), by_seed, bits, look)
