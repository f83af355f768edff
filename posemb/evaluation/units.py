"""Sums examples into the units that intervals resample: the rows of documents.csv."""

import os

import numpy as np

from posemb.data.documents import Documents, Offsets, Pairs
from posemb.evaluation.totals import Totals
from posemb.runs.results import Row

# Fewer documents than this say next to nothing about their spread, so each is cut into passages.
FEWEST_DOCUMENTS, PASSAGES = 5, 8


def unit_rows(
    totals: Totals,
    documents: Offsets | None,
    data: Documents | Pairs | None,
    repeats: Totals | None = None,
) -> list[Row]:
    """A task's problems have no `documents`, and each is a unit."""
    numbers = np.arange(len(totals.counts)) if documents is None else documents
    places = np.stack([numbers, _passages(numbers)], 1)
    units, owner = np.unique(places, axis=0, return_inverse=True)
    nothing = np.zeros_like(totals.counts)
    columns = {
        "examples": nothing + 1,
        "tokens": totals.counts,
        "bytes": nothing if totals.bytes is None else totals.bytes,
        "correct": totals.correct,
        "exact": totals.exact,
        "repeat_tokens": nothing if repeats is None else repeats.counts,
        "nats": totals.nats,
        "repeat_nats": nothing if repeats is None else repeats.nats,
    }
    sums = {name: np.bincount(owner.ravel(), values) for name, values in columns.items()}
    named = data.sources if isinstance(data, Pairs) else data
    return [
        {
            "unit": unit,
            "document": os.path.basename(named.name(number))
            if named is not None and documents is not None
            else "",
            "passage": int(passage),
            "status": "ok",
        }
        | {name: (float if "nats" in name else int)(sums[name][unit]) for name in sums}
        for unit, (number, passage) in enumerate(units)
    ]


def by_unit(totals: Totals, documents: Offsets | None) -> Totals:
    """One entry for each row that documents.csv gets."""
    rows = unit_rows(totals, documents, None)
    return Totals(*(np.array([row[c] for row in rows]) for c in ("nats", "tokens", "correct")))


def _passages(documents: Offsets) -> Offsets:
    """Each example's passage, from 1, or 0 where documents stay whole."""
    passages, distinct = np.zeros_like(documents), np.unique(documents)
    for number in distinct if len(distinct) < FEWEST_DOCUMENTS else ():
        count = int((own := documents == number).sum())
        if count > 1:
            passages[own] = 1 + np.arange(count) * min(PASSAGES, count) // count
    return passages
