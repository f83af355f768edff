"""Training batches, as a pure function of the seed and the step."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from posemb.data.sources import Document
from posemb.errors import require


class Batch(NamedTuple):
    """`targets` and `scored` line up with the end of `tokens`."""

    tokens: Int[np.ndarray | Array, "batch length"]
    targets: Int[np.ndarray | Array, "batch last"]
    scored: Bool[np.ndarray | Array, "batch last"]
    length: Int[np.ndarray | Array, " batch"] | None = None  # of each row, before its padding


def token_ids(document: Document) -> Int[np.ndarray, " length"]:
    return np.frombuffer(document.text, np.uint8)


class TrainingBatches:
    """The documents end to end, cut into windows, each of which is visited once per epoch."""

    def __init__(self, documents: list[Document], length: int, batch_size: int, seed: int) -> None:
        self.stream = np.concatenate([token_ids(document) for document in documents])
        self.length, self.batch_size, self.seed = length, batch_size, seed
        self.windows = (len(self.stream) - 1) // length
        require(
            self.windows > 0,
            f"The training split has {len(self.stream)} tokens, too few for one window of "
            f"train.length={length}. Add text, or lower train.length.",
        )
        self._starts = functools.lru_cache(maxsize=2)(self._shuffled_starts)

    def _shuffled_starts(self, epoch: int) -> Int[np.ndarray, " windows"]:
        random = np.random.default_rng([self.seed, epoch])
        # Shifting by up to the leftover gives the stream's last tokens their turn too.
        shift = random.integers(len(self.stream) - self.windows * self.length)
        return random.permutation(self.windows) * self.length + shift

    def __call__(self, step: int) -> Batch:
        """The batch that follows `step` finished steps."""
        numbers = range(step * self.batch_size, (step + 1) * self.batch_size)
        starts = np.array([self._starts(n // self.windows)[n % self.windows] for n in numbers])
        rows = self.stream[starts[:, None] + np.arange(self.length + 1)].astype(np.int32)
        return Batch(rows[:, :-1], rows[:, 1:], np.ones_like(rows[:, 1:], bool))

    def epochs(self, steps: int) -> float:
        return steps * self.batch_size / self.windows
