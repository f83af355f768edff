"""PaTH: each token between a key and the query applies a learned reflection to the query.

Paper: Yang et al. 2025, arXiv 2505.16381

Each token t defines a Householder-like matrix H_t from the attention layer's input x:

    logit = q_i H_i H_(i-1) ... H_(j+1) k_j / sqrt(d)
    H_t = I - b_t w_t w_t^T
    b_t = 2 sigmoid(affine(x_t))

To get w, x goes through a projection of rank `rank`, a causal convolution over `convolution_width`
tokens and a SiLU, and is then scaled to unit length. Each layer and key head has its own weights,
initialised from N(0, 0.02^2).

Under a window with sinks, a sink that lies outside the window is treated as if it stood just before
it. The forget gate of PaTH-FoX is not part of this method.

Checked against: flash-linear-attention; a float64 loop
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from posemb.methods._inputs import Affine, Convolved, required
from posemb.position import (
    At,
    Dims,
    Encoded,
    Extras,
    Hidden,
    Keys,
    Mixed,
    Position,
    Queries,
    Reflections,
    Scores,
    State,
    Strip,
    Values,
    per_query_head,
)
from posemb.sequence import unit, unit_lower_inverse

BLOCK = 32  # keys whose reflections are composed at once


class PaTH(Position):
    bidirectional = False
    causal_reason = "its reflections lead from the query backwards"
    shift_invariant = True
    reads_positions = False

    def __init__(
        self, dims: Dims, rngs: nnx.Rngs, rank: int = 32, convolution_width: int = 3
    ) -> None:
        super().__init__(dims, rngs)
        channels = dims.kv_heads * dims.head_width
        self.direction = Convolved(dims, channels, rank, convolution_width, rngs)
        self.reflection = Affine(dims, dims.kv_heads, rngs)

    def mix_tokens(
        self, q: Queries, k: Keys, v: Values, x: Hidden | None, at: At, state: State
    ) -> Mixed:
        w, state = self.direction(required(x, "path"), at, state)
        return q, jnp.concatenate([k, jax.nn.silu(w).reshape(k.shape)], -1), v, state

    def encode(self, q: Queries, k: Keys, x: Hidden | None, at: At) -> Encoded:
        k, w = jnp.split(k, 2, -1)
        return q, k, (unit(w), 2 * jax.nn.sigmoid(self.reflection(required(x, "path"), at)))

    def score(self, strip: Strip) -> Scores:
        (batch, queries, heads, _), keys = strip.q.shape, strip.k.shape[1]
        between = strip.q_at.index[:, None, :, None] - strip.k_at.index[:, None, None]
        seen_from_here = jax.lax.cumsum(strip.mask.astype(jnp.int32), 3, reverse=True)
        unbroken = strip.mask & (seen_from_here == between + 1)
        w, strength = strip.extras
        # Hidden slots must not reflect: a cache may have empty ones between consecutive keys.
        scaled = w * (strength * strip.mask.any(2).mT)[..., None]

        def cut(y: Array) -> Array:
            y = jnp.pad(y, ((0, 0), (0, -keys % BLOCK), (0, 0), (0, 0)))
            return y.reshape(len(y), -1, BLOCK, *y.shape[2:]).transpose(1, 0, 3, 2, 4)

        def cross(q: Array, block: tuple[Array, ...]) -> tuple[Array, Array]:
            k, w, scaled, inverse, passes = block
            # How much of each w is subtracted from the query, after the later tokens' reflections.
            shed = passes * (passes * (q @ w.mT) @ inverse)
            return q - shed @ scaled, q @ k.mT - shed @ jnp.tril(scaled @ k.mT, -1)

        with jax.default_matmul_precision("highest"):
            k, w, scaled = (cut(per_query_head(y, heads)) for y in (strip.k, w, scaled))
            inverse = unit_lower_inverse(scaled @ w.mT)
            blocks = k, w, scaled, inverse, cut(unbroken.transpose(0, 3, 1, 2)).mT
            q = strip.q.swapaxes(1, 2).astype(jnp.float32) * self.dims.scale
            _, scores = jax.lax.scan(cross, q, blocks, reverse=True)
        return jnp.moveaxis(scores, 0, 3).reshape(batch, heads, queries, -1)[..., :keys]

    def score_as_reflections(self, extras: Extras, at: At) -> Reflections:
        return extras
