"""The keys that one layer keeps between decoding steps, always oldest first.

Prompts are padded on the left, so all rows write to the same slot. An empty slot has segment 0.
Arrays are stored with their token axis last, or XLA would transpose them all at every step.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from posemb.attention import chunks
from posemb.attention.dispatch import encoded_sides
from posemb.attention.hooks import KeySide, one_strip
from posemb.attention.layout import Layout
from posemb.attention.masks import Mask
from posemb.attention.skipping import norms
from posemb.attention.softmax import PLAIN, Softmax
from posemb.position import (
    Hidden,
    Keys,
    Outputs,
    PerToken,
    Position,
    Project,
    Queries,
    State,
    Values,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WholeCache:
    """Has a slot for every token. JAX clamps writes past the end, so callers must prevent them."""

    keys: KeySide
    filled: Int[Array, ""]
    key_norms: chunks.KeyNorms | None = None  # if it is to be read by chunks

    def add(self, new: KeySide) -> tuple["WholeCache", KeySide]:
        """Returns the updated cache, and all the keys that the new tokens may attend to."""
        keys = jax.tree.map(
            lambda old, x: lax.dynamic_update_slice_in_dim(old, x, self.filled, -1),
            self.keys,
            _squeezed(new),
        )
        whole = jax.tree.map(lambda x, like: x.reshape(*like.shape[:-1], -1), keys, new)
        key_norms = self.key_norms
        if key_norms is not None:
            key_norms = lax.dynamic_update_slice_in_dim(key_norms, norms(new.k.mT), self.filled, -1)
        return WholeCache(keys, self.filled + _size(new), key_norms), whole


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RollingCache:
    """Keeps only the keys within the mask's reach, and the sinks, so its size never changes.

    It shifts its contents instead of wrapping around, which costs one copy of what attention reads
    anyway.
    """

    recent: KeySide
    sinks: KeySide  # slot i takes the token of index i, once that has left `recent`

    def add(self, new: KeySide) -> tuple["RollingCache", KeySide]:
        keys = _join(self.sinks, self.recent, new)
        older = _size(self.sinks) + _size(new)
        recent = jax.tree.map(lambda x: x[..., older:], keys)
        sinks = _first_tokens(jax.tree.map(lambda x: x[..., :older], keys), _size(self.sinks))
        return RollingCache(recent, sinks), keys


class LayerCache(NamedTuple):
    # A bare KeySide is a prompt before `start_cache`. A mixer's layer has no keys.
    keys: WholeCache | RollingCache | KeySide | None
    state: State  # from the method's `mix_tokens`, or from the mixer
    unshifted: State = None  # the latest key and value, if the model has a KV shift


def start_cache(prompt: LayerCache, mask: Mask, capacity: int) -> LayerCache:
    """Turns a prompt's keys into a cache with room for `capacity` tokens in all."""
    if prompt.keys is None:
        return prompt
    assert isinstance(prompt.keys, KeySide)
    length, sinks, keys = prompt.keys.k.shape[1], mask.sinks or 0, _stored(prompt.keys)
    if mask.reach is None or sinks + mask.reach >= capacity:
        keys = _join(keys, _empty(keys, capacity - length))
        key_norms = norms(keys.k.mT) if chunks.suit(prompt.keys.k, mask, capacity) else None
        return prompt._replace(keys=WholeCache(_squeezed(keys), jnp.asarray(length), key_norms))
    empty = RollingCache(_empty(keys, mask.reach), _empty(keys, sinks))
    return prompt._replace(keys=empty.add(keys)[0])


def cached_attention(
    method: Position,
    q: Queries,
    k: Keys,
    v: Values,
    x: Hidden | None,
    layout: Layout,
    cache: LayerCache,
    project: Project | None,
    softmax: Softmax = PLAIN,
) -> tuple[Outputs, LayerCache]:
    """Attends from new tokens to the cache and themselves. `layout` must come from `by_index`."""
    queries, new, state = encoded_sides(method, q, k, v, x, layout, cache.state, softmax)
    longer, keys, indices = extended(cache, new)
    key_norms = longer.key_norms if isinstance(longer, WholeCache) else None
    if key_norms is not None and chunks.serve(method, layout.at.layer, softmax.cap is not None):
        out = chunks.attend(method, queries, new.k, keys, key_norms, indices)
    else:
        out = one_strip(method, queries, keys, project, indices)
    return out, LayerCache(longer, state)


def extended(
    cache: LayerCache, new: KeySide
) -> tuple[WholeCache | RollingCache, KeySide, PerToken]:
    """Returns the cache with the new keys, all that the new tokens may see, and their indices."""
    assert isinstance(cache.keys, WholeCache | RollingCache)
    longer, stored = cache.keys.add(_stored(new))
    keys = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 1), stored)
    return longer, keys, _indices(keys)


def by_index(whole: Layout) -> Layout:
    """Restates each query's visible keys as indices in the document, since a cache moves slots."""
    start = jnp.arange(whole.at.index.shape[1]) - whole.at.index
    visible = jax.tree.map(lambda edge: edge - start, whole.visible)
    return dataclasses.replace(whole, visible=visible)


def _indices(keys: KeySide) -> PerToken:
    """Returns each key's index in its document, or -1 for an empty slot, which no query sees."""
    return jnp.where(keys.at.segment == 0, -1, keys.at.index)


def _first_tokens(keys: KeySide, count: int) -> KeySide:
    """The keys of index 0 to `count` - 1, with empty slots for those that are not there."""
    matches = _indices(keys)[:, None, :] == jnp.arange(count)[:, None]
    slots = matches.argmax(-1)
    picked = jax.tree.map(lambda x: jax.vmap(lambda row, some: row[..., some])(x, slots), keys)
    segment = jnp.where(matches.any(-1), picked.at.segment, 0)
    return picked._replace(at=dataclasses.replace(picked.at, segment=segment))


def _stored(keys: KeySide) -> KeySide:
    def store(x: Array) -> Array:
        return jnp.moveaxis(jnp.broadcast_to(x, (len(keys.k), *x.shape[1:])), 1, -1)

    return jax.tree.map(store, keys)


def _squeezed(stored: KeySide) -> KeySide:
    """Drops a batch axis of size 1. Otherwise XLA drops it after each write, copying the cache."""
    return stored._replace(k=stored.k[0], v=stored.v[0]) if len(stored.k) == 1 else stored


def _size(stored: KeySide) -> int:
    return stored.k.shape[-1]


def _join(*stored: KeySide) -> KeySide:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *stored)


def _empty(like: KeySide, size: int) -> KeySide:
    """Makes empty slots. Like padding, they have counts and lengths of 1, safe to divide by."""
    keys = jax.tree.map(lambda x: jnp.zeros((*x.shape[:-1], size), x.dtype), like)
    one = keys.at.index + 1
    return keys._replace(at=dataclasses.replace(keys.at, count=one, length=one))
