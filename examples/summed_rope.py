"""A method with state along the sequence, a logged gate and an auxiliary loss.

    posemb methods --check examples/summed_rope.py:SummedRoPE
    posemb train --workdir runs/summed \
        --config.model.position_embedding_type=examples/summed_rope.py:SummedRoPE

metrics.jsonl then has `aux/gate` and `aux/loss` beside the loss.
"""

import jax
import jax.numpy as jnp
from flax import nnx

import posemb


class SummedRoPE(posemb.Position):
    """RoPE in which each token chooses how far it moves the position, after a key convolution."""

    shift_invariant = True
    reads_positions = False

    def __init__(self, dims, rngs, base: float = 10_000.0, penalty: float = 0.01):
        super().__init__(dims, rngs)
        self.base, self.penalty = base, penalty
        self.step = nnx.Param(jnp.zeros((dims.layers, dims.width)))
        self.gain = nnx.Param(jnp.zeros((dims.layers, dims.kv_heads, 1)))

    def gate(self, x, at):
        """From 0 to 2 for each token. It starts at 1, where the angles are RoPE's."""
        return 2 * jax.nn.sigmoid(x.astype(jnp.float32) @ self.step[at.layer])

    def mix_tokens(self, q, k, v, x, at, state):
        last_key, last_position = state or (None, None)
        previous, last_key = posemb.shift(k, at, last_key)
        position, last_position = posemb.cumsum(self.gate(x, at), at, last_position)
        k = k + self.gain[at.layer] * previous
        return self.rotate(q, position), self.rotate(k, position), v, (last_key, last_position)

    def aux_outputs(self, q, k, x, at):
        gate = self.gate(x, at)
        return {"gate": gate, "loss": self.penalty * (gate - 1) ** 2}

    def rotate(self, x, position):
        pairs = x.shape[-1] // 2
        angle = position[:, :, None, None] * self.base ** (-jnp.arange(pairs) / pairs)
        first, second = jnp.split(x, 2, axis=-1)
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
