"""Runs a model over windows, and sums losses and counts in float64."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from posemb.attention import device
from posemb.data.batches import Batch
from posemb.evaluation.protocols import Windows
from posemb.models.loss import chunk_tokens
from posemb.models.parameters import Parameters, rebuilder
from posemb.models.shape import Shape
from posemb.models.transformer import Transformer

CPU_BUDGET_MIB = 96  # larger batches fall out of the cache and run slower


@dataclasses.dataclass(frozen=True)
class Totals:
    """Summed over windows, for each scored position of a window."""

    nats: Float[np.ndarray, " last"]
    counts: Int[np.ndarray, " last"]

    @property
    def loss(self) -> float:
        return float(self.nats.sum() / self.counts.sum())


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

        def losses(values: Parameters, batch: Batch) -> Float[Array, "batch last"]:
            return rebuild(values).losses(batch.tokens, batch.targets, length=batch.length)

        self.losses = device.jit(losses)
        self.shape, self.memory_mib = model.shape, memory_mib

    def __call__(
        self, values: Parameters, windows: Windows, done: Callable[[int], None] | None = None
    ) -> Totals:
        """Raises MemoryError if not even one window fits. `done` hears the windows finished."""
        rows = min(batch_rows(self.shape, windows.length, self.memory_mib), len(windows))
        while True:
            batches = -(-len(windows) // rows)
            try:
                return self._score(values, windows, -(-len(windows) // batches), done)
            except (jax.errors.JaxRuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if rows == 1:
                    raise MemoryError(str(error)) from None
                rows //= 2

    def _score(
        self, values: Parameters, windows: Windows, rows: int, done: Callable[[int], None] | None
    ) -> Totals:
        def start(first: int) -> tuple[Batch, Array]:
            batch = windows.batch(first, rows)
            return batch, self.losses(values, batch)

        nats, counts = np.zeros(windows.last), np.zeros(windows.last, int)
        running = start(0)
        for end in range(rows, len(windows) + rows, rows):
            batch, losses = running
            if end < len(windows):
                running = start(end)  # keeps the device busy while this batch is summed
            nats += np.where(batch.scored, np.asarray(losses, np.float64), 0).sum(0)
            counts += np.sum(batch.scored, 0)
            if done:
                done(min(end, len(windows)))
        return Totals(nats, counts)
