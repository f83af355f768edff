"""PaTH's two blocked forms against its reflections, applied one at a time in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posemb
from posemb.attention.dispatch import attend_sides, encoded_sides
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask
from posemb.attention.softmax import Softmax
from posemb.attention.tile_schedule import Tiling
from tests.helpers import backend_of, close, make, normal, perturbed, softmax

METHOD = perturbed(make("path", 2, kv_heads=1))


def attended(q, k, v, w, strength, mask, backend, sink=None):
    """With these reflections in place of the method's own."""
    layout, x = lay_out(METHOD, mask, (1, len(q))), jnp.zeros((1, len(q), 16))
    sinks = Softmax(sink=None if sink is None else jnp.tile(sink, (1, len(q), 1)))
    sides = encoded_sides(
        METHOD, *(jnp.asarray(y[None]) for y in (q, k, v)), x, layout, None, sinks
    )[:2]
    extras = jnp.asarray(w[None]), jnp.asarray(strength[None])
    sides = (side._replace(extras=extras) for side in sides)
    return attend_sides(METHOD, *sides, layout, backend=backend)[0]


def looped(i, q, k, v, w, strength, window=None, sinks=0):
    start, query, logits = max(i + 1 - (window or i + 1), 0), np.float64(q[i]), {}
    start *= start > sinks
    for j in range(i, start - 1, -1):
        logits[j] = query @ k[j, 0]
        query = query - strength[j] * np.outer(query @ w[j, 0], w[j, 0])
    logits |= {j: query @ k[j, 0] for j in range(min(sinks, start))}
    return softmax(np.array([*logits.values()]).T / 8**0.5) @ v[[*logits], 0]


def inputs(length, spread=1.0):
    k, v, w = normal(3, length, 1, 8)
    w = w[0] + spread * w
    strength = 1 + np.tanh(normal(length, 1) + 2 / spread)
    return normal(length, 2, 8), k, v, w / np.linalg.norm(w, axis=-1, keepdims=True), strength


@pytest.mark.parametrize(
    ("backend", "window", "sinks"), [(Tiling(16), None, 0), (Tiling(16), 20, 0), (35, 9, 3)]
)
def test_the_blocks_compose_the_reflections(backend, window, sinks):
    given, mask = inputs(70), Mask(True, window, sinks=sinks or None)
    expected = [looped(i, *given, window, sinks) for i in range(70)]
    close(jax.jit(lambda: attended(*given, mask, backend))(), np.array(expected))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tiles", "strips"])
def test_4096_nearly_parallel_and_nearly_whole_reflections_stay_accurate(backend):
    given = inputs(4096, spread=0.1)
    found = jax.jit(lambda: attended(*given, Mask(True), backend))()
    close(found[-1], looped(4095, *given), 1e-4)


@pytest.mark.slow
def test_tiles_give_the_gradients_of_dense_attention_with_a_window_and_a_learned_sink():
    def gradients(backend):
        def total(given, sink):
            return (attended(*given, Mask(True, 20), backend, sink) * normal(45, 2, 8)).sum()

        return jax.jit(jax.value_and_grad(total, (0, 1)))(inputs(45), jnp.array([2.0, -1.0]))

    close(gradients(Tiling(8)), gradients("dense"), 1e-4)


def test_what_tiles_cannot_do_goes_to_strips():
    class Biased(posemb.methods.PaTH):
        def bias(self, distance, layer):
            return super().bias(distance, layer)

    assert backend_of(METHOD) == backend_of(make("logn", inner="path")) == "tiles"
    assert backend_of(METHOD, mask=Mask(True, 8, sinks=2)) == backend_of(make(Biased)) == "strips"
