"""Tests a mixer for the faults that training would hide: leaks, and a state that is not carried."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from posemb.attention.device import true_precision
from posemb.attention.hooks import take
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask
from posemb.mixers import Mixer
from posemb.models.block import mixed
from posemb.models.parameters import Parameters, parameters, rebuilder
from posemb.position import At, Hidden, Position

LENGTH, PADDING, EARLIER = 69, 3, 7  # tokens of the probe, and of what precedes it in a packed row
TOLERANCE = 1e-3
PROBLEMS = {
    "future": "lets a token see later ones, which makes its loss too low",
    "packed": "lets padding or an earlier document reach a token. Restart where `at.index` is 0",
    "cached": "gives other results in cached decoding than in one full pass. Keep all that later "
    "tokens need in its state",
}


class Gaps(NamedTuple):
    """Largest differences in the output, as a share of its size. `PROBLEMS` explains them."""

    future: float
    packed: float
    cached: float


def awakened(mixer: Mixer) -> Parameters:
    """The parameters, with none at zero, where it would switch off what it multiplies."""
    random = np.random.default_rng(0)
    return jax.tree.map(
        lambda x: jnp.where(x == 0, random.normal(0, 0.1, x.shape), x).astype(jnp.float32),
        parameters(mixer),
    )


def places(mixer: Mixer, x: Hidden, segments: np.ndarray | None = None) -> At:
    return lay_out(Position(mixer.dims, nnx.Rngs()), Mask(causal=True), x.shape, segments).at


def gaps(mixer: Mixer) -> Gaps:
    rebuild, before, half = rebuilder(mixer), PADDING + EARLIER, LENGTH // 2
    row = np.random.default_rng(0).normal(size=(2, before + LENGTH, mixer.dims.width))
    row[1, before : before + half] = row[0, before : before + half]
    segments = np.tile([0] * PADDING + [1] * EARLIER + [2] * LENGTH, (2, 1))

    def measure(values: Parameters, row: Hidden) -> list[Array]:
        probed, x = rebuild(values), row[:, before:]
        at = places(probed, x)
        whole, _ = mixed(probed, x, at, None)
        packed, _ = mixed(probed, row, places(probed, row, segments), None)

        def step(state: Any, slot: Array) -> tuple[Any, Array]:
            out, state = mixed(probed, take(x, slot, 1), take(at, slot, 1), state)
            return state, out[:, 0]

        _, state = mixed(probed, x[:, :half], take(at, 0, half), None)
        _, later = jax.lax.scan(step, state, jnp.arange(half, LENGTH))
        differences = (
            whole[0, :half] - whole[1, :half],
            packed[:, before:] - whole,
            later.swapaxes(0, 1) - whole[:, half:],
        )
        return [jnp.abs(difference).max() / jnp.abs(whole).max() for difference in differences]

    with true_precision(jnp.float32):
        return Gaps(*map(float, jax.jit(measure)(awakened(mixer), row.astype(np.float32))))


def problem_of(mixer: Mixer) -> str | None:
    """Says what is wrong with the mixer, if anything is."""
    measured, name = gaps(mixer)._asdict(), type(mixer).__name__
    if np.isnan(list(measured.values())).any():
        return f"{name} gives outputs that are all zero, or not finite"
    return next((f"{name} {PROBLEMS[k]}" for k, gap in measured.items() if gap > TOLERANCE), None)
