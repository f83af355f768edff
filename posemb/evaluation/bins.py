"""Totals gathered by position in the window, and by the distance of an answer."""

import itertools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from posemb.evaluation.totals import Row, Totals, summary

DISTANCE_BINS = 8


def by_distance(totals: Totals, distances: Int[np.ndarray, " examples"], length: int) -> list[Row]:
    edges = sorted({length * i // DISTANCE_BINS for i in range(DISTANCE_BINS + 1)})
    rows = [
        {"first": a + 1, "last": b} | summary(totals[(a < distances) & (distances <= b)], True)
        for a, b in itertools.pairwise(edges)
    ]
    return [row for row in rows if row["status"] == "ok"]


def by_position(totals: Totals | str, length: int, longest: int, trained: int) -> Iterator[Row]:
    """In bins of half an octave. The method was run up to `length`, of the `longest` asked for."""
    edges = {round(2 ** (half / 2)) for half in range(4, 2 * longest.bit_length())}
    edges |= {0, length, longest, trained}
    for a, b in itertools.pairwise(sorted(edge for edge in edges if edge <= longest)):
        part = totals if isinstance(totals, str) else totals[a:b]
        yield {"first": a + 1, "last": b} | summary("unsupported" if b > length else part)
