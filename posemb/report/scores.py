"""A report's one table: a total and a count for each result, condition, metric and document.

Built-in metrics and an evaluator's own are melted into it alike. Every score, interval and verdict
is computed from it.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from posemb.errors import require
from posemb.evaluation.conditions import PLAIN
from posemb.runs.results import DOCUMENTS, EVALUATOR_METRICS, RESULTS, Identity, Row


@dataclasses.dataclass(frozen=True)
class Metric:
    name: str  # as scores.csv has it
    title: str
    unit: str  # in which a difference is given
    better: str = "lower"
    is_rate: bool = False
    is_own: bool = False  # whether an evaluator defines it

    def shown(self, value: float) -> float:
        """A loss is shown as a perplexity."""
        return (math.exp(value) if value < 700 else math.inf) if self == LOSS else value

    @property
    def heading(self) -> str:
        return self.title if self.is_own else self.title.capitalize()


LOSS = Metric("loss", "perplexity", "nats per target")
BITS = Metric("bits_per_byte", "bits per byte", "bits per byte")
EXACT_MATCH = Metric("exact_match", "exact match", "points of exact match", "higher", True)
ACCURACY = Metric("accuracy", "token accuracy", "points of token accuracy", "higher", True)
REPEATS = Metric("repeats", "loss on far repeats", "nats per target")
# The columns of documents.csv with each one's totals and counts, and what divides the totals.
BUILT_IN = {
    LOSS: ("nats", "tokens", 1),
    BITS: ("nats", "bytes", math.log(2)),
    ACCURACY: ("correct", "tokens", 1),
    EXACT_MATCH: ("exact", "examples", 1),
    REPEATS: ("repeat_nats", "repeat_tokens", 1),
}


class Sums(NamedTuple):
    totals: Float[np.ndarray, " units"]
    counts: Float[np.ndarray, " units"]

    @property
    def value(self) -> float:
        return float(self.totals.sum() / self.counts.sum())


def with_sums(
    results: Sequence[Row], documents: Iterable[Row], evaluator_metrics: Iterable[Row]
) -> list[Row]:
    """Gives each of one run's results its part of the table, and its plain rows of documents."""
    rows: dict[Identity, Row] = {
        RESULTS.identity(row): row | {"sums": {}, "units": []} for row in results
    }
    for units in DOCUMENTS.grouped(sorted(documents, key=lambda unit: unit["unit"])).values():
        if row := rows.get(RESULTS.identity(units[0])):
            condition = units[0]["condition"]
            row["units"] += units if condition == PLAIN else []
            row["sums"] |= {(condition, m): _sums(units, *BUILT_IN[m]) for m in BUILT_IN}
    own: dict[tuple[Identity, Metric], list[Row]] = {}
    for unit in sorted(evaluator_metrics, key=lambda unit: unit["unit"]):
        own.setdefault((RESULTS.identity(unit), _own_metric(unit)), []).append(unit)
    for (identity, metric), units in own.items():
        if identity in rows:
            rows[identity]["sums"][PLAIN, metric] = _sums(units, "total", "count", 1)
    return list(rows.values())


def _sums(units: list[Row], total: str, count: str, scale: float) -> Sums | str:
    if failures := [unit["status"] for unit in units if unit["status"] != "ok"]:
        return failures[0]
    totals, counts = np.array([(unit[total], unit[count]) for unit in units], float).T
    if not counts.sum():
        return "nothing_counted"
    return Sums(totals / scale, counts) if np.isfinite([totals, counts]).all() else "non_finite"


def _own_metric(unit: Row) -> Metric:
    name, better, is_rate = unit["metric"], unit["better"], unit["kind"] == "rate"
    require(
        better in ("lower", "higher"),
        f"{EVALUATOR_METRICS.name} of the run {unit['run']} has {better!r} under `better`, "
        "which must be lower or higher. Restore it, or run `posemb eval` again.",
    )
    name = f"{name} (own)" if name in RESULTS.columns else name  # unlike posemb's own column
    title, step = f"{name} ({better} is better)", "points" if is_rate else "units"
    return Metric(name, title, f"{step} of {name}", better, is_rate, is_own=True)


def own_metrics(rows: Iterable[Row]) -> list[Metric]:
    return list(dict.fromkeys(m for row in rows for _, m in row.get("sums", ()) if m.is_own))


def sums_of(row: Row, metric: Metric, condition: str = PLAIN) -> Sums | str:
    """The sums behind a row's score, or the status that says why there are none."""
    if row["status"] != "ok":
        return row["status"]
    if (condition, metric) in row.get("sums", ()):
        return row["sums"][condition, metric]
    if condition == PLAIN and row.get(metric.name) is not None:
        return Sums(np.array([row[metric.name]]), np.ones(1))  # one unit, which has no interval
    return "not_measured"


def measured(row: Row, metric: Metric) -> float | str:
    sums = sums_of(row, metric)
    return sums if isinstance(sums, str) else sums.value
