"""Attention written out pair by pair, sharing no code with the package."""

import jax
import jax.numpy as jnp
import numpy as np


def indices(row):
    return np.array([np.sum(row[:i] == row[i]) for i in range(len(row))])


def allowed(segments, mask):
    """[batch, query, key], from the definition of each rule."""
    rows = []
    for row in np.asarray(segments):
        i, j = indices(row)[:, None], indices(row)[None, :]
        sees = (row[:, None] == row[None, :]) & (row[:, None] != 0)
        sink = j < (mask.sinks or 0)
        if mask.causal:
            sees &= j <= i
        if mask.window:
            sees &= sink | (abs(i - j) < mask.window)
        if mask.block:
            sees &= sink | (abs(i // mask.block - j // mask.block) <= 1)
        rows.append(sees)
    return np.stack(rows)


def dense(q, k, v, sees, scale, bias=0.0):
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    shared = np.arange(q.shape[2]) // (q.shape[2] // k.shape[2])
    logits = jnp.einsum("bihd,bjhd->bhij", q, k[:, :, shared], precision="highest") * scale + bias
    weights = jax.nn.softmax(jnp.where(sees[:, None], logits, -1e30)) * sees[:, None]
    return jnp.einsum("bhij,bjhd->bihd", weights, v[:, :, shared], precision="highest")


def with_gradients(function, *inputs):
    def run(*inputs):
        out, pull_back = jax.vjp(lambda *x: function(*x).astype(jnp.float32), *inputs)
        return out, pull_back(jnp.cos(jnp.arange(out.size, dtype=jnp.float32)).reshape(out.shape))

    return jax.tree.map(lambda x: np.asarray(x, np.float32), jax.jit(run)(*inputs))


def random_segments(random, batch, length):
    """Documents of random lengths, with padding anywhere between them."""
    opens = random.random((batch, length)) < 3 / length
    ids = np.cumsum(opens, 1) + 1
    return ids * (random.random((batch, length + 2)) > 0.2)[np.arange(batch)[:, None], ids]
