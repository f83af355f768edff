"""What the scorer is given: a set of examples for each length."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Protocol

import numpy as np

from posemb.data.documents import Offsets
from posemb.data.examples import Batch, Example, Widths, collate


class Examples(Protocol):
    @property
    def widths(self) -> Widths: ...

    @property
    def documents(self) -> Offsets | None:
        """The number of the document or pair that each example comes from. A task has none."""

    def __len__(self) -> int: ...

    def batch(self, first: int, rows: int) -> Batch:
        """Rows past the last example are not scored."""


@dataclasses.dataclass(frozen=True)
class Made:
    """Examples made one at a time. They are all of one size, unless `padded_to` is given."""

    count: int
    example: Callable[[int], Example]
    padded_to: Widths | None = None
    distances: list[int] | None = None  # how far back each example's answer lies
    documents: Offsets | None = None

    def __len__(self) -> int:
        return self.count

    @functools.cached_property
    def widths(self) -> Widths:
        if self.padded_to:
            return self.padded_to
        first = self.example(0)
        return Widths(len(first.tokens), 0 if first.source is None else len(first.source))

    def batch(self, first: int, rows: int) -> Batch:
        numbers = np.arange(first, first + rows)
        batch = collate([self.example(int(n) % self.count) for n in numbers], self.padded_to)
        return batch._replace(scored=batch.scored & (numbers < self.count)[:, None])

    def with_shuffled_sources(self) -> "Made":
        """Each example reads the source of the one furthest from it. A lone one has no other."""

        def example(number: int) -> Example:
            other = self.example((number + self.count // 2) % self.count)
            return dataclasses.replace(self.example(number), source=other.source)

        return dataclasses.replace(self, count=self.count if self.count > 1 else 0, example=example)


@dataclasses.dataclass(frozen=True)
class Started:
    """The start token takes the place of each window's oldest input, so the targets stay."""

    examples: Examples
    token: int

    @property
    def widths(self) -> Widths:
        return self.examples.widths

    @property
    def documents(self) -> Offsets | None:
        return self.examples.documents

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, first: int, rows: int) -> Batch:
        batch = self.examples.batch(first, rows)
        tokens = np.array(batch.tokens)
        tokens[:, 0] = self.token
        return batch._replace(tokens=tokens)


@dataclasses.dataclass(frozen=True)
class Series:
    """One protocol's curve."""

    fingerprint: str
    at: Callable[[int], Examples]
    train_length: int  # along the axis that grows
    stride: int | None = None
    text: str = ""  # names the documents, whatever the tokenizer, if they are scored whole
