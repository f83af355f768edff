"""Position methods inside a model of the user's own."""

import dataclasses
import typing

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from posemb.attention.cache import LayerCache, by_index, cached_attention, start_cache
from posemb.attention.case import Backend
from posemb.attention.device import true_precision
from posemb.attention.layout import Layout, lay_out
from posemb.attention.masks import Mask
from posemb.attention.paths import attend_sides, encoded_sides, self_attention
from posemb.errors import require, require_choice, require_positive
from posemb.position import Hidden, Keys, Outputs, Position, Project, Queries, Values


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """What one layer remembers while decoding. `Cache(4096)` is empty, with room for 4,096 tokens.

    It is a pytree, whose structure stays the same from the first `decode` on.
    """

    capacity: int = dataclasses.field(metadata={"static": True})
    _layer: LayerCache | None = None
    _layout: Layout | None = None  # of every token that has been or will be read
    _read: Int[Array, ""] | int = 0


def embed(
    method: Position,
    x: Hidden,
    segments: ArrayLike | None = None,
    *,
    positions: ArrayLike | None = None,
    key: PRNGKeyArray | None = None,
    cache: Cache | None = None,
) -> Hidden:
    """Apply the method to token embeddings, once, before the first layer.

    While decoding, give any layer's `cache` as it was before these tokens.
    """
    if cache is None:
        mask = Mask(method.dims.causal)
        layout = lay_out(method, mask, x.shape, segments, key=key, positions=positions)
    else:
        require(
            positions is None and key is None,
            "A cache counts the positions itself. Leave out `positions` and `key`.",
        )
        layout = _whole(method, cache, x.shape, segments, None).part(cache._read, x.shape[1])
    return method.embed(x, layout.at).astype(x.dtype)


def attend(
    method: Position,
    q: Queries,
    k: Keys,
    v: Values,
    x: Hidden | None = None,
    layer: int = 0,
    segments: ArrayLike | None = None,
    project: Project | None = None,
    *,
    positions: ArrayLike | None = None,
    mask: Mask | None = None,
    key: PRNGKeyArray | None = None,
    backend: Backend = "auto",
) -> Outputs:
    """Self-attention over [batch, length, heads, width] arrays, causal if `method.dims` is.

    Segment 0 is padding. Methods that act on embeddings need `posemb.embed` as well.
    `project(x) -> (q, k)` gives the layer's projections to the methods that reuse them.
    `positions` are [batch or 1, length] integers, in place of each token's index in its document.
    A method that draws its positions in training needs a `key`, the same in all layers of a step.
    """
    q, k, v = _checked(method, q, k, v, layer, backend)
    layout = lay_out(method, _mask(method, mask), q.shape, segments, key=key, positions=positions)
    with true_precision(q.dtype):
        return self_attention(method, q, k, v, x, layout.for_layer(layer), None, backend, project)


def decode(
    method: Position,
    q: Queries,
    k: Keys,
    v: Values,
    cache: Cache,
    x: Hidden | None = None,
    layer: int = 0,
    *,
    segments: ArrayLike | None = None,
    project: Project | None = None,
    mask: Mask | None = None,
    backend: Backend = "auto",
) -> tuple[Outputs, Cache]:
    """`attend` for the tokens after those in the cache, and the cache with them added.

    The first call reads the prompts, on `backend`. Only it takes `segments`, to pad on the left.
    Under jit nothing can be refused, so tokens past the capacity and other padding give NaN.
    """
    q, k, v = _checked(method, q, k, v, layer, backend)
    whole, count = _whole(method, cache, q.shape, segments, mask), q.shape[1]
    layout = whole.part(cache._read, count).for_layer(layer)
    with true_precision(q.dtype):
        if cache._layer is None:
            queries, keys, state = encoded_sides(method, q, k, v, x, layout)
            out = attend_sides(method, queries, keys, layout, None, backend, project)
            kept = start_cache(LayerCache(keys, state), whole.mask, cache.capacity)
            whole = by_index(whole)
        else:
            out, kept = cached_attention(method, q, k, v, x, layout, cache._layer, project)
    read = jnp.asarray(cache._read + count)
    sound = _padded_on_the_left(whole) & (read <= cache.capacity)
    out = jnp.where(sound[:, None, None, None], out, jnp.nan)
    return out, Cache(cache.capacity, kept, whole, read)


def _whole(
    method: Position,
    cache: Cache,
    shape: tuple[int, ...],
    segments: ArrayLike | None,
    mask: Mask | None,
) -> Layout:
    """All the tokens that the cache has room for, once it is known that these ones fit."""
    require(isinstance(cache, Cache), f"cache must be a posemb.Cache, not {type(cache).__name__}.")
    require(method.dims.causal, "Only causal attention decodes. Build the method with causal=True.")
    read = 0 if isinstance(cache._read, jax.core.Tracer) else int(cache._read)
    require(
        read + shape[1] <= cache.capacity,
        f"{read + shape[1]} tokens do not fit a cache of {cache.capacity}. Use a larger one.",
    )
    if cache._layout is not None:
        require(segments is None, "Only the first call with a cache takes `segments`.")
        require(
            mask in (None, cache._layout.mask),
            f"This cache began with {cache._layout.mask}, and keeps it. Leave out `mask`.",
        )
        return cache._layout
    if segments is not None:
        require(
            jnp.shape(segments) == shape[:2],
            f"segments must have the input's shape {shape[:2]}, not {jnp.shape(segments)}.",
        )
        segments = jnp.pad(segments, ((0, 0), (0, cache.capacity - shape[1])), mode="edge")
    whole = lay_out(method, _mask(method, mask), (shape[0], cache.capacity), segments)
    sound = _padded_on_the_left(whole).all()
    require(
        isinstance(sound, jax.core.Tracer) or sound,
        "Each row to decode must be one prompt, with any padding (segment 0) on its left.",
    )
    return whole


def _padded_on_the_left(whole: Layout) -> Bool[Array, " #batch"]:
    return whole.documents.segment[:, -1] == 1


def _mask(method: Position, mask: Mask | None) -> Mask:
    causal = method.dims.causal
    mask = Mask(causal) if mask is None else mask
    require(
        isinstance(mask, Mask) and mask.causal == causal,
        f"For this method's Dims, mask must be a posemb.Mask with causal={causal}. "
        "Give padding and packing as `segments`.",
    )
    require_positive(window=mask.window, block=mask.block, sinks=mask.sinks)
    require(not mask.sinks or mask.reach is not None, "sinks need a window or a block. Set one.")
    return mask


def _checked(
    method: Position, q: Queries, k: Keys, v: Values, layer: int, backend: Backend
) -> tuple[Queries, Keys, Values]:
    require_choice("backend", backend, typing.get_args(Backend))
    dims, tokens = method.dims, q.shape[:2]
    shapes = (q.shape, k.shape, v.shape[:-1])
    expected = (
        (*tokens, dims.heads, dims.head_width),
        (*tokens, dims.kv_heads, dims.head_width),
        (*tokens, dims.kv_heads),
    )
    require(
        shapes == expected,
        f"For this method's Dims, q must be {expected[0]}, and k and v {expected[1]}: "
        f"[batch, length, heads, head_width]. They are {q.shape}, {k.shape} and {v.shape}.",
    )
    require(0 <= layer < dims.layers, f"layer must be from 0 to {dims.layers - 1}, not {layer}.")
    require(
        q.dtype == k.dtype == v.dtype and q.dtype in (jnp.float32, jnp.bfloat16),
        f"q, k and v must all be float32 or all bfloat16, not {q.dtype}, {k.dtype}, {v.dtype}.",
    )
    return jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
