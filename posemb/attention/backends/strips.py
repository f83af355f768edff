"""A few queries at a time, against all their keys. It serves every method, in linear memory."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from posemb.attention import device
from posemb.attention.hooks import KeySide, QuerySide, one_strip, take
from posemb.attention.masks import Mask
from posemb.attention.spec import FEATURES, Backend, Call
from posemb.position import Outputs, PerToken

# Under a causal mask, queries run in this many groups, each reading keys up to its last query.
# Four groups skip 75% of the masked scores, and each extra group is another loop to compile.
BANDS = 4
# Takes a strip's queries and keys, the keys' slots and the number of its first query. It returns a
# pytree of [batch, queries, ...] arrays.
OfStrip = Callable[[QuerySide, KeySide, PerToken | None, int | Int[Array, ""]], Any]


def attend(call: Call, size: int | None = None) -> Outputs:
    """Computes self-attention in strips of `size` queries. They must be the row's last tokens."""
    method, queries, keys, mask, project, _ = call
    batch, _, heads, _ = queries.q.shape
    size = size or device.strip_size(batch, heads, keys.k.shape[1])

    def of_strip(some: QuerySide, near: KeySide, slots: PerToken | None, _: object) -> Outputs:
        return one_strip(method, some, near, project, slots)

    return over_strips(of_strip, queries, keys, mask, size)


def over_strips(of_strip: OfStrip, queries: QuerySide, keys: KeySide, mask: Mask, size: int) -> Any:
    """Joins the results of strips of `size` queries, each given the keys that it may see."""
    count, key_count = queries.q.shape[1], keys.k.shape[1]
    offset, whole = key_count - count, count // size

    def band(start: int, strips: int, size: int) -> Any:
        seen = offset + start + strips * size if mask.causal else key_count
        width = seen
        if mask.reach is not None:
            ahead = 0 if mask.causal else max(mask.reach, mask.sinks or 0)
            width = min(seen, mask.reach + size + ahead)
        # The product with q wants the tokens last. Left to itself, XLA transposes at every step.
        stored = _move_tokens(take(keys, 0, seen), 1, -1)

        @jax.checkpoint
        def step(first_query: Int[Array, ""]) -> Any:
            some, band_keys = take(queries, first_query, size), _move_tokens(stored, -1, 1)
            if width == seen:
                return of_strip(some, band_keys, None, first_query)
            first_key = jnp.clip(offset + first_query - (mask.reach or 0), 0, seen - width)
            near, slots = take(band_keys, first_key, width), first_key + jnp.arange(width)[None]
            if mask.sinks and some.visible.sinks:
                # Only the first query's document can have begun before the strip.
                sinks = some.visible.sinks.first[:, :1] + jnp.arange(mask.sinks)
                hidden_if_near = jnp.where(sinks < first_key, sinks, -1)
                near, slots = _join((_pick(band_keys, sinks), hidden_if_near), (near, slots))
            return of_strip(some, near, slots, first_query)

        outputs = lax.map(step, start + size * jnp.arange(strips))
        return jax.tree.map(lambda x: lax.collapse(x.swapaxes(0, 1), 1, 3), outputs)

    bands = BANDS if mask.causal and mask.reach is None else 1
    edges = sorted({whole * i // bands for i in range(bands + 1)})
    parts = [band(a * size, b - a, size) for a, b in itertools.pairwise(edges)]
    if count % size:
        parts.append(band(whole * size, 1, count % size))
    return jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), *parts)


def _move_tokens(keys: KeySide, source: int, destination: int) -> KeySide:
    """Moves the token axis of the arrays that `score` multiplies by."""
    k, extras = jax.tree.map(lambda x: jnp.moveaxis(x, source, destination), (keys.k, keys.extras))
    return keys._replace(k=k, extras=extras)


def _pick(side: Any, slots: PerToken) -> Any:
    """Gathers each row's own `slots` from every array in a pytree."""

    def of(x: Array) -> Array:
        index = slots.reshape(slots.shape + (1,) * (x.ndim - 2))
        return jnp.take_along_axis(x, index, 1, mode="clip")

    return jax.tree.map(of, side)


def _join(earlier: Any, later: Any) -> Any:
    """Concatenates two pytrees of the same structure along the token axis."""

    def of(*parts: Array) -> Array:
        rows = max(map(len, parts))
        return jnp.concatenate([jnp.broadcast_to(x, (rows, *x.shape[1:])) for x in parts], 1)

    return jax.tree.map(of, earlier, later)


BACKEND = Backend(platforms=("cpu", "gpu", "tpu"), features=FEATURES, with_hooks=attend)
