"""Position methods inside a model of the user's own."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from posemb.attention.cache import LayerCache, by_index, cached_attention, start_cache
from posemb.attention.device import true_precision
from posemb.attention.dispatch import attend_sides, encoded_sides, self_attention
from posemb.attention.layout import Layout, lay_out
from posemb.attention.masks import Mask
from posemb.config.schema import BACKENDS
from posemb.errors import require, require_choice, require_positive
from posemb.position import Hidden, Keys, Outputs, Position, Project, Queries, Values


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """Holds one layer's keys and values between calls to `decode`.

    `Cache(4096)` is an empty cache with room for 4,096 tokens. Each layer needs its own. It is a
    pytree, whose structure stays the same from the first `decode` on.
    """

    capacity: int = dataclasses.field(metadata={"static": True})
    """The most tokens that the cache can take, including the prompt and its padding."""
    _layer: LayerCache | None = None
    _layout: Layout | None = None  # covers the whole capacity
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
    """Applies a position method to token embeddings. Call it once, before the first layer.

    Methods that act only in attention return the embeddings unchanged.

    Args:
        method: The position method.
        x: The token embeddings, as `[batch, tokens, width]`.
        segments: The same as for `attend`.
        positions: The same as for `attend`.
        key: The same as for `attend`.
        cache: While decoding, any layer's cache as it was before these tokens. It replaces
            `positions` and `key`.

    Returns:
        The embeddings, in the shape and dtype of `x`.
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
    backend: str = "auto",
) -> Outputs:
    """Runs one layer's self-attention with a position method, in a model of your own.

    Also call `embed` once before the first layer, and `method.constrain()` after each optimiser
    step. `examples/nnx_model.py` is a whole model.

    Tiles and kernels support only reverse-mode differentiation. On several devices, the `pallas`
    and `splash` backends are used only under `jax.shard_map(..., check_vma=False)`.

    Args:
        method: The position method. Attention is causal if `method.dims.causal` is true.
        q: The queries, as `[batch, tokens, heads, head_width]`, in float32 or bfloat16.
        k: The keys, as `[batch, tokens, kv_heads, head_width]`, in the same dtype.
        v: The values, as `[batch, tokens, kv_heads, width]`, in the same dtype.
        x: The layer's input, as `[batch, tokens, width]`. Methods such as `fox` need it.
        layer: The layer's number, counted from 0.
        segments: Each token's document within its row, as `[batch, tokens]` integers. 0 is padding.
            By default each row is one document.
        project: A function from any input like `x` to the layer's `(q, k)`. Methods that reuse the
            layer's matrices, such as `deberta`, need it.
        positions: `[batch or 1, tokens]` integers to use in place of each token's index in its
            document. Give `embed` the same ones. A bias then runs in strips. The mask and
            `At.length` still count tokens, and a method that reads no positions is unaffected.
        mask: A `Mask`, to add a window, blocks or sinks.
        key: A random key, for a method that draws its positions in training. Give `embed` and every
            layer the same key in one step.
        backend: `"dense"`, `"strips"`, `"tiles"`, `"pallas"`, `"cudnn"` or `"splash"`. `"auto"`
            chooses one that suits the device and the method.

    Returns:
        The attention output, as `[batch, tokens, heads, width]`. Padding gets zeros.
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
    backend: str = "auto",
) -> tuple[Outputs, Cache]:
    """Runs one layer's causal self-attention for new tokens, and adds them to a cache.

    The first call reads the prompts, and later calls take the tokens that follow. The result equals
    one pass of `attend` over as many tokens as the cache has room for, so a method that depends on
    the document's length uses the cache's capacity as that length.

    A full cache, or padding anywhere but on the left, raises `UsageError`. Under `jax.jit` no error
    can be raised, so they give NaN instead.

    Args:
        method: The position method.
        q: The new tokens' queries, as for `attend`.
        k: The new tokens' keys.
        v: The new tokens' values.
        cache: This layer's cache. Start with `Cache(capacity)`.
        x: The layer's input, as for `attend`.
        layer: The layer's number, counted from 0.
        segments: In the first call only: 0 for padding on the left, and 1 for the prompt.
        project: The same as for `attend`.
        mask: The same as for `attend`. The cache keeps the first call's mask.
        backend: The backend that reads the prompts.

    Returns:
        The new tokens' attention output, and the cache to pass to the next call.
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
    """Checks that the new tokens fit, and returns the layout of the cache's whole capacity."""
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
    method: Position, q: Queries, k: Keys, v: Values, layer: int, backend: str
) -> tuple[Queries, Keys, Values]:
    require_choice("backend", backend, BACKENDS)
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
