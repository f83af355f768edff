"""Finds the rows of documents.csv behind a curve's point."""

import math

import numpy as np

from posemb.report.curves import RATES, Curve, grouped
from posemb.report.intervals import Sample
from posemb.runs.results import DOCUMENTS, PLAIN, Row

# For each figure: the columns of its totals and of its weights.
COLUMNS = {
    "loss": ("nats", "tokens"),
    "bits_per_byte": ("nats", "bytes"),
    "accuracy": ("correct", "tokens"),
    "exact_match": ("exact", "examples"),
    "repeats": ("repeat_nats", "repeat_tokens"),
}
KEY = ("label", "seed", *DOCUMENTS.key)


class Samples:
    def __init__(self, documents: list[Row]) -> None:
        self._units = {
            tuple(units[0][column] for column in KEY): sorted(units, key=lambda row: row["unit"])
            for units in grouped(documents, *KEY)
        }

    def units(self, curve: Curve, length: int, condition: str = PLAIN) -> list[list[Row]]:
        """For each seed, or none unless every seed has them."""
        if isinstance(curve.points.get(length, ""), str):
            return []
        asked = {"condition": condition} | (
            {"protocol": "shuffled_source"} if curve.control else {}
        )
        rows = sorted((r for r in curve.rows if r["length"] == length), key=lambda r: r["seed"])
        found = [self._units.get(tuple((row | asked)[c] for c in KEY), []) for row in rows]
        whole = all(len(units) == len(found[0]) > 0 for units in found)
        return found if whole and all(units[0]["status"] == "ok" for units in found) else []

    def of(self, curve: Curve, length: int, figure: str, condition: str = PLAIN) -> Sample | None:
        found, (total, weight) = self.units(curve, length, condition), COLUMNS[figure]
        if not found or not any(unit[weight] for unit in found[0]):
            return None
        totals = np.array([[unit[total] for unit in units] for units in found], float)
        scale = math.log(2) if figure == "bits_per_byte" else 1
        weights = np.array([unit[weight] for unit in found[0]], float)
        return Sample(curve.seeds, totals / scale, weights, figure in RATES)
