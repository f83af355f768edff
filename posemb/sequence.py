"""Operations along the sequence for `Position.mix_tokens`, which respect documents and decoding.

Each takes the state that it last returned, or None at the first token, and returns the next.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from posemb.position import At

Tokens = Float[Array, "batch length *rest"]
LastToken = Float[Array, "batch 1 *rest"]


def shift(x: Tokens, at: At, state: LastToken | None) -> tuple[Tokens, LastToken]:
    """For each token, the value of the one before it. A document's first token gets zero."""
    before = jnp.zeros_like(x[:, :1]) if state is None else state
    previous = jnp.concatenate([before, x[:, :-1]], 1)
    return jnp.where(_starts(at, x), 0, previous), x[:, -1:]


def cumsum(x: Tokens, at: At, state: LastToken | None) -> tuple[Tokens, LastToken]:
    """For each token, the float32 sum of the values from its document's start up to its own."""

    def add(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return left[0] | right[0], jnp.where(right[0], 0, left[1]) + right[1]

    # Subtracting from one long sum would let other documents round this one's values.
    started, sums = jax.lax.associative_scan(add, (_starts(at, x), x.astype(jnp.float32)), axis=1)
    if state is not None:
        sums += jnp.where(started, 0, state)
    return sums, sums[:, -1:]


def _starts(at: At, x: Tokens) -> Bool[Array, "#batch length ..."]:
    return (at.index == 0).reshape(*at.index.shape, *[1] * (x.ndim - 2))
