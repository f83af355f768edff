"""The path that serves every method: a few queries at a time, against all their keys."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from posemb.attention.masks import Mask, Visible
from posemb.errors import require
from posemb.position import At, Bias, Distances, Extras, Outputs, Position, Project, Strip

# Under a causal mask each band of strips stops at its own last key. Four bands skip three
# quarters of the hidden half, and each one more is another loop to compile.
BANDS = 4


class QuerySide(NamedTuple):
    q: Array
    extras: Extras
    at: At
    visible: Visible


class KeySide(NamedTuple):
    k: Array
    v: Array
    extras: Extras
    at: At


def take(side: Any, start: int | Int[Array, ""], size: int) -> Any:
    """Some consecutive tokens of every array in a pytree."""
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size, axis=1), side)


def checked_bias(method: Position, distance: Distances, layer: int) -> Bias:
    bias, expected = method.bias(distance, layer), (method.dims.heads, *distance.shape)
    require(
        bias.shape == expected,
        f"{type(method).__name__}.bias must return [heads, *distance.shape], here {expected}, "
        f"but returned {bias.shape}.",
    )
    return bias.astype(jnp.float32)


def one_strip(
    method: Position,
    queries: QuerySide,
    keys: KeySide,
    project: Project | None = None,
    first_key: int | Int[Array, ""] = 0,
) -> Outputs:
    """Plain attention through the method's hooks. On whole inputs, this is the dense reference."""
    mask = queries.visible.of(first_key + jnp.arange(keys.k.shape[1]))[:, None]
    strip = Strip(
        queries.q, keys.k, keys.v, keys.extras, queries.extras, mask, queries.at, keys.at, project
    )
    scores = method.score(strip)
    if "bias" in method.hooks(keys.at.layer):
        scores += checked_bias(method, strip.distance, keys.at.layer).swapaxes(0, 1)
    return method.mix(strip, method.weights(strip, scores)).astype(keys.v.dtype)


def in_strips(
    method: Position,
    queries: QuerySide,
    keys: KeySide,
    mask: Mask,
    size: int,
    project: Project | None,
) -> Outputs:
    """Self-attention for the row's last queries, in strips of `size`."""
    count, key_count = queries.q.shape[1], keys.k.shape[1]
    offset, whole = key_count - count, count // size

    def band(start: int, strips: int, size: int) -> Outputs:
        seen = offset + start + strips * size if mask.causal else key_count
        width = seen
        if mask.reach is not None:
            width = min(seen, size + mask.reach * (1 if mask.causal else 2))
        band_keys = take(keys, 0, seen)

        @jax.checkpoint
        def step(first_query: Int[Array, ""]) -> Outputs:
            some = take(queries, first_query, size)
            if width == seen:
                return one_strip(method, some, band_keys, project)
            first_key = jnp.clip(offset + first_query - (mask.reach or 0), 0, seen - width)
            return one_strip(method, some, take(band_keys, first_key, width), project, first_key)

        outputs = lax.map(step, start + size * jnp.arange(strips)).swapaxes(0, 1)
        return outputs.reshape(outputs.shape[0], strips * size, *outputs.shape[3:])

    bands = BANDS if mask.causal and mask.reach is None else 1
    edges = sorted({whole * i // bands for i in range(bands + 1)})
    parts = [band(a * size, b - a, size) for a, b in itertools.pairwise(edges)]
    if count % size:
        parts.append(band(whole * size, 1, count % size))
    return jnp.concatenate(parts, axis=1)
