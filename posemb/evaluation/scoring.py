"""Runs a model over examples, and sums losses and counts in float64."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from posemb import hosts, mesh
from posemb.attention import backends, device
from posemb.data.examples import Batch
from posemb.errors import OutOfMemoryError, needing_memory
from posemb.evaluation.series import Examples
from posemb.evaluation.totals import Totals
from posemb.models.loss import chunk_tokens
from posemb.models.parameters import Parameters, parameters, rebuilder
from posemb.models.shape import Shape
from posemb.models.transformer import Transformer

CPU_BUDGET_MIB = 96  # larger batches fall out of the cache and run slower

Marks = Bool[np.ndarray, "examples last"]


class Sums(NamedTuple):
    by_example: Totals
    by_position: Totals
    marked: Totals | None = None  # by example, of the marked targets alone
    attention: str = ""  # the backends, in words


def batch_rows(shape: Shape, length: int, memory_mib: int | None) -> int:
    """How many windows fit the budget at once. One is always tried."""
    if memory_mib is None:
        limit = mesh.accelerator_bytes()
        memory_mib = CPU_BUDGET_MIB if limit is None else limit // 4 >> 20
    scores = 3 * shape.heads * min(length, device.budget().dense_keys)
    hidden = (3 if shape.gated else 2) * shape.feed_forward_width
    hidden *= shape.active_experts if shape.experts else 1
    per_row = length * (10 * shape.width + hidden + scores)
    logits = 3 * chunk_tokens(shape.vocabulary) * shape.vocabulary
    return max(((memory_mib << 18) - logits) // per_row, 1)


def _widths(batch: Batch) -> object:
    return tuple(None if x is None else x.shape[1:] for x in batch)


class Scorer:
    """Each host makes only its own rows of a batch, and every host gets all the sums."""

    def __init__(self, model: Transformer, memory_mib: int | None, split: bool = False) -> None:
        """`split` says that the weights lie in parts on the mesh."""
        rebuild, self.shape, self.memory_mib = rebuilder(model), model.shape, memory_mib
        specs = mesh.weight_specs(parameters(model), split)
        self._attention: dict[object, str] = {}  # noted once for each shape, as it is traced

        def score(values: Parameters, batch: Batch) -> Float[Array, "batch 3 last"]:
            """For each target: its nats, whether it is scored, and whether it is correct."""
            with backends.recording() as used:
                scored = rebuild(mesh.gathered(values, specs)).score(**batch.inputs)
            self._attention[_widths(batch)] = backends.in_words(used)
            parts = jnp.stack([scored.nats, batch.scored, scored.correct], 1)
            return jnp.where(batch.scored[:, None], parts, 0)

        spread = mesh.per_device(score, (specs, mesh.BY_ROWS), mesh.BY_ROWS)
        self.score = device.jit(spread, out_shardings=mesh.on_mesh(mesh.WHOLE))

    def __call__(
        self,
        values: Parameters,
        examples: Examples,
        done: Callable[[int], None] | None = None,
        marks: Marks | None = None,
    ) -> Sums:
        """Raises OutOfMemoryError if not even one example fits. `done` hears how many are done."""
        for rows in self.rows_to_try(examples):
            try:
                with needing_memory("Scoring", "Use shorter windows, or a smaller model."):
                    return self._sum(values, examples, rows * mesh.mesh().size, done, marks)
            except OutOfMemoryError:
                if rows == 1:
                    raise
        raise AssertionError("The last try is always one row.")

    def rows_to_try(self, examples: Examples) -> Iterator[int]:
        """For each device: what the budget allows, then fewer and fewer, in batches of one size."""
        each = -(-len(examples) // mesh.mesh().size)
        rows = min(batch_rows(self.shape, sum(examples.widths), self.memory_mib), each)
        while rows:
            batches = -(-each // rows)
            yield -(-each // batches)
            rows //= 2

    def _sum(
        self,
        values: Parameters,
        examples: Examples,
        rows: int,
        done: Callable[[int], None] | None,
        marks: Marks | None,
    ) -> Sums:
        mine = hosts.share(rows)

        def start(first: int) -> Array:
            batch = examples.batch(first + mine.start, mine.stop - mine.start)
            return self.score(values, mesh.place_rows(batch))

        by_example, marked, by_position = [], [], np.zeros((3, 1))
        running = start(0)
        for end in range(rows, len(examples) + rows, rows):
            result = running
            if end < len(examples):
                running = start(end)  # keeps the device busy while this batch is summed
            parts = np.asarray(result).astype(np.float64)[: len(examples) - (end - rows)]
            by_example.append(parts.sum(2))
            if marks is not None:
                marked.append(np.where(marks[end - rows : end, None], parts, 0).sum(2))
            by_position = by_position + parts.sum(0)
            if done:
                done(min(end, len(examples)))
        return Sums(
            Totals(*np.vstack(by_example).T),
            Totals(*by_position),
            Totals(*np.vstack(marked).T) if marked else None,
            self._attention[_widths(examples.batch(0, 1))],
        )
