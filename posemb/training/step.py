"""The optimiser, and one pure training step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from posemb.config.experiment import STEP_STREAM, seed_key
from posemb.config.settings import Train
from posemb.data.examples import Batch
from posemb.models.parameters import Parameters, parameters
from posemb.models.transformer import Transformer
from posemb.training.schedule import schedule

Rebuild = Callable[[Parameters], Transformer]


class State(NamedTuple):
    step: Int[Array, ""]  # steps finished
    parameters: Parameters
    moments: dict[str, Parameters]  # Adam's "mu" and "nu"


class Stats(NamedTuple):
    nats: Float[Array, ""]
    targets: Int[Array, ""]
    gradient_norm: Float[Array, ""]  # before clipping
    learning_rate: Float[Array, ""]


class Sums(NamedTuple):
    """Sums do not care how rows are grouped, into micro-batches or onto devices."""

    nats: Float[Array, ""]
    targets: Int[Array, ""]
    gradients: Parameters


Step = Callable[[State, Batch], tuple[State, Stats]]
Summing = Callable[[Parameters, Batch, PRNGKeyArray], Sums]


def initial_state(values: Parameters) -> State:
    moments = {name: optax.tree.zeros_like(values) for name in ("mu", "nu")}
    return State(jnp.zeros((), jnp.int32), values, moments)


def decayed(values: Parameters) -> Any:
    """True for the model's matrices; never for norms, biases or the position method."""

    def rule(path: tuple[Any, ...], value: Array) -> bool:
        return value.ndim > 1 and all(part.key not in ("position", "bias") for part in path)

    return jax.tree.map_with_path(rule, values)


def summed(
    rebuild: Rebuild,
    values: Parameters,
    batch: Batch,
    key: PRNGKeyArray,
    micro_batches: int = 1,
    first_row: int | Int[Array, ""] = 0,
) -> Sums:
    """Over these rows, which begin at `first_row` of the global batch."""

    def objective(values: Parameters, batch: Batch, rows: Array) -> tuple[Array, Array]:
        scored = rebuild(values).score(**batch.inputs, key=key, rows=rows)
        nats = jnp.where(batch.scored, scored.nats, 0).sum()
        if scored.penalty is None:
            return nats, nats
        return nats + (scored.penalty * batch.scored.sum(1)).sum(), nats

    def of(batch: Batch, rows: Array) -> Sums:
        gradients, nats = jax.grad(objective, has_aux=True)(values, batch, rows)
        return Sums(nats, jnp.sum(batch.scored), gradients)

    rows = first_row + jnp.arange(len(batch.tokens))
    if micro_batches == 1:
        return of(batch, rows)
    parts = jax.tree.map(lambda x: x.reshape(micro_batches, -1, *x.shape[1:]), (batch, rows))
    zeros = Sums(jnp.zeros(()), jnp.zeros((), jnp.int32), optax.tree.zeros_like(values))
    total, _ = jax.lax.scan(
        lambda total, part: (optax.tree.add(total, of(*part)), None), zeros, parts
    )
    return total


def make_step(rebuild: Rebuild, train: Train, seed: int, summing: Summing) -> Step:
    """`summing` covers the global batch, however that is spread over devices."""
    rate_at = schedule(train)

    def step(state: State, batch: Batch) -> tuple[State, Stats]:
        key = jax.random.fold_in(seed_key(seed, STEP_STREAM), state.step)
        nats, targets, sums = summing(state.parameters, batch, key)
        gradients = optax.tree.scale(1 / jnp.maximum(targets, 1), sums)
        rate = rate_at(state.step + 1)
        # Only the moments are kept between steps, so checkpoints do not depend on optax's layout.
        memory = optax.ScaleByAdamState(count=state.step, **state.moments)
        clipped, _ = optax.clip_by_global_norm(train.clip_norm).update(
            gradients, optax.EmptyState()
        )
        direction, memory = optax.scale_by_adam(train.beta1, train.beta2).update(clipped, memory)
        finish = optax.chain(
            optax.add_decayed_weights(train.weight_decay, decayed), optax.scale(-rate)
        )
        updates, _ = finish.update(direction, finish.init(state.parameters), state.parameters)
        updated = rebuild(optax.apply_updates(state.parameters, updates))
        updated.constrain()
        moments = {"mu": memory.mu, "nu": memory.nu}
        stats = Stats(nats, targets, optax.tree.norm(gradients), rate)
        return State(state.step + 1, parameters(updated), moments), stats

    return step
