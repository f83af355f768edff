"""The order in which tiles are visited, and the bias tile that each diagonal shares."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from posemb.attention.masks import Visible

Carry = TypeVar("Carry")
Scalar = Int[Array, ""]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """One step covers `run` tiles of a diagonal, for `rows` batch rows and `groups` key heads."""

    size: int
    rows: int = 1  # divides the batch
    groups: int = 1  # divides the key heads
    run: int = 1


class Step(NamedTuple):
    row: Scalar
    query_tile: Scalar
    diagonal: Scalar  # query tile minus key tile


class Span(NamedTuple):
    """One interval of keys per query, and the diagonals that each step needs for it."""

    first: Int[Array, "batch tile #groups #shared size"]
    last: Int[Array, "batch tile #groups #shared size"]
    lowest: Int[Array, "row_groups runs"]
    highest: Int[Array, "row_groups runs"]


class Walk:
    """Cuts arrays into tiles, and visits only the steps in which some query sees some key.

    `visible` may give each head its own keys, as [batch, queries, groups, shared] arrays.
    """

    def __init__(self, tiling: Tiling, visible: Visible, batch: int, keys: int) -> None:
        self.tiling = tiling
        size, run = tiling.size, tiling.run
        self.queries, self.keys = visible.first.shape[1], keys
        self.query_tiles = -(-self.queries // (size * run)) * run
        self.key_tiles = -(-keys // size)
        self.spans = [self._span(part, batch) for part in (visible, visible.sinks) if part]

    def _span(self, visible: Visible, batch: int) -> Span:
        size, rows = self.tiling.size, self.tiling.rows
        blind = visible.last < visible.first

        def cut(edge: Array, empty: int) -> Array:
            edge = jnp.where(blind, empty, edge)
            edge = _pad_tokens(edge, 0, self.query_tiles * size - self.queries, empty)
            edge = edge.reshape(len(edge), -1, size, *(edge.shape[2:] or (1, 1)))
            return jnp.moveaxis(jnp.broadcast_to(edge, (batch, *edge.shape[1:])), 2, -1)

        first, last = cut(visible.first, self.keys), cut(visible.last, -1)
        earliest, latest = first.min((2, 3, 4)), last.max((2, 3, 4))
        tile, sees = jnp.arange(self.query_tiles), latest >= 0
        by_step = (batch // rows, rows, -1, self.tiling.run)
        lowest = jnp.where(sees, tile - latest // size, self.query_tiles).reshape(by_step)
        highest = jnp.where(sees, tile - earliest // size, -self.key_tiles).reshape(by_step)
        return Span(first, last, lowest.min((1, 3)), highest.max((1, 3)))

    def over_diagonals(self, visit: Callable[[Scalar, Carry], Carry], carry: Carry) -> Carry:
        # Sinks lie before the other keys, so they add only higher diagonals.
        highest = jnp.stack([span.highest.max() for span in self.spans]).max()
        return lax.fori_loop(self.spans[0].lowest.min(), highest + 1, visit, carry)

    def needed(self, diagonal: Scalar) -> Bool[Array, "row_groups runs"]:
        return _any((span.lowest <= diagonal) & (diagonal <= span.highest) for span in self.spans)

    def along(self, diagonal: Scalar, visit: Callable[[Step, Carry], Carry], carry: Carry) -> Carry:
        needed = self.needed(diagonal)
        order = jnp.argsort(~needed.ravel())

        def step(i: Scalar, carry: Carry) -> Carry:
            row_group, run = jnp.divmod(order[i], needed.shape[1])
            return visit(Step(row_group * self.tiling.rows, run * self.tiling.run, diagonal), carry)

        return lax.fori_loop(0, needed.sum(), step, carry)

    def cut_queries(self, x: Float[Array, "batch queries groups shared width"]) -> Array:
        """Reshapes to [batch, tile, group, shared x size, width], stacking each group's heads."""
        size = self.tiling.size
        x = _pad_tokens(x, 0, self.query_tiles * size - self.queries)
        batch, _, groups, shared, width = x.shape
        x = x.reshape(batch, -1, size, groups, shared, width).transpose(0, 1, 3, 4, 2, 5)
        return x.reshape(batch, -1, groups, shared * size, width)

    def join_queries(self, x: Array) -> Float[Array, "batch queries groups shared width"]:
        batch, tiles, groups, _, width = x.shape
        x = x.reshape(batch, tiles, groups, -1, self.tiling.size, width).transpose(0, 1, 4, 2, 3, 5)
        return x.reshape(batch, -1, *x.shape[3:])[:, : self.queries]

    def cut_keys(self, x: Float[Array, "batch keys groups width"]) -> Array:
        """Reshapes to [batch, tile, group, size, width], with a margin for runs past the ends."""
        size = self.tiling.size
        margin = (self.tiling.run - 1) * size
        x = _pad_tokens(x, margin, self.key_tiles * size - self.keys + margin)
        return x.reshape(x.shape[0], -1, size, *x.shape[2:]).swapaxes(2, 3)

    def join_keys(self, x: Array) -> Float[Array, "batch keys groups width"]:
        margin = (self.tiling.run - 1) * self.tiling.size
        x = x.swapaxes(2, 3)
        return x.reshape(x.shape[0], -1, *x.shape[3:])[:, margin : margin + self.keys]

    def query_corner(self, step: Step) -> tuple[Scalar, Scalar]:
        return step.row, step.query_tile

    def key_corner(self, step: Step) -> tuple[Scalar, Scalar]:
        return step.row, step.query_tile - step.diagonal + self.tiling.run - 1

    def read(self, x: Array, corner: tuple[Scalar, Scalar]) -> Array:
        sizes = (self.tiling.rows, self.tiling.run, *x.shape[2:])
        return lax.dynamic_slice(x, _start(x, corner), sizes, allow_negative_indices=False)

    def write(self, x: Array, corner: tuple[Scalar, Scalar], value: Array) -> Array:
        return lax.dynamic_update_slice(x, value, _start(x, corner), allow_negative_indices=False)

    def add(self, x: Array, corner: tuple[Scalar, Scalar], value: Array) -> Array:
        return self.write(x, corner, self.read(x, corner) + value)

    def mask(self, step: Step) -> Bool[Array, "rows run #groups #shared size size"]:
        size, corner = self.tiling.size, self.query_corner(step)
        key_tile = step.query_tile - step.diagonal + jnp.arange(self.tiling.run)
        slot = key_tile.reshape(-1, 1, 1, 1, 1) * size + jnp.arange(size)
        edges = [(self.read(s.first, corner), self.read(s.last, corner)) for s in self.spans]
        return _any((slot >= first[..., None]) & (slot <= last[..., None]) for first, last in edges)

    def pad_biases(self, biases: Array) -> Array:
        """Pads the biases of distances 1 - keys to queries - 1 to whole tiles at both ends."""
        size = self.tiling.size
        ends = (self.key_tiles * size - self.keys, self.query_tiles * size - self.queries)
        return jnp.pad(biases, ((0, 0),) * (biases.ndim - 1) + (ends,))

    def unpad_biases(self, biases: Array) -> Array:
        start = self.key_tiles * self.tiling.size - self.keys
        return biases[..., start : start + self.keys + self.queries - 1]

    def bias_start(self, diagonal: Scalar) -> Scalar:
        """Where a diagonal's 2 x size - 1 distances begin, among the padded biases."""
        return (diagonal + self.key_tiles - 1) * self.tiling.size


def toeplitz(values: Float[Array, "*heads distances"]) -> Float[Array, "*heads size size"]:
    """tile[i, j] = values[i - j + size - 1].

    Rows of 2 x size are read back as rows one shorter, which shifts each by one place. Unlike a
    gather, this has a transpose with no scatter in it.
    """
    heads, size = values.shape[:-1], (values.shape[-1] + 1) // 2
    row = jnp.pad(values[..., ::-1], ((0, 0),) * len(heads) + ((0, 1),))
    flat = jnp.broadcast_to(row[..., None, :], (*heads, size, 2 * size)).reshape(*heads, -1)
    return flat[..., : size * (2 * size - 1)].reshape(*heads, size, -1)[..., size - 1 :]


def _any(conditions: Iterable[Array]) -> Array:
    return functools.reduce(jnp.logical_or, conditions)


def _pad_tokens(x: Array, before: int, after: int, value: int = 0) -> Array:
    return jnp.pad(x, ((0, 0), (before, after)) + ((0, 0),) * (x.ndim - 2), constant_values=value)


def _start(x: Array, corner: tuple[Scalar, Scalar]) -> tuple[Scalar | int, ...]:
    return corner + (0,) * (x.ndim - 2)
