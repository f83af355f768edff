"""Tiled attention for PaTH, where each token between a key and the query reflects the query.

Within a tile, one triangular solve composes the reflections. That gives the logits inside the tile,
its queries as reflected back to its start, its keys as reflected on to its end, and one matrix that
carries a query across the whole tile. Each tile of queries then visits the earlier tiles from right
to left, with an online softmax. Everything is float32.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from posemb.attention import device
from posemb.attention.operands import Operands
from posemb.attention.softmax import LOWEST
from posemb.attention.tile_schedule import Scalar, Tiling
from posemb.position import Outputs, Reflections, per_query_head
from posemb.sequence import unit_lower_inverse

Tiles = Float[Array, "tiles batch heads size width"]
Crossings = Float[Array, "tiles batch heads width width"]
Firsts = Int[Array, "tiles #batch 1 size 1"]  # each query's first visible key

# Thousands of reflections are multiplied together, so rounding errors would add up.
_dot = functools.partial(jnp.matmul, precision="highest")


def in_reflected_tiles(x: Operands, reflections: Reflections, tiling: Tiling | None) -> Outputs:
    batch, length, heads, width = x.q.shape
    # A dozen arrays hold one tile's logits for each token, so narrow heads take smaller tiles.
    size = min(64 if device.platform() == "cpu" else 128, 1 << width.bit_length())
    size = tiling.size if tiling else size

    def cut(y: Array, fill: int = 0) -> Array:
        y = jnp.pad(y, ((0, 0), (0, -length % size), (0, 0), (0, 0)), constant_values=fill)
        return y.reshape(len(y), -1, size, *y.shape[2:]).transpose(1, 0, 3, 2, 4)

    arrays = x.q, x.k, x.v, reflections[0], reflections[1][..., None]
    q, k, v, w, strength = (cut(per_query_head(y, heads).astype(jnp.float32)) for y in arrays)
    past_the_end = len(q) * size
    first = jnp.where(x.visible.last < x.visible.first, past_the_end, x.visible.first)
    first = cut(first[..., None, None], past_the_end)

    q, scaled = q * x.scale, strength * w
    inverse = unit_lower_inverse(_dot(scaled, w.mT))
    on_keys, on_queries = _dot(inverse, jnp.tril(_dot(scaled, k.mT), -1)), _dot(inverse, scaled)
    along = jnp.tril(_dot(q, w.mT))
    slot = jnp.arange(past_the_end).reshape(-1, 1, 1, 1, size)
    logits = _dot(q, k.mT) - _dot(along, on_keys)
    logits = jnp.where((first <= slot) & (slot <= slot.mT), logits, -jnp.inf)
    q, k = q - _dot(along, on_queries), k - _dot(on_keys.mT, w)
    far, log_far = _earlier_tiles(q, k, v, jnp.eye(width) - _dot(w.mT, on_queries), first)

    sink = LOWEST if x.softmax.sink is None else cut(x.softmax.sink[..., None])
    peak = lax.stop_gradient(jnp.maximum(jnp.maximum(logits.max(-1, keepdims=True), log_far), sink))
    weights, far_weight = jnp.exp(logits - peak), jnp.exp(log_far - peak)
    total = weights.sum(-1, keepdims=True) + far_weight + jnp.exp(sink - peak)
    out = (_dot(weights, v) + far_weight * far) / total
    out = out.transpose(1, 0, 3, 2, 4).reshape(batch, past_the_end, heads, -1)
    return out[:, :length].astype(x.v.dtype)


def _logits(q: Array, k: Tiles, tile: Scalar, first: Array) -> Array:
    slot = tile * k.shape[3] + jnp.arange(k.shape[3])
    return jnp.where(first <= slot, _dot(q, k[tile].mT), -jnp.inf)


def _forward(q: Tiles, k: Tiles, v: Tiles, crossings: Crossings, first: Firsts) -> Any:
    def of_queries(given: Any) -> tuple[Array, Array]:
        own, q, first = given

        def visit(steps: Scalar, carry: Any) -> Any:
            (q, out, peak, total), tile = carry, own - 1 - steps
            logits = _logits(q, k, tile, first)
            new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
            weights, fade = jnp.exp(logits - new_peak), jnp.exp(peak - new_peak)
            out, total = out * fade + _dot(weights, v[tile]), total * fade
            return _dot(q, crossings[tile]), out, new_peak, total + weights.sum(-1, keepdims=True)

        column = jnp.zeros_like(q[..., :1])
        start = q, jnp.zeros_like(v[0]), column + LOWEST, column
        _, out, peak, total = lax.fori_loop(0, own - first.min() // q.shape[2], visit, start)
        total = jnp.where(total == 0, 1, total)
        return out / total, peak + jnp.log(total)

    results = lax.map(of_queries, (jnp.arange(len(q)), q, first))
    return results, (q, k, v, crossings, first, *results)


def _backward(saved: Any, cotangents: Any) -> Any:
    (q, k, v, crossings, first, out, log_total), (d_out, d_log_total) = saved, cotangents
    expected = (out * d_out).sum(-1, keepdims=True) - d_log_total

    def of_queries(carry: Any, given: Any) -> Any:
        own, q, first, log_total, d_out, expected = given
        arrived, *gradients = carry
        lowest = first.min() // q.shape[2]

        def go_left(steps: Scalar, carry: Any) -> Any:
            (q, arrived), tile = carry, own - 1 - steps
            return _dot(q, crossings[tile]), arrived.at[tile].set(q)

        # A reflection may have no inverse, so the queries are stored at every tile.
        _, arrived = lax.fori_loop(0, own - lowest, go_left, (q, arrived))

        def come_back(tile: Scalar, carry: Any) -> Any:
            (dq, *gradients), q = carry, arrived[tile]
            weights = jnp.exp(_logits(q, k, tile, first) - log_total)
            d_logits = weights * (_dot(d_out, v[tile].mT) - expected)
            # Keys' gradients are gathered transposed, which spares transposing the weights.
            more = _dot(q.mT, d_logits), _dot(d_out.mT, weights), _dot(q.mT, dq)
            dq = _dot(dq, crossings[tile].mT) + _dot(d_logits, k[tile])
            return dq, *(a.at[tile].set(a[tile] + b) for a, b in zip(gradients, more, strict=True))

        dq, *gradients = lax.fori_loop(lowest, own, come_back, (jnp.zeros_like(q), *gradients))
        return (arrived, *gradients), dq

    zeros = tuple(map(jnp.zeros_like, (q, k.mT, v.mT, crossings)))
    given = jnp.arange(len(q)), q, first, log_total, d_out, expected
    (_, dk_t, dv_t, d_crossings), dq = lax.scan(of_queries, zeros, given)
    return dq, dk_t.mT, dv_t.mT, d_crossings, None


@jax.custom_vjp
def _earlier_tiles(q: Tiles, k: Tiles, v: Tiles, crossings: Crossings, first: Firsts) -> Any:
    """Attends to the keys before each query's own tile. Also returns the log-sum-exp."""
    return _forward(q, k, v, crossings, first)[0]


_earlier_tiles.defvjp(_forward, _backward)
