"""What the scorer is given: a set of examples for each length."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int

from posemb.data.documents import Offsets
from posemb.data.examples import Batch, Example, Widths, collate

TOKENS_AT_ONCE = 1 << 20


class Examples(Protocol):
    @property
    def widths(self) -> Widths: ...

    @property
    def documents(self) -> Offsets | None:
        """The number of the document or pair that each example comes from. A task has none."""

    @property
    def spans(self) -> Offsets | None:
        """If several examples cover one span of targets, the number of each one's span."""

    def __len__(self) -> int: ...

    def batch(self, first: int, rows: int) -> Batch:
        """Rows past the last example are not scored."""


class Scores(NamedTuple):
    """Results for each target of each example. The other fields are zero where `mask` is false."""

    loss: Float[np.ndarray, "examples targets"]  # in nats
    correct: Bool[np.ndarray, "examples targets"]  # whether the target ranked first
    mask: Bool[np.ndarray, "examples targets"]
    targets: Int[np.ndarray, "examples targets"]


def batches_of(examples: Examples) -> Iterator[Batch]:
    """Yields batches that together hold every example once."""
    rows = TOKENS_AT_ONCE // sum(examples.widths) + 1 if len(examples) else 1
    for first in range(0, len(examples), rows):
        yield examples.batch(first, min(rows, len(examples) - first))


@dataclasses.dataclass(frozen=True)
class LazyExamples:
    """Examples made one at a time. They are all of one size, unless `padded_to` is given."""

    count: int
    example: Callable[[int], Example]
    padded_to: Widths | None = None
    distances: list[int] | None = None  # how far back each example's answer lies
    documents: Offsets | None = None
    spans: Offsets | None = None

    def __len__(self) -> int:
        return self.count

    @functools.cached_property
    def widths(self) -> Widths:
        return self.padded_to or self.example(0).widths

    def batch(self, first: int, rows: int) -> Batch:
        numbers = np.arange(first, first + rows)
        batch = collate([self.example(int(n) % self.count) for n in numbers], self.padded_to)
        return batch._replace(scored=batch.scored & (numbers < self.count)[:, None])

    def with_shuffled_sources(self) -> "LazyExamples":
        """Gives each example another's source. The result is empty if there is only one example."""

        def example(number: int) -> Example:
            other = self.example((number + self.count // 2) % self.count)
            return dataclasses.replace(self.example(number), source=other.source)

        return dataclasses.replace(self, count=self.count if self.count > 1 else 0, example=example)


@dataclasses.dataclass(frozen=True)
class WithBOS:
    """Any evaluator's examples, with the start token as the first input of each."""

    examples: Examples
    token: int

    def __getattr__(self, name: str) -> Any:
        """An evaluator's `metrics` may read whatever else it put on its own examples."""
        return getattr(self.examples, name)

    @property
    def widths(self) -> Widths:
        return self.examples.widths

    @property
    def documents(self) -> Offsets | None:
        return self.examples.documents

    @property
    def spans(self) -> Offsets | None:
        return self.examples.spans

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, first: int, rows: int) -> Batch:
        return self.examples.batch(first, rows).opened_by(self.token)


def with_start(examples: Examples, token: int | None) -> Examples:
    return examples if token is None else WithBOS(examples, token)


@dataclasses.dataclass(frozen=True)
class Series:
    """One protocol's examples at every length."""

    fingerprint: str
    at: Callable[[int], Examples]
    train_length: int  # along the axis that grows
    stride: int | None = None
    text: str = ""  # if documents are scored whole, their fingerprint under any tokenizer
    like: Callable[[int], Examples] | None = None  # stands in for a costly `at` in a dry run
