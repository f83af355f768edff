"""Runs a model over examples, and sums losses and counts in float64."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from posemb.attention import backends, device
from posemb.data.examples import Batch
from posemb.errors import OutOfMemoryError, needing_memory
from posemb.evaluation.examples import Examples, Scores, batches_of
from posemb.evaluation.totals import Totals
from posemb.models.config import ModelConfig
from posemb.models.loss import chunk_tokens
from posemb.models.parameters import Parameters, parameters, rebuilder
from posemb.models.transformer import Transformer
from posemb.system import console, mesh

CPU_BUDGET_MIB = 96  # larger batches fall out of the cache and run slower

Done = Callable[[int], None] | None  # is called with the number of examples done


class Sums(NamedTuple):
    by_example: Totals
    by_position: Totals
    scores: Scores | None = None  # if they were asked for
    attention: str = ""  # the backends, in words


@contextlib.contextmanager
def progress_bar(title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Shows progress. Call the function that it yields with the number done so far."""
    began = time.perf_counter()
    with console.Progress(title, total, transient=True) as bar:
        yield lambda count: bar.update(count, unit, count / (time.perf_counter() - began))


def batch_rows(model_config: ModelConfig, length: int, memory_mib: int | None) -> int:
    """How many windows fit the memory budget at once, and at least one."""
    if memory_mib is None:
        limit = mesh.accelerator_bytes()
        memory_mib = CPU_BUDGET_MIB if limit is None else limit // 4 >> 20
    scores = 3 * model_config.heads * min(length, device.budget().dense_keys)
    hidden = (3 if model_config.gated else 2) * model_config.feed_forward_width
    hidden *= model_config.active_experts if model_config.experts else 1
    per_row = length * (10 * model_config.width + hidden + scores)
    logits = 3 * chunk_tokens(model_config.vocabulary) * model_config.vocabulary
    return max(((memory_mib << 18) - logits) // per_row, 1)


def _widths(batch: Batch) -> object:
    return tuple(None if x is None else x.shape[1:] for x in batch)


class Scorer:
    """Scores examples on all devices. Each host builds its own rows, and gets all the sums."""

    def __init__(self, model: Transformer, memory_mib: int | None, split: bool = False) -> None:
        """`split` says that the weights are sharded over devices."""
        rebuild, self.config, self.memory_mib = rebuilder(model), model.config, memory_mib
        specs, self.shards = (
            mesh.weight_specs(parameters(model), split),
            model.config.sequence_shards,
        )
        self.groups = mesh.groups(self.shards)
        self._attention: dict[object, str] = {}  # noted once for each shape, as it is traced

        def score(values: Parameters, batch: Batch) -> Float[Array, "batch 3 last"]:
            """For each target: its nats, whether it is scored, and whether it is correct."""
            with backends.recording() as used:
                whole = rebuild(mesh.gathered(values, specs))
                scored = whole.score(**batch.inputs, shards=self.shards)
            self._attention[_widths(batch)] = backends.in_words(used)
            parts = jnp.stack([scored.nats, batch.scored, scored.correct], 1)
            return jnp.where(batch.scored[:, None], parts, 0)

        spread = mesh.per_device(score, (specs, mesh.BY_ROWS), mesh.BY_ROWS)

        def once_each(values: Parameters, batch: Batch) -> Float[Array, "batch 3 last"]:
            parts = spread(values, batch)
            by_device = parts.reshape(self.groups, self.shards, -1, *parts.shape[1:])
            return by_device[:, 0].reshape(-1, *parts.shape[1:])

        self.score = device.jit(
            spread if self.shards == 1 else once_each, out_shardings=mesh.on_mesh(mesh.WHOLE)
        )

    def __call__(
        self,
        values: Parameters,
        examples: Examples,
        done: Done = None,
        keep_tokens: bool = False,
    ) -> Sums:
        """Raises OutOfMemoryError if not even one example fits."""
        for rows in self.rows_to_try(examples):
            try:
                with needing_memory("Scoring", "Use shorter windows, or a smaller model."):
                    return self._sum(values, examples, rows * self.groups, done, keep_tokens)
            except OutOfMemoryError:
                if rows == 1:
                    raise
        raise AssertionError("The last try is always one row.")

    def rows_to_try(self, examples: Examples) -> Iterator[int]:
        """Yields batch sizes per device: the most that the budget allows, then halves of it."""
        each = -(-len(examples) // self.groups)
        tokens = -(-sum(examples.widths) // self.shards)
        rows = min(batch_rows(self.config, tokens, self.memory_mib), each)
        while rows:
            batches = -(-each // rows)
            yield -(-each // batches)
            rows //= 2

    def placed(self, examples: Examples, first: int, rows: int) -> Batch:
        def batch_of(some: slice) -> Batch:
            return examples.batch(first + some.start, some.stop - some.start)

        return mesh.place_rows(mesh.own_rows(batch_of, rows, self.shards))

    def _sum(
        self,
        values: Parameters,
        examples: Examples,
        rows: int,
        done: Done,
        keep_tokens: bool,
    ) -> Sums:
        def start(first: int) -> Array:
            return self.score(values, self.placed(examples, first, rows))

        def results() -> Iterator[Array]:
            running = start(0)
            for first in range(rows, len(examples), rows):
                result, running = running, start(first)  # keeps the device busy meanwhile
                yield result
            yield running

        sums = summed(results(), examples, done, keep_tokens)
        return sums._replace(attention=self._attention[_widths(examples.batch(0, 1))])


def summed(
    results: Iterable[Float[Array | np.ndarray, "batch 3 last"]],
    examples: Examples,
    done: Done,
    keep_tokens: bool,
) -> Sums:
    """Sums batches of (loss, is scored, is correct) by example and by position."""
    by_example, kept, by_position, count = [], [], np.zeros((3, 1)), 0
    for result in results:
        parts = np.asarray(result).astype(np.float64)[: len(examples) - count]
        by_example.append(parts.sum(2))
        by_position, count = by_position + parts.sum(0), count + len(parts)
        if keep_tokens:
            kept.append((parts[:, 0].copy(), parts[:, 2] > 0, parts[:, 1] > 0))
        if done:
            done(count)
    scores = None
    if keep_tokens:
        loss, correct, mask = map(np.concatenate, zip(*kept, strict=True))
        targets = np.concatenate([batch.targets for batch in batches_of(examples)])
        scores = Scores(loss, correct, mask, targets * mask)
    return Sums(Totals(*np.vstack(by_example).T), Totals(*by_position), scores)
