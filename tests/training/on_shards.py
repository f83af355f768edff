"""Prints, as JSON, how far split rows are from whole ones. It needs four devices."""

import json
import sys

import jax
import numpy as np

from posemb.config.resolve import resolve
from posemb.models.parameters import parameters, rebuilder
from posemb.system import mesh
from tests.helpers import METHOD, SMALL, method_config

# Packed, padded, and of a length that four does not divide. 300 is long enough for tiles.
CASES = {
    "rope with two heads of keys": {"model.kv_heads": 2, "model.kv_shift": "keys_and_values"},
    "yarn under a window": {METHOD: "yarn", "model.window": 9, "model.sinks": 2},
    "a learned bias": {METHOD: "kerple", "model.learned_sinks": True, "model.remat": True},
    "a learned bias on tiles": {METHOD: "relative", "length": 301},
    "fox on tiles": {METHOD: "fox", "length": 301},
    "heads that four does not divide": {METHOD: "alibi", "model.heads": 2},
    "a score hook": {METHOD: "rerope"},
    "absolute positions": {METHOD: "sinusoidal"},
}


def error(length=30, **changes):
    config = SMALL | {"model.heads": 4, "model.layers": 2, "train.length": 16} | changes
    model, random = resolve(config).build(), np.random.default_rng(0)
    values = jax.tree.map(
        lambda x: x + random.normal(0, 0.1, x.shape).astype(x.dtype), parameters(model)
    )
    tokens = random.integers(256, size=(2, length))
    segments = np.array([[1] * 8 + [2] * (length - 11) + [0] * 3, [1] * length])
    scored = segments[:, 3:] > 0

    def loss_and_gradients(values, shards):
        def loss(values):
            nats = (
                rebuilder(model)(values)
                .score(tokens, tokens[:, :-3], segments=segments, shards=shards)
                .nats
            )
            return (nats * scored).mean(), nats * scored

        return jax.grad(loss, has_aux=True)(values)

    def split(values):
        return jax.lax.pmean(loss_and_gradients(values, 4), mesh.AXIS)

    whole = jax.jit(loss_and_gradients, static_argnums=1)(values, 1)
    ours = jax.jit(mesh.per_device(split, mesh.WHOLE, mesh.WHOLE))(values)
    return max(jax.tree.leaves(jax.tree.map(lambda a, b: float(abs(a - b).max()), ours, whole)))


if __name__ == "__main__":
    cases = {name: method_config(name, 2) for name in sys.argv[1:]} or CASES
    print(json.dumps({name: error(**changes) for name, changes in cases.items()}))
