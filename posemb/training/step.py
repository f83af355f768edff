"""The optimiser, and one pure training step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from posemb.attention import device
from posemb.config.experiment import STEP_STREAM, seed_key
from posemb.config.settings import Train
from posemb.data.examples import Batch, Widths
from posemb.models.parameters import Parameters, parameters, rebuilder
from posemb.models.transformer import Transformer

CALL_FLOPS, MOST_STEPS_PER_CALL = 5e11, 10


class State(NamedTuple):
    step: Int[Array, ""]  # steps finished
    parameters: Parameters
    moments: dict[str, Parameters]  # Adam's "mu" and "nu"


class Stats(NamedTuple):
    nats: Float[Array, ""]
    targets: Int[Array, ""]
    gradient_norm: Float[Array, ""]  # before clipping
    learning_rate: Float[Array, ""]


Step = Callable[[State, Batch], tuple[State, Stats]]


def initial_state(model: Transformer) -> State:
    """Copies the weights, since a step consumes the state that it is given."""

    @jax.jit
    def start(values: Parameters) -> State:
        moments = {name: optax.tree.zeros_like(values) for name in ("mu", "nu")}
        return State(jnp.zeros((), jnp.int32), jax.tree.map(jnp.copy, values), moments)

    return start(parameters(model))


def schedule(train: Train) -> optax.Schedule:
    """The rate at step 1, 2, ...: at its peak when warm-up ends, at its floor on the last step."""
    floor = train.final_rate_fraction * train.learning_rate
    return optax.warmup_cosine_decay_schedule(
        0, train.learning_rate, train.warmup_steps, train.steps, floor
    )


def decayed(values: Parameters) -> Any:
    """True for the model's matrices; never for norms, biases or the position method."""

    def rule(path: tuple[Any, ...], value: Array) -> bool:
        return value.ndim > 1 and all(part.key != "position" for part in path)

    return jax.tree.map_with_path(rule, values)


def summed_gradients(
    rebuild: Callable[[Parameters], Transformer],
    values: Parameters,
    batch: Batch,
    key: PRNGKeyArray,
    micro_batches: int,
) -> tuple[Float[Array, ""], Parameters]:
    """The sum of the scored losses, and its gradient. Sums do not care how rows are grouped."""

    @jax.value_and_grad
    def nats(values: Parameters, batch: Batch) -> Float[Array, ""]:
        losses = rebuild(values).score(**batch.inputs, key=key).nats
        return jnp.where(batch.scored, losses, 0).sum()

    if micro_batches == 1:
        return nats(values, batch)
    parts = jax.tree.map(lambda x: x.reshape(micro_batches, -1, *x.shape[1:]), batch)
    zeros = (jnp.zeros(()), optax.tree.zeros_like(values))
    total, _ = jax.lax.scan(
        lambda total, part: (optax.tree.add(total, nats(values, part)), None), zeros, parts
    )
    return total


def make_step(model: Transformer, train: Train, seed: int) -> Step:
    rebuild, rate_at = rebuilder(model), schedule(train)

    def step(state: State, batch: Batch) -> tuple[State, Stats]:
        key = jax.random.fold_in(seed_key(seed, STEP_STREAM), state.step)
        nats, sums = summed_gradients(rebuild, state.parameters, batch, key, train.micro_batches)
        targets = jnp.sum(batch.scored)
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


def steps_per_call(model: Transformer, rows: int, widths: Widths) -> int:
    """A CPU takes several steps per call, if they are short enough to keep progress visible.

    It gets fresh scratch memory from the system on each call, and touching that for the first
    time takes a fifth of a small model's step. Accelerators keep their memory.
    """
    if device.platform() != "cpu":
        return 1
    flops = 3 * model.shape.flops_per_token(max(widths)) * rows * sum(widths)
    return min(max(int(CALL_FLOPS / flops), 1), MOST_STEPS_PER_CALL)


def repeated(step: Step) -> Any:
    """A jitted (state, stacked batches, count) -> (state, stacked stats).

    It takes the first `count` batches, and reuses the old state's memory.
    """

    def steps(state: State, batches: Batch, count: Int[Array, ""]) -> tuple[State, Stats]:
        def take(i: Int[Array, ""], carry: tuple[State, Stats]) -> tuple[State, Stats]:
            state, stats = step(carry[0], jax.tree.map(lambda x: x[i], batches))
            return state, jax.tree.map(lambda all_, one: all_.at[i].set(one), carry[1], stats)

        size = len(batches.tokens)
        zero = jnp.zeros(size)
        empty = Stats(zero, zero.astype(jnp.int32), zero, zero)
        return jax.lax.fori_loop(0, count if size > 1 else 1, take, (state, empty))

    return device.jit(steps, donate_argnums=0)
