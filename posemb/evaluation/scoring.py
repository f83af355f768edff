"""Runs a model over examples, and sums losses and counts in float64."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from posemb.attention import device
from posemb.data.examples import Batch
from posemb.evaluation.series import Examples
from posemb.evaluation.totals import Totals
from posemb.models.loss import Scored, chunk_tokens
from posemb.models.parameters import Parameters, rebuilder
from posemb.models.shape import Shape
from posemb.models.transformer import Transformer

CPU_BUDGET_MIB = 96  # larger batches fall out of the cache and run slower


class Sums(NamedTuple):
    by_example: Totals
    by_position: Totals


def batch_rows(shape: Shape, length: int, memory_mib: int | None) -> int:
    """How many windows fit the budget at once. One is always tried."""
    if memory_mib is None:
        limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        memory_mib = CPU_BUDGET_MIB if limit is None else limit // 4 >> 20
    scores = 3 * shape.heads * min(length, device.budget().dense_keys)
    per_row = length * (10 * shape.width + 2 * shape.feed_forward_width + scores)
    logits = 3 * chunk_tokens(shape.vocabulary) * shape.vocabulary
    return max(((memory_mib << 18) - logits) // per_row, 1)


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or "resource_exhausted" in text or "out of memory" in text


class Scorer:
    def __init__(self, model: Transformer, memory_mib: int | None) -> None:
        rebuild = rebuilder(model)
        self.score = device.jit(lambda values, batch: rebuild(values).score(**batch.inputs))
        self.shape, self.memory_mib = model.shape, memory_mib

    def __call__(
        self, values: Parameters, examples: Examples, done: Callable[[int], None] | None = None
    ) -> Sums:
        """Raises MemoryError if not even one example fits. `done` hears how many are finished."""
        rows = min(batch_rows(self.shape, sum(examples.widths), self.memory_mib), len(examples))
        while True:
            batches = -(-len(examples) // rows)
            try:
                return self._sum(values, examples, -(-len(examples) // batches), done)
            except (jax.errors.JaxRuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if rows == 1:
                    raise MemoryError(str(error)) from None
                rows //= 2

    def _sum(
        self, values: Parameters, examples: Examples, rows: int, done: Callable[[int], None] | None
    ) -> Sums:
        def start(first: int) -> tuple[Batch, Scored]:
            batch = examples.batch(first, rows)
            return batch, self.score(values, batch)

        by_example, by_position = [], np.zeros((3, 1))
        running = start(0)
        for end in range(rows, len(examples) + rows, rows):
            batch, scored = running
            nats, correct = scored.nats, scored.correct
            if end < len(examples):
                running = start(end)  # keeps the device busy while this batch is summed
            parts = np.where(batch.scored, np.array([nats, batch.scored, correct], np.float64), 0)
            by_example.append(parts.sum(2))
            by_position = by_position + parts.sum(1)
            if done:
                done(min(end, len(examples)))
        return Sums(Totals(*np.hstack(by_example))[: len(examples)], Totals(*by_position))
