"""Chooses how attention runs, from the hooks that a method overrides and from the shapes."""

import contextlib
import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from posemb.attention import device
from posemb.attention.dropout import NO_DROPOUT, Dropout
from posemb.attention.fused import try_fused
from posemb.attention.layout import Layout
from posemb.attention.masks import Mask, Visible
from posemb.attention.strips import KeySide, QuerySide, checked_bias, in_strips, one_strip, take
from posemb.attention.tiles import in_tiles
from posemb.attention.walk import Tiling
from posemb.errors import require
from posemb.position import At, Dims, Hidden, Keys, Outputs, Position, Project, Queries, Values

Path = Literal["dense", "strips", "tiles"]


def true_precision(dtype: Any) -> contextlib.AbstractContextManager[Any]:
    """Accelerators multiply float32 matrices in fewer bits unless told not to."""
    if jnp.dtype(dtype) == jnp.float32:
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


def can_tile(method: Position, layer: int) -> bool:
    hooks = method.hooks(layer)
    return not hooks & {"score", "weights", "mix"} and not hooks >= {"bias", "positions"}


def choose_path(method: Position, layer: int, queries: int, keys: int, drops: bool = False) -> Path:
    if keys <= device.budget().dense_keys:
        return "dense"
    return "tiles" if queries == keys and not drops and can_tile(method, layer) else "strips"


def self_attention(
    method: Position,
    q: Queries,
    k: Keys,
    v: Values,
    x: Hidden | None,
    layout: Layout,
    last: int | None = None,
    force: Literal["dense"] | int | Tiling | None = None,
    project: Project | None = None,
) -> Outputs:
    """Attention for every query, or only for the `last` ones.

    `force` lets checks pick the path: "dense", a strip size, or a tiling.
    """
    sides = encoded_sides(method, q, k, v, x, layout)
    return attend_sides(method, *sides, layout, last, force, project)


def encoded_sides(
    method: Position, q: Queries, k: Keys, v: Values, x: Hidden | None, layout: Layout
) -> tuple[QuerySide, KeySide]:
    encoded = method.encode(q, k, x, layout.at)
    require(
        len(encoded) == 3,
        f"{type(method).__name__}.encode must return q, k and extras, which may be None.",
    )
    q, k, extras = encoded
    return QuerySide(q, extras, layout.at, layout.visible), KeySide(k, v, extras, layout.at)


def _with_noise(queries: QuerySide, keys: KeySide, dropout: Dropout) -> tuple[QuerySide, KeySide]:
    _, count, heads, _ = queries.q.shape
    return (
        queries._replace(noise=dropout.fork(0).noise(count, heads)),
        keys._replace(noise=dropout.fork(1).noise(keys.k.shape[1], heads)),
    )


def attend_sides(
    method: Position,
    queries: QuerySide,
    keys: KeySide,
    layout: Layout,
    last: int | None = None,
    force: Literal["dense"] | int | Tiling | None = None,
    project: Project | None = None,
    dropout: Dropout = NO_DROPOUT,
) -> Outputs:
    """`self_attention`, from after the method's `encode`."""
    at, mask, scale = layout.at, layout.mask, method.dims.scale
    q, k, v = queries.q, keys.k, keys.v
    batch, length, heads, _ = q.shape
    last = length if last is None else last
    # Tiles skip the hidden half and so win back the unwanted queries, unless those are most.
    count = last if 4 * last < length and not isinstance(force, Tiling) else length
    queries, keys = _with_noise(queries, keys, dropout)
    queries = take(queries, length - count, count)
    drops = keys.noise is not None
    path = choose_path(method, at.layer, count, length, drops) if force is None else force
    if path == "dense":
        out = one_strip(method, queries, keys, project)
    elif path == "strips" or isinstance(path, int):
        size = path if isinstance(path, int) else device.strip_size(batch, heads, length)
        out = in_strips(method, queries, keys, mask, size, project)
    else:
        biases = fused = None
        if "bias" in method.hooks(at.layer):
            distance = jnp.arange(0 if mask.causal else 1 - length, length)
            biases = checked_bias(method, distance, at.layer)
            biases = jnp.pad(biases, ((0, 0), (2 * length - 1 - len(distance), 0)))
        elif force is None and layout.prefix is None:
            fused = try_fused(q, k, v, at.segment if layout.segmented else None, mask, scale)
        if not isinstance(path, Tiling):
            reach = length if mask.reach is None else min(length, mask.reach + 1)
            path = device.tiling(batch, heads, k.shape[2], length, reach)
            if mask.sinks:
                # Every diagonal has a tile of sinks, and pays for a whole run to reach it.
                path = dataclasses.replace(path, run=min(path.run, -(-reach // path.size)))
        out = in_tiles(q, k, v, biases, layout.visible, scale, path) if fused is None else fused
    return out[:, count - last :]


def cross_attention(
    dims: Dims,
    q: Queries,
    k: Keys,
    v: Values,
    visible: Visible,
    force: Literal["dense"] | Tiling | None = None,
    dropout: Dropout = NO_DROPOUT,
) -> Outputs:
    """Attention from one sequence to another, with no position term."""
    batch, queries, heads, _ = q.shape
    keys = k.shape[1]

    def nowhere(length: int) -> At:
        return At(*[jnp.zeros((1, length), jnp.int32)] * 5)

    plain = Position(dims, nnx.Rngs())
    sides = QuerySide(q, None, nowhere(queries), visible), KeySide(k, v, None, nowhere(keys))
    sides = _with_noise(*sides, dropout)
    if force == "dense" or (force is None and min(queries, keys) <= device.budget().dense_keys):
        return one_strip(plain, *sides)
    if sides[1].noise:
        return in_strips(plain, *sides, Mask(False), device.strip_size(batch, heads, keys), None)
    tiling = force or device.tiling(batch, heads, k.shape[2], queries, min(queries, keys))
    return in_tiles(q, k, v, None, visible, dims.scale, tiling)
