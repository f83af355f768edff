"""Spliced rows, which open with an earlier passage that helps to predict their second half.

Few targets of a novel repeat anything within a short row, so plain rows do not teach a model to
copy. The choice of passage reads further back than the training length, and the model does not.
"""

import numpy as np
from jaxtyping import Float, Int

from posemb.data.documents import Documents
from posemb.data.examples import Ids

# Pairs of tokens are counted in at most this many evenly spaced stretches of the training text.
STRETCHES, STRETCH = 256, 1 << 14
# A pair's weight is its surprise above this, in nats: nothing if it is over 1 in 3,000 pairs.
COMMON = 8.0
SAMPLED_ROWS = 512  # from which the share of rows that can be spliced is estimated
DEFAULT_REACH = 16  # times the training length
Pairs = Int[np.ndarray, " count"]


def _pairs(ids: Ids) -> Pairs:
    ids = ids.astype(np.int64)
    return ids[:-1] << 32 | ids[1:]


class Splicer:
    def __init__(self, text: Documents, reach: int) -> None:
        self._text, self._reach = text, reach
        starts = range(0, text.total, max(text.total // STRETCHES, STRETCH))
        sample = [text.stretches(start, min(STRETCH, text.total - start)) for start in starts]
        pairs = np.concatenate([_pairs(part) for parts in sample for part in parts])
        self._known, self._counts = np.unique(pairs, return_counts=True)
        self._total = len(pairs)

    def _rarity(self, pairs: Pairs) -> Float[np.ndarray, " count"]:
        place = self._known.searchsorted(pairs).clip(max=len(self._known) - 1)
        counts = np.where(self._known[place] == pairs, self._counts[place], 1)
        return np.maximum(np.log(self._total / counts) - COMMON, 0)

    def share(self, size: int) -> float:
        """Estimates the share of rows of this size that splicing changes."""
        starts = np.linspace(0, self._text.total - size, SAMPLED_ROWS, dtype=int).tolist()
        rows = (np.concatenate(self._text.stretches(start, size)) for start in starts)
        changed = [(self.spliced(r, s) != r).any() for r, s in zip(rows, starts, strict=True)]
        return float(np.mean(changed))

    def spliced(self, row: Ids, start: int) -> Ids:
        """Replaces the first half of the row that starts at this place of the text.

        The row stays as it is if it spans two documents, or if no passage shares a rare pair.
        """
        (number, first), half = self._text.locate(start), (len(row) - 1) // 2
        document, middle = self._text[number], first + half
        if first + len(row) > len(document):
            return row
        earlier = np.asarray(document[max(middle - self._reach, 0) : middle])
        pairs = _pairs(earlier)
        shared, weights = np.isin(pairs, _pairs(row[half:])), np.zeros(len(earlier))
        weights[1:][shared] = self._rarity(pairs[shared])
        # Rounded, so that the earliest of equal passages wins on every machine.
        sums = np.cumsum(np.round(weights * 1024).astype(np.int64))
        scores = sums[half - 1 :] - sums[: len(sums) - half + 1]
        best = int(scores.argmax())
        passage = earlier[best : best + half].astype(row.dtype)
        return np.concatenate([passage, row[half:]]) if scores[best] else row
