"""Sums of losses and counts, and the table rows that follow from them.

Confidence intervals resample units: documents, passages of them, or a task's problems.
"""

import dataclasses
import itertools
import math
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from posemb.data.documents import Documents, Offsets, Pairs
from posemb.evaluation.evaluator import Evaluator
from posemb.evaluation.examples import Examples
from posemb.intervals import Sample, difference

Row = dict[str, Any]
DISTANCE_BINS = 8
# Fewer documents than this say next to nothing about their spread, so each is cut into passages.
FEWEST_DOCUMENTS, PASSAGES = 5, 8
Data = Documents | Pairs | None
LARGEST_LOSS = math.log(sys.float_info.max)  # whose perplexity is still finite


@dataclasses.dataclass(frozen=True)
class Totals:
    """Sums over targets, with one entry per example or per position."""

    loss_sum: Float[np.ndarray, " entries"]
    counts: Float[np.ndarray, " entries"]
    correct: Float[np.ndarray, " entries"]
    greedy_exact_match: Bool[np.ndarray, " entries"] | None = None  # if answers were generated
    bytes: Int[np.ndarray, " entries"] | None = None  # the targets' size as UTF-8, if known

    def __getitem__(self, some: Any) -> "Totals":
        return Totals(*(None if x is None else x[some] for x in vars(self).values()))  # type: ignore[arg-type]

    @property
    def exact(self) -> Bool[np.ndarray, " entries"]:
        free = self.greedy_exact_match
        return self.correct == self.counts if free is None else free

    @property
    def loss(self) -> float:
        return float(self.loss_sum.sum() / self.counts.sum())


def summary(totals: Totals | str, answers: bool = False) -> Row:
    """A row's figures, or the status that says why there are none. `answers` adds accuracies."""
    if isinstance(totals, str):
        return {"tokens": 0, "status": totals}
    if not totals.counts.any():
        return summary("no_examples")
    if not totals.loss < LARGEST_LOSS:
        return summary("non_finite")
    row = {"tokens": int(totals.counts.sum()), "loss": totals.loss, "status": "ok"}
    if answers:
        row["examples"] = len(totals.counts)
        row["accuracy"] = float(totals.correct.sum() / totals.counts.sum())
        row["exact_match"] = float(totals.exact.mean())
    if totals.bytes is not None:
        row["bits_per_byte"] = float(totals.loss_sum.sum() / math.log(2) / totals.bytes.sum())
    return row


def source_gain(true: Totals, shuffled: Totals) -> Row:
    """Nats per target that the true source saves, with the interval that a report gives it.

    The entries are those of documents.csv, since one document's examples are not independent.
    """
    worse, better = (Sample(((0,),), one.loss_sum[None], one.counts) for one in (shuffled, true))
    ends = [x if math.isfinite(x) else None for x in difference(worse, better)]
    return dict(zip(("gain", "gain_low", "gain_high"), ends, strict=True))


def by_distance(totals: Totals, distances: Int[np.ndarray, " examples"], length: int) -> list[Row]:
    edges = sorted({length * i // DISTANCE_BINS for i in range(DISTANCE_BINS + 1)})
    rows = [
        {"first": a + 1, "last": b} | summary(totals[(a < distances) & (distances <= b)], True)
        for a, b in itertools.pairwise(edges)
    ]
    return [row for row in rows if row["status"] == "ok"]


def by_position(totals: Totals | str, length: int, longest: int, trained: int) -> Iterator[Row]:
    """Rows for positions.csv, two bins per doubling. Bins past `length` are unsupported."""
    edges = {round(2 ** (half / 2)) for half in range(4, 2 * longest.bit_length())}
    edges |= {0, length, longest, trained}
    for a, b in itertools.pairwise(sorted(edge for edge in edges if edge <= longest)):
        part = totals if isinstance(totals, str) else totals[a:b]
        yield {"first": a + 1, "last": b} | summary("unsupported" if b > length else part)


def unit_rows(
    totals: Totals, examples: Examples, data: Data, repeats: Totals | None = None
) -> list[Row]:
    """Rows for documents.csv, one per unit."""
    nothing = np.zeros_like(totals.counts)
    counts = {
        "examples": nothing + 1,
        "tokens": totals.counts,
        "bytes": nothing if totals.bytes is None else totals.bytes,
        "correct": totals.correct,
        "exact": totals.exact,
        "repeat_tokens": nothing if repeats is None else repeats.counts,
    }
    losses = {
        "nats": totals.loss_sum,
        "repeat_nats": nothing if repeats is None else repeats.loss_sum,
    }
    rows = _summed(counts | losses, examples, data)
    return [row | {name: int(row[name]) for name in counts} for row in rows]


def metric_rows(
    metrics: Mapping[str, Totals], evaluator: Evaluator, examples: Examples, data: Data
) -> list[Row]:
    """Rows for evaluator_metrics.csv, one per metric and unit."""
    rows = []
    for name, totals in metrics.items():
        units = _summed({"total": totals.loss_sum, "count": totals.counts}, examples, data)
        finite = np.isfinite([totals.loss_sum, totals.counts]).all()
        if not (finite and totals.counts.any()):
            status = "no_examples" if finite else "non_finite"
            units = [units[0] | {"total": 0.0, "count": 0.0, "status": status}]
        better = "higher" if name in evaluator.higher_is_better else "lower"
        about = {
            "metric": name,
            "better": better,
            "kind": "rate" if name in evaluator.rates else "",
        }
        rows += [about | unit for unit in units]
    return rows


def by_unit(totals: Totals, examples: Examples) -> Totals:
    """Regroups totals by unit, as in documents.csv."""
    owners = units_of(examples)[1]
    return Totals(
        *(np.bincount(owners, x) for x in (totals.loss_sum, totals.counts, totals.correct))
    )


def units_of(examples: Examples) -> tuple[Int[np.ndarray, "units 2"], Offsets]:
    """Each unit's document and passage, and each example's unit.

    Passages count from 1, and are 0 where documents stay whole. A task's examples are a unit each.
    """
    each = np.arange(len(examples))
    documents = each if examples.documents is None else examples.documents
    spans = each if examples.spans is None else examples.spans
    passages, distinct = np.zeros_like(documents), np.unique(documents)
    for number in distinct if len(distinct) < FEWEST_DOCUMENTS else ():
        own = documents == number
        ranks = np.unique(spans[own], return_inverse=True)[1]
        if (count := ranks.max() + 1) > 1:
            passages[own] = 1 + ranks * min(PASSAGES, count) // count
    units, owners = np.unique(np.stack([documents, passages], 1), axis=0, return_inverse=True)
    return units, owners.ravel()


def _summed(columns: Mapping[str, np.ndarray], examples: Examples, data: Data) -> list[Row]:
    units, owners = units_of(examples)
    sums = {name: np.bincount(owners, values) for name, values in columns.items()}
    named = (
        None if examples.documents is None else data.sources if isinstance(data, Pairs) else data
    )
    return [
        {
            "unit": unit,
            "document": "" if named is None else os.path.basename(named.name(number)),
            "passage": int(passage),
            "status": "ok",
        }
        | {name: float(sums[name][unit]) for name in sums}
        for unit, (number, passage) in enumerate(units)
    ]
