"""The keys that one layer keeps between decoding steps, always oldest first.

Prompts are padded on the left, so all rows write to the same slot. An empty slot has segment 0.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from posemb.attention.layout import Layout
from posemb.attention.masks import Mask
from posemb.attention.strips import KeySide, QuerySide, join, one_strip, pick, take
from posemb.position import Outputs, PerToken, Position, Project


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WholeCache:
    """A slot for every token. JAX would clamp a write past the end, so callers must count."""

    keys: KeySide
    filled: Int[Array, ""]

    def add(self, new: KeySide) -> tuple["WholeCache", KeySide, PerToken]:
        """The next cache, the keys for the new tokens to see, and their `_indices`."""
        keys = jax.tree.map(
            lambda old, x: lax.dynamic_update_slice_in_dim(old, x, self.filled, 1), self.keys, new
        )
        return WholeCache(keys, self.filled + new.k.shape[1]), keys, _indices(keys)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RollingCache:
    """The keys within the mask's reach, and the sinks. Its size never changes.

    It shifts instead of wrapping round, which costs one copy of what attention reads anyway.
    """

    recent: KeySide
    sinks: KeySide  # slot i takes the token of index i, once that has left `recent`

    def add(self, new: KeySide) -> tuple["RollingCache", KeySide, PerToken]:
        both, count = join(self.recent, new), new.k.shape[1]
        keys = join(self.sinks, both)
        sinks = self.sinks
        if sinks.k.shape[1]:
            sinks = _first_tokens(take(keys, 0, sinks.k.shape[1] + count), sinks.k.shape[1])
        return RollingCache(take(both, count, self.recent.k.shape[1]), sinks), keys, _indices(keys)


Cache = WholeCache | RollingCache


def start_cache(prompt: KeySide, mask: Mask, capacity: int) -> Cache:
    """A cache that holds the prompt, and will serve until `capacity` tokens have been read."""
    length, sinks = prompt.k.shape[1], mask.sinks or 0
    prompt = _per_row(prompt)
    if mask.reach is None or sinks + mask.reach >= capacity:
        return WholeCache(join(prompt, _empty(prompt, capacity - length)), jnp.asarray(length))
    return RollingCache(_empty(prompt, mask.reach), _empty(prompt, sinks)).add(prompt)[0]


def cached_attention(
    method: Position, queries: QuerySide, new: KeySide, cache: Cache, project: Project | None
) -> tuple[Outputs, Cache]:
    """Attention for some new tokens, which were laid out `by_index`."""
    cache, keys, indices = cache.add(_per_row(new))
    return one_strip(method, queries, keys, project, indices), cache


def by_index(whole: Layout) -> Layout:
    """Names visible keys by their index in the document, which a cache knows, and not by slot."""
    start = jnp.arange(whole.at.index.shape[1]) - whole.at.index
    visible = jax.tree.map(lambda edge: edge - start, whole.visible)
    return dataclasses.replace(whole, visible=visible)


def _indices(keys: KeySide) -> PerToken:
    """Each key's index in its document, or -1, which no query sees."""
    return jnp.where(keys.at.segment == 0, -1, keys.at.index)


def _first_tokens(keys: KeySide, count: int) -> KeySide:
    """The keys of index 0 to `count` - 1, with empty slots for those that are not there."""
    matches = _indices(keys)[:, None, :] == jnp.arange(count)[:, None]
    found = pick(keys, matches.argmax(-1))
    segment = jnp.where(matches.any(-1), found.at.segment, 0)
    return found._replace(at=dataclasses.replace(found.at, segment=segment))


def _per_row(keys: KeySide) -> KeySide:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (len(keys.k), *x.shape[1:])), keys)


def _empty(like: KeySide, size: int) -> KeySide:
    """Slots that hold what padding holds: counts and lengths of 1 are safe to divide by."""
    keys = jax.tree.map(lambda x: jnp.zeros((len(x), size, *x.shape[2:]), x.dtype), like)
    one = keys.at.index + 1
    return keys._replace(at=dataclasses.replace(keys.at, count=one, length=one))
