"""Attention masks, stored as one or two intervals of keys per query, never length x length."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from posemb.position import PerToken


@dataclasses.dataclass(frozen=True)
class Mask:
    """Says which keys each query sees within its own document.

    Padding and packed documents are given separately, as `segments`. If both `window` and `block`
    are set, a key must pass both.
    """

    causal: bool
    """Whether a query sees only itself and earlier tokens. It must equal `Dims.causal`."""
    window: int | None = None
    """A query sees only keys at a distance below this, so the window includes the query."""
    block: int | None = None
    """A query sees only its own block of this many tokens, and the blocks next to it."""
    sinks: int | None = None
    """The number of tokens at the start of a document that no window or block hides."""

    @property
    def reach(self) -> int | None:
        """The greatest distance between a query and a key that it sees, sinks aside."""
        limits = [limit - 1 for limit in (self.window, self.block and 2 * self.block) if limit]
        return min(limits, default=None)

    def within(self, length: int) -> "Mask":
        """The same mask for rows of this length, with no size large enough to overflow int32."""
        sizes = (size and min(size, length) for size in (self.window, self.block, self.sinks))
        return Mask(self.causal, *sizes)

    def causal_pairs(self, length: int) -> int:
        """Counts a document's visible pairs in which the key is no later than the query."""
        index = np.arange(length)
        first = np.maximum(index - (self.window or length) + 1, 0)
        if self.block:
            first = np.maximum(first, (index // self.block - 1) * self.block)
        return int((index - first + 1 + np.minimum(first, self.sinks or 0)).sum())


class Visible(NamedTuple):
    """Each query sees the key slots from `first` to `last`, or none if `last` is lower."""

    first: PerToken
    last: PerToken
    sinks: "Visible | None" = None  # more slots, all before `first`

    def of(self, slots: Int[Array, "#batch keys"]) -> Bool[Array, "#batch length keys"]:
        sees = (slots[:, None] >= self.first[..., None]) & (slots[:, None] <= self.last[..., None])
        return sees if self.sinks is None else sees | self.sinks.of(slots)

    @property
    def keys(self) -> PerToken:
        """How many keys each query sees."""
        near = jnp.maximum(self.last - self.first + 1, 0)
        return near if self.sinks is None else near + self.sinks.keys


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Documents:
    """For each token: its document's number (0 for padding), its index there, and its length."""

    segment: PerToken
    index: PerToken
    length: PerToken


def find_documents(segments: PerToken | None, length: int) -> Documents:
    """A document is an unbroken run of one non-zero segment id."""
    slot = jnp.arange(length)[None]
    if segments is None:
        return Documents(jnp.ones_like(slot), slot, jnp.full_like(slot, length))
    changes = segments[:, 1:] != segments[:, :-1]
    opens = jnp.pad(changes, ((0, 0), (1, 0)), constant_values=True)
    closes = jnp.pad(changes, ((0, 0), (0, 1)), constant_values=True)
    start = jax.lax.cummax(jnp.where(opens, slot, 0), axis=1)
    end = jax.lax.cummin(jnp.where(closes, slot, length), axis=1, reverse=True)
    real = segments != 0
    return Documents(
        segment=jnp.cumsum(opens & real, axis=1) * real,
        index=(slot - start) * real,
        length=jnp.where(real, end - start + 1, 1),
    )


def visible_within(
    documents: Documents, mask: Mask, prefix: Int[Array, "#batch 1"] | None = None
) -> Visible:
    """Returns the keys of self-attention. With a `prefix`, only its tokens see ahead."""
    index = documents.index
    mask = mask.within(index.shape[1])
    first, last = jnp.zeros_like(index), index if mask.causal else documents.length - 1
    if prefix is not None:
        last = jnp.minimum(last, jnp.maximum(index, prefix - 1))
    allowed = last
    if mask.window:
        first = jnp.maximum(first, index - mask.window + 1)
        last = jnp.minimum(last, index + mask.window - 1)
    if mask.block:
        first = jnp.maximum(first, (index // mask.block - 1) * mask.block)
        last = jnp.minimum(last, (index // mask.block + 2) * mask.block - 1)
    start = jnp.arange(index.shape[1]) - index

    def slots(first: PerToken | int, last: PerToken) -> Visible:
        last = jnp.where(documents.segment == 0, -1, start + last)
        return Visible(jnp.broadcast_to(start + first, last.shape), last)

    if not mask.sinks:
        return slots(first, last)
    near = slots(first, jnp.maximum(last, jnp.minimum(allowed, mask.sinks - 1)))
    return near._replace(sinks=slots(0, jnp.minimum(first, mask.sinks) - 1))


def visible_across(queries: Documents, keys: Documents) -> Visible:
    """Returns the keys of cross-attention: a row's nth document sees the source's nth document."""
    key_segment, query_segment = keys.segment, queries.segment
    rows = max(key_segment.shape[0], query_segment.shape[0])
    key_segment, key_length, query_segment = (
        jnp.broadcast_to(x, (rows, x.shape[1])) for x in (key_segment, keys.length, query_segment)
    )
    first = jax.vmap(jnp.searchsorted)(jax.lax.cummax(key_segment, axis=1), query_segment)
    length = jnp.take_along_axis(key_length, first, axis=1, mode="fill", fill_value=0)
    return Visible(first, jnp.where((query_segment == 0) | (length == 0), -1, first + length - 1))
