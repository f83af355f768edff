"""Works out which tiles each program of the GPU kernel visits, in memory linear in length.

A range is four tile numbers a <= b <= c <= d. Tiles from b to c are fully visible and need no mask.
Those from a to b and from c to d are partly masked. Queries that see no key are ignored, since the
kernel gives them no weight either way.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from posemb.attention.masks import Visible

PerTile = Int[Array, "*heads tiles"]
Ranges = Int[Array, "*heads programs 4"]
FAR = 1 << 30


class Extent(NamedTuple):
    """The key slots that some query of a tile sees, and those that all of them see."""

    some_first: PerTile
    some_last: PerTile
    all_first: PerTile
    all_last: PerTile


def _extent(visible: Visible, size: int) -> Extent:
    first, last = (x.reshape(*x.shape[:-1], -1, size) for x in (visible.first, visible.last))
    sees = first <= last
    return Extent(
        first.min(-1, where=sees, initial=FAR),
        last.max(-1, where=sees, initial=-FAR),
        first.max(-1, where=sees, initial=-FAR),
        last.min(-1, where=sees, initial=FAR),
    )


def _in_order(begin: Array, whole: Array, cut: Array, end: Array) -> Ranges:
    end = jnp.maximum(end, 0)
    begin = jnp.minimum(begin, end)
    whole = jnp.clip(whole, begin, end)
    return jnp.stack([begin, whole, jnp.clip(cut, whole, end), end], -1).astype(jnp.int32)


def _first_reaching(values: PerTile, levels: Int[Array, " programs"]) -> Array:
    """For each level, the first tile whose value is at least that, or the number of tiles."""
    peaks = jax.lax.cummax(values.reshape(-1, values.shape[-1]), 1)
    tiles = jax.vmap(lambda row: jnp.searchsorted(row, levels, method="scan_unrolled"))(peaks)
    return tiles.reshape(*values.shape[:-1], -1)


def _after_last_reaching(values: PerTile, levels: Int[Array, " programs"]) -> Array:
    return values.shape[-1] - _first_reaching(values[..., ::-1], levels)


def by_query_tile(visible: Visible, queries: int, keys: int) -> Ranges:
    """Returns the range of key tiles for each query tile. `queries` and `keys` are tile sizes."""
    seen = _extent(visible, queries)
    return _in_order(
        seen.some_first // keys,
        -(-seen.all_first // keys),
        (seen.all_last + 1) // keys,
        seen.some_last // keys + 1,
    )


def by_key_tile(visible: Visible, queries: int, keys: int, length: int) -> Ranges:
    """Returns the range of query tiles for each key tile. `length` is the number of keys."""
    seen, first = _extent(visible, queries), jnp.arange(0, length, keys)
    last = first + keys - 1
    return _in_order(
        _first_reaching(seen.some_last, first),
        _after_last_reaching(-seen.all_last, 1 - last),
        _first_reaching(seen.all_first, first + 1),
        _after_last_reaching(-seen.some_first, -last),
    )


def by_diagonal(visible: Visible, size: int, diagonals: Int[Array, " programs"]) -> Ranges:
    """Returns the range of query tiles on each diagonal, which is query tile minus key tile."""
    seen = _extent(visible, size)
    tile = jnp.arange(seen.some_first.shape[-1])
    bounds = (
        (tile - seen.some_first // size, diagonals),
        (seen.some_last // size - tile, -diagonals),
    )
    begin = jnp.maximum(*(_first_reaching(*bound) for bound in bounds))
    end = jnp.minimum(*(_after_last_reaching(*bound) for bound in bounds))
    return _in_order(begin, end, end, end)
