"""Positions and masks for one batch, worked out once per stack."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int, PRNGKeyArray

from posemb.attention.hooks import take
from posemb.attention.masks import Documents, Mask, Visible, find_documents, visible_within
from posemb.errors import require
from posemb.position import At, PerToken, Position


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layout:
    """Says where each token of a batch is, and which keys it sees."""

    at: At
    documents: Documents
    visible: Visible
    mask: Mask = dataclasses.field(metadata={"static": True})
    # Whether rows may hold padding or several documents.
    segmented: bool = dataclasses.field(metadata={"static": True})
    prefix: Int[Array, "#batch 1"] | None  # how many first tokens see ahead, if not all
    # Whether the caller chose the positions, which then need not be consecutive.
    placed: bool = dataclasses.field(default=False, metadata={"static": True})

    def under(self, mask: Mask) -> "Layout":
        """Returns the layout of the same tokens and positions under another mask."""
        if mask == self.mask:
            return self
        visible = visible_within(self.documents, mask, self.prefix)
        count = jnp.broadcast_to(_count(visible), self.at.count.shape)
        at = dataclasses.replace(self.at, count=count)
        return dataclasses.replace(self, at=at, visible=visible, mask=mask)

    def part(self, start: int | Int[Array, ""], size: int) -> "Layout":
        """Returns the layout of `size` consecutive tokens, with their positions unchanged."""
        at, documents, visible = take((self.at, self.documents, self.visible), start, size)
        return dataclasses.replace(self, at=at, documents=documents, visible=visible)

    def for_layer(self, layer: int) -> "Layout":
        return dataclasses.replace(self, at=dataclasses.replace(self.at, layer=layer))


def lay_out(
    method: Position,
    mask: Mask,
    shape: tuple[int, ...],
    segments: ArrayLike | None = None,
    length: ArrayLike | None = None,
    key: PRNGKeyArray | None = None,
    prefix: ArrayLike | None = None,
    positions: ArrayLike | None = None,
) -> Layout:
    """Makes a [batch, length] input's layout. `length` and `prefix` are scalars or one per row."""
    name = type(method).__name__
    require(
        mask.causal or method.bidirectional,
        f"{name} is defined only under a causal mask: {method.causal_reason}. Choose another.",
    )
    longest = shape[1] if segments is None else _longest_document(segments, shape)
    require(
        method.max_length is None or longest <= method.max_length,
        f"{name} is defined up to {method.max_length} tokens, but the input has {longest}. "
        "Shorten it, or for a table-based method set the `overflow` option.",
    )
    documents = find_documents(None if segments is None else jnp.asarray(segments), shape[1])
    prefixes = None if prefix is None else _per_row(prefix)
    visible = visible_within(documents, mask, prefixes)
    total = documents.length
    if length is not None:
        total = jnp.zeros_like(total) + _per_row(length)
    placed = positions is not None
    if positions is None:
        position = method.positions(documents.index, key)
    else:
        position = _checked_positions(method, positions, shape)
    require(
        jnp.issubdtype(position.dtype, jnp.integer),
        f"{name}.positions must return integers, not {position.dtype}. Scale them in another hook.",
    )
    count = _count(visible)
    fields = jnp.broadcast_arrays(position, documents.index, count, total, documents.segment)
    return Layout(At(*fields), documents, visible, mask, segments is not None, prefixes, placed)


def _checked_positions(method: Position, positions: ArrayLike, shape: tuple[int, ...]) -> PerToken:
    name, given = type(method).__name__, jnp.asarray(positions)
    require(
        "positions" not in method.hooks(0),
        f"{name} chooses its own positions. Leave out `positions`, or use its inner method.",
    )
    require(
        given.shape in (shape[:2], (1, shape[1])) and jnp.issubdtype(given.dtype, jnp.integer),
        f"positions must be integers of shape {shape[:2]} or {(1, shape[1])}, not {given.dtype} "
        f"{given.shape}.",
    )
    if not isinstance(positions, jax.core.Tracer):
        known, limit = np.asarray(positions), method.max_length or 2**31
        require(
            known.min() >= 0 and known.max() < limit,
            f"{name} takes positions from 0 to {limit - 1:,}, not {known.min()} to {known.max()}.",
        )
    return given.astype(jnp.int32)


def _count(visible: Visible) -> PerToken:
    return jnp.maximum(visible.keys, 1)  # 1 for padding, so that ln(count) is safe


def _per_row(value: ArrayLike) -> Int[Array, "#batch 1"]:
    return jnp.asarray(value, jnp.int32).reshape(-1, 1)


def _longest_document(segments: ArrayLike, shape: tuple[int, ...]) -> int:
    """Checks segment ids and returns the longest document's length, or under jit the row's."""
    require(
        np.shape(segments) == shape[:2],
        f"segments must have the input's shape {shape[:2]}, not {np.shape(segments)}.",
    )
    if isinstance(segments, jax.core.Tracer):
        return shape[1]
    longest = 0
    for row in np.asarray(segments):
        _, starts, counts = np.unique(row, return_index=True, return_counts=True)
        for start, count in zip(starts, counts, strict=True):
            if row[start] != 0:
                require(
                    (row[start : start + count] == row[start]).all(),
                    f"Segment {row[start]} is interrupted by padding or by another segment. "
                    "Keep each document's tokens together.",
                )
                longest = max(longest, int(count))
    return longest
