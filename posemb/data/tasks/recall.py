"""Multi-query associative recall: pairs of a key and a value, then each key once more.

Paper: Arora et al. 2023, arXiv 2312.04927

A key's value is predicted but never shown again, or the last could be found by elimination.
"""

import numpy as np

from posemb.config.schema import MOST_IDS
from posemb.data.tasks import Problem, Task
from posemb.errors import require

TOKENS_PER_PAIR = 16  # the paper has 4 pairs in 64 tokens, 8 in 128 and 16 in 256
POWER = -0.99  # most keys recur soon after the pairs, as in text


class Recall(Task):
    def __init__(
        self, vocabulary: int = 8192, pairs: int | None = None, random_filler: bool = False
    ) -> None:
        require(pairs is None or pairs > 0, f"recall's pairs must be above 0, not {pairs}.")
        require(
            4 <= vocabulary <= MOST_IDS,
            f"recall's vocabulary must be from 4 to {MOST_IDS:,}, not {vocabulary}.",
        )
        self.vocabulary, self.pairs, self.random_filler = vocabulary, pairs, random_filler
        self.shortest = 4 * pairs if pairs else TOKENS_PER_PAIR

    def sample(self, rng: np.random.Generator, length: int) -> Problem:
        count, half = self.pairs or length // TOKENS_PER_PAIR, self.vocabulary // 2
        require(
            count < half,
            f"recall needs a vocabulary of at least {2 * count + 2} for {count} pairs. Raise it, "
            "or set fewer pairs.",
        )
        keys = 1 + rng.choice(half - 1, count, replace=False)  # 0 is the filler
        values = half + rng.choice(self.vocabulary - half, count, replace=False)
        weights = np.arange(1, length // 2 - count + 1) ** POWER
        gaps = rng.choice(len(weights), count, replace=False, p=weights / weights.sum())
        queries = 2 * (count + gaps)
        tokens = rng.integers(self.vocabulary if self.random_filler else 1, size=length)
        tokens[: 2 * count : 2], tokens[1 : 2 * count : 2], tokens[queries] = keys, values, keys
        scored = np.isin(np.arange(length), queries + 1)
        return Problem(tokens, scored=scored, targets=values[np.argsort(queries)])
