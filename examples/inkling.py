"""Inkling's relative bias: each query mixes a few learned profiles over distance."""

import jax.numpy as jnp
from flax import nnx

import posemb


class Inkling(posemb.Position):
    pairwise = True  # each logit depends on one query and one key
    bidirectional = False
    shift_invariant = True

    def __init__(self, dims, rngs, profiles: int = 16, extent: int | None = None):
        super().__init__(dims, rngs)
        self.extent = dims.train_length // 2 if extent is None else extent
        normal = nnx.initializers.normal(0.02)
        size = (dims.layers, dims.width, dims.heads, profiles)
        self.projection = nnx.Param(normal(rngs.params(), size))
        self.table = nnx.Param(normal(rngs.params(), (dims.layers, self.extent, profiles)))

    def encode(self, q, k, x, at):
        return q, k, jnp.einsum("btw,whp->bthp", x, self.projection[at.layer])

    def score(self, strip):
        bias = strip.by_distance(strip.q_extras, self.table[strip.q_at.layer])
        return super().score(strip) + bias
