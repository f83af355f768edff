"""Finds the documents behind a curve's point."""

import functools
import math

import numpy as np

from posemb.intervals import Sample
from posemb.report.curves import Curve, grouped
from posemb.report.metrics import ACCURACY, EXACT_MATCH
from posemb.evaluation.conditions import PLAIN
from posemb.runs.results import DOCUMENTS, Row

# For each figure: the columns of its totals and of its weights, and what divides the totals.
COLUMNS = {
    "loss": ("nats", "tokens", 1),
    "bits_per_byte": ("nats", "bytes", math.log(2)),
    "accuracy": ("correct", "tokens", 1),
    "exact_match": ("exact", "examples", 1),
    "repeats": ("repeat_nats", "repeat_tokens", 1),
}
KEY = ("label", "lineage", *DOCUMENTS.key)


class Samples:
    def __init__(self, documents: list[Row]) -> None:
        self._units = {
            tuple(units[0][column] for column in KEY): sorted(units, key=lambda row: row["unit"])
            for units in grouped(documents, *KEY)
        }
        self.of = functools.cache(self._of)  # every model is compared with the same baseline
        self.score = functools.cache(self._score)

    def _score(self, curve: Curve, length: int) -> Sample | None:
        """The sample for the curve's own metric. An evaluator's counts may differ between seeds."""
        if not curve.metric.is_own:
            return self.of(curve, length, curve.metric.name)
        if length not in curve.by_seed:
            return None
        found = [row["own_metrics"][curve.metric] for row in _seeds_at(curve, length)]
        if len(set(map(len, found))) > 1:
            return None
        sums = np.array([[(unit["total"], unit["count"]) for unit in units] for units in found])
        is_rate = curve.metric.is_rate
        return Sample(curve.seeds, sums[..., 0], sums[..., 1], is_rate, signed=not is_rate)

    def lacks(self, curve: Curve, length: int, condition: str) -> bool:
        """Whether the model does not support this control. Running out of memory does not count."""
        asked = [row | {"condition": condition} for row in _seeds_at(curve, length)]
        found = [self._units.get(tuple(row[c] for c in KEY)) for row in asked]
        return all(units and units[0]["status"] == "unsupported" for units in found)

    def units(self, curve: Curve, length: int, condition: str = PLAIN) -> list[list[Row]]:
        """Returns each seed's rows of documents.csv, or [] if any seed lacks them."""
        if isinstance(curve.points.get(length, ""), str):
            return []
        protocol = {"protocol": "shuffled_source"} if curve.control else {}
        asked, rows = protocol | {"condition": condition}, _seeds_at(curve, length)
        found = [self._units.get(tuple((row | asked)[c] for c in KEY), []) for row in rows]
        whole = all(len(units) == len(found[0]) > 0 for units in found)
        return found if whole and all(units[0]["status"] == "ok" for units in found) else []

    def _of(self, curve: Curve, length: int, figure: str, condition: str = PLAIN) -> Sample | None:
        found, (total, weight, scale) = self.units(curve, length, condition), COLUMNS[figure]
        if not found or not any(unit[weight] for unit in found[0]):
            return None
        totals = np.array([[unit[total] for unit in units] for units in found], float)
        weights = np.array([unit[weight] for unit in found[0]], float)
        is_rate = figure in (EXACT_MATCH.name, ACCURACY.name)
        return Sample(curve.seeds, totals / scale, weights, is_rate)


def _seeds_at(curve: Curve, length: int) -> list[Row]:
    return sorted((r for r in curve.rows if r["length"] == length), key=lambda r: r["lineage"])
