"""One pure training step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from posemb.config.resolve import STEP_STREAM, seed_key
from posemb.data.examples import Batch
from posemb.models.parameters import Parameters, parameters
from posemb.models.transformer import Transformer
from posemb.training.optimizer import Optimizer

Rebuild = Callable[[Parameters], Transformer]
AuxSums = dict[str, Float[Array, ""]]  # sums of each row's mean times its number of targets


class State(NamedTuple):
    step: Int[Array, ""]  # steps finished
    parameters: Parameters
    moments: Any  # the optimiser's state


class Stats(NamedTuple):
    loss_sum: Float[Array, ""]
    targets: Int[Array, ""]
    gradient_norm: Float[Array, ""]  # before clipping
    learning_rate: Float[Array, ""]
    aux: AuxSums


class Sums(NamedTuple):
    """Sums over rows, which do not depend on how micro-batches or devices divide the rows."""

    loss_sum: Float[Array, ""]
    targets: Int[Array, ""]
    gradients: Parameters
    aux: AuxSums


Step = Callable[[State, Batch], tuple[State, Stats]]
Summing = Callable[[Parameters, Batch, PRNGKeyArray], Sums]


def summed(
    rebuild: Rebuild,
    values: Parameters,
    batch: Batch,
    key: PRNGKeyArray,
    micro_batches: int = 1,
    first_row: int | Int[Array, ""] = 0,
    shards: int = 1,
) -> Sums:
    """Sums the loss and gradient over `batch`, which starts at `first_row` of the global batch."""

    def objective(values: Parameters, batch: Batch, rows: Array) -> tuple[Array, Any]:
        scored = rebuild(values).score(**batch.inputs, key=key, rows=rows, shards=shards)
        loss_sum = jnp.where(batch.scored, scored.nats, 0).sum()
        penalty, aux = jax.tree.map(
            lambda means: (means * batch.scored.sum(1)).sum(), (scored.penalty, scored.aux or {})
        )
        return loss_sum if penalty is None else loss_sum + penalty, (loss_sum, aux)

    def of(batch: Batch, rows: Array) -> Sums:
        gradients, (loss_sum, aux) = jax.grad(objective, has_aux=True)(values, batch, rows)
        return Sums(loss_sum, jnp.sum(batch.scored), gradients, aux)

    rows = first_row + jnp.arange(len(batch.tokens))
    if micro_batches == 1:
        return of(batch, rows)
    parts = jax.tree.map(lambda x: x.reshape(micro_batches, -1, *x.shape[1:]), (batch, rows))

    def add(gradients: Parameters, part: tuple[Batch, Array]) -> tuple[Parameters, Sums]:
        sums = of(*part)
        return optax.tree.add(gradients, sums.gradients), sums._replace(gradients={})

    gradients, each = jax.lax.scan(add, optax.tree.zeros_like(values), parts)
    return jax.tree.map(jnp.sum, each)._replace(gradients=gradients)


def make_step(rebuild: Rebuild, optimizer: Optimizer, seed: int, summing: Summing) -> Step:
    """Builds the step. `summing` must sum over the global batch, on however many devices."""

    def step(state: State, batch: Batch) -> tuple[State, Stats]:
        key = jax.random.fold_in(seed_key(seed, STEP_STREAM), state.step)
        loss_sum, targets, sums, aux = summing(state.parameters, batch, key)
        gradients = optax.tree.scale(1 / jnp.maximum(targets, 1), sums)
        updates, moments = optimizer.update(gradients, state.moments, state.parameters, state.step)
        updated = rebuild(optax.apply_updates(state.parameters, updates))
        updated.constrain()
        stats = Stats(
            loss_sum, targets, optax.tree.norm(gradients), optimizer.rate(state.step), aux
        )
        return State(state.step + 1, parameters(updated), moments), stats

    return step
