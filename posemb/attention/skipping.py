"""Finds the keys that a decaying bias or forget gates leave with no weight that float32 can hold.

Let K be the largest norm among the keys that query i sees. Key j's weight is at most

    exp(gap + term(i, j) - term(i, i)),  where gap = scale x (|q_i| K - q_i . k_i)

because the query's own key is in the softmax's denominator. The term is the bias plus the gates.
Each head drops the farthest keys whose bounds add up to under `NEGLIGIBLE`, so its output moves by
less than float32's rounding error in the largest value. Every test here fails on NaN, which
therefore drops nothing.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from posemb.attention.masks import Mask, Visible
from posemb.attention.operands import Operands, Table, running_sum
from posemb.attention.softmax import soft_capped
from posemb.position import Keys, LogGates, Queries, per_query_head

# The logarithm of the weight that may go on each side of a query. Both together make 2^-24.
NEGLIGIBLE = -25 * math.log(2)
SHORTEST = 2048  # with fewer keys in reach, the bound costs more than it saves

PerHead = Float[Array, "#batch heads length"]
Counts = Int[Array, "#batch #heads length"]
Tail = Callable[[Counts], PerHead]  # ln of the sum of exp(term), from each query's distance on


def worthwhile(mask: Mask, keys: int) -> bool:
    return min(keys, keys if mask.reach is None else mask.reach + 1) >= SHORTEST


def _inner(a: Float[Array, "*vectors width"], b: Array) -> Float[Array, "*vectors"]:
    # As a product and a sum, XLA would first write out every product.
    return jnp.einsum("...d,...d->...", a, b, preferred_element_type=jnp.float32)


def norms(x: Float[Array, "*vectors width"]) -> Float[Array, "*vectors"]:
    return jnp.sqrt(_inner(x, x))


def own_logits(q: Queries, k: Keys, scale: float, cap: float | None) -> PerHead:
    return soft_capped(scale * _inner(q, per_query_head(k, q.shape[2])).mT, cap)


def with_kept_keys(x: Operands) -> Operands:
    """Sets `kept` for self-attention, if its logits have a bias or gates and no other term."""
    unbounded = x.reflections or x.factors or x.pair_bias is not None
    if unbounded or (x.table is None and x.log_gates is None):
        return x
    return dataclasses.replace(x, kept=_kept(lax.stop_gradient(x)))


@jax.jit  # so that a model's layers share one trace
def _kept(x: Operands) -> Visible:
    _, length, heads, _ = x.q.shape
    k, cap, slot = per_query_head(x.k, heads), x.softmax.cap, jnp.arange(length)
    per_token = norms(x.q).mT, norms(k).mT, own_logits(x.q, k, x.scale, cap)
    distances = length if x.mask.reach is None else min(x.mask.reach + 1, length)

    def kept_beside(order: int, seen: Counts) -> Counts:
        """Counts the keys kept before each query, or after it if `order` is -1."""
        q_norm, k_norm, own, seen = (y[..., ::order] for y in (*per_token, jnp.maximum(seen, 0)))
        largest = _over_seen(lambda near, far, _: jnp.maximum(near, far), k_norm, seen)
        gap = soft_capped(abs(x.scale) * q_norm * largest, cap) - own
        tails = []
        if x.table is not None:
            tails.append(_table_tail(x.table[:, length - 1 :: order][:, :distances]))
        if x.log_gates is not None:
            tails.append(_gates_tail(x.log_gates, seen))

        def negligible(distance: Counts) -> Bool[Array, "batch heads length"]:
            return gap + sum(tail(distance) for tail in tails) < NEGLIGIBLE

        return _bisect(negligible, jnp.broadcast_to(seen, gap.shape), distances)[..., ::order]

    first, last = x.visible.first[:, None], x.visible.last[:, None]
    if not x.mask.causal:
        last = jnp.minimum(last, slot + kept_beside(-1, last - slot))
    first = slot - kept_beside(1, slot - first)
    return Visible(first, jnp.broadcast_to(last, first.shape))


def _over_seen(
    join: Callable[[PerHead, PerHead, Array], PerHead], values: PerHead, seen: Counts
) -> PerHead:
    """Joins each token's value with those of the `seen` tokens before it, by doubling the span.

    Under a window the span may grow past them, but it never leaves the document. So neither other
    documents nor later tokens change the result.
    """

    def double(level: Array, values: PerHead) -> PerHead:
        span = 1 << level
        return jnp.where(span <= seen, join(values, _delayed(values, span), span), values)

    return lax.fori_loop(0, (values.shape[-1] - 1).bit_length(), double, values)


def _delayed(values: PerHead, span: Array) -> PerHead:
    length = values.shape[-1]
    padded = jnp.pad(values, ((0, 0), (0, 0), (length, 0)))
    return lax.dynamic_slice_in_dim(padded, length - span, length, 2, allow_negative_indices=False)


def _at(values: PerHead, index: Counts) -> PerHead:
    """Gathers along the last axis, by a flat index, which is the fastest kind."""
    starts = jnp.arange(0, values.size, values.shape[-1]).reshape(*values.shape[:-1], 1)
    return values.ravel().at[starts + index].get(mode="clip")


def _table_tail(bias: Table) -> Tail:
    # On a CPU, `lax.cumlogsumexp` is ten times slower.
    farthest_first, farthest = bias[None, :, ::-1], bias.shape[1] - 1
    tail = _over_seen(
        lambda near, far, _: jnp.logaddexp(near, far), farthest_first, jnp.arange(farthest + 1)
    )
    return lambda distance: _at(tail, farthest - distance) - bias[:, :1]


def _gates_tail(log_gates: LogGates, seen: Counts) -> Tail:
    """The gates may have either sign."""
    coarse, fine = (part.mT for part in running_sum(log_gates))

    def join(near: PerHead, far: PerHead, span: Array) -> PerHead:
        between = (coarse - _delayed(coarse, span)) + (fine - _delayed(fine, span))
        return jnp.logaddexp(near, far + between)

    # Each token's own tail from distance 0, which the gates up to a later query then fade.
    rest = _over_seen(join, jnp.zeros_like(fine), seen) - fine

    def tail(distance: Counts) -> PerHead:
        key = jnp.arange(fine.shape[-1]) - distance
        return (coarse - _at(coarse, key)) + (fine + _at(rest, key))

    return tail


def _bisect(negligible: Callable[[Counts], Array], most: Counts, distances: int) -> Counts:
    """Returns the least count, up to `most`, such that the next distance is `negligible`."""

    def halve(_: Array, ends: tuple[Counts, Counts]) -> tuple[Counts, Counts]:
        low, high = ends
        middle = (low + high) >> 1
        enough = negligible(middle + 1) | (middle == high)
        return jnp.where(enough, low, middle + 1), jnp.where(enough, middle, high)

    return lax.fori_loop(0, (distances - 1).bit_length(), halve, (jnp.zeros_like(most), most))[1]
