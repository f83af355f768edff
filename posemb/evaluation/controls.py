"""Controls that tell a model which uses distant text from one that only survives it."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Bool, Int, UInt

from posemb.data.documents import Offsets
from posemb.data.examples import Batch, Widths
from posemb.evaluation.windows import Windows

MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclasses.dataclass(frozen=True)
class Swapped:
    """Windows whose oldest text is from another document; empty if there is no such text."""

    windows: Windows
    train_length: int

    @property
    def size(self) -> int:
        """The tokens replaced. Each target keeps half a window and a training length of context."""
        kept = max(self.windows.length // 2, self.train_length) + self.windows.last - 1
        return self.windows.length - kept

    @functools.cached_property
    def donors(self) -> Offsets:
        """The window that replaces each one's older text: from the next document, or far away."""
        _, firsts, own, counts = np.unique(
            self.documents, return_index=True, return_inverse=True, return_counts=True
        )
        numbers = np.arange(len(own))
        if len(counts) == 1:
            return np.roll(numbers, len(numbers) // 2)
        other = (own + 1) % len(counts)
        return firsts[other] + (numbers - firsts[own]) % counts[other]

    @property
    def widths(self) -> Widths:
        return self.windows.widths

    @property
    def documents(self) -> Offsets:
        return self.windows.documents

    @property
    def spans(self) -> Offsets | None:
        return self.windows.spans

    def __len__(self) -> int:
        starts = self.windows.starts
        apart = np.abs(starts - starts[self.donors]).min() > self.windows.length
        return len(starts) if apart and self.size > 0 else 0

    def batch(self, first: int, rows: int) -> Batch:
        batch, windows = self.windows.batch(first, rows), self.windows
        starts = windows.starts[self.donors[np.arange(first, first + rows) % len(windows)]]
        tokens = np.array(batch.tokens)
        tokens[:, : self.size] = windows.text.stream[starts[:, None] + np.arange(self.size)]
        return batch._replace(tokens=tokens)


def far_repeats(longest: Windows, size: int, train_length: int) -> Bool[np.ndarray, "windows last"]:
    """Marks each target that ends an n-gram last seen more than `train_length` tokens back."""
    marks = np.zeros((len(longest), longest.last), bool)
    for marked, start in zip(marks, longest.starts, strict=True):
        gaps = _gaps(longest.text.stream[start : start + longest.length + 1], size)
        marked[:] = gaps[-longest.last :] > train_length
    return marks


def ngram_hashes(ids: Int[np.ndarray, " length"], size: int) -> UInt[np.ndarray, " length"]:
    """A hash of the `size` tokens that end at each one. The first `size - 1` mean nothing."""
    hashes = np.zeros(len(ids), np.uint64)
    for back in range(size):
        hashes = (hashes + np.roll(ids, back).astype(np.uint64) + np.uint64(1)) * MIXER
    return hashes


def _gaps(ids: Int[np.ndarray, " length"], size: int) -> Int[np.ndarray, " length"]:
    """How far back the n-gram that ends at each token was last seen, or 0."""
    gaps, hashes = np.zeros(len(ids), np.int64), ngram_hashes(ids, size)[size - 1 :]
    order = np.argsort(hashes, kind="stable")
    again = hashes[order[1:]] == hashes[order[:-1]]
    gaps[order[1:][again] + size - 1] = np.diff(order)[again]
    return gaps
