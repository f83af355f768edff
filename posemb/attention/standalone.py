"""Position methods inside a model of the user's own."""

import typing

import jax.numpy as jnp
from jax.typing import ArrayLike

from posemb.attention.case import Backend
from posemb.attention.device import true_precision
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask
from posemb.attention.paths import self_attention
from posemb.errors import require, require_choice
from posemb.position import Hidden, Keys, Outputs, Position, Project, Queries, Values


def embed(method: Position, x: Hidden, segments: ArrayLike | None = None) -> Hidden:
    """Apply the method to token embeddings, once, before the first layer."""
    layout = lay_out(method, Mask(method.dims.causal), x.shape, segments)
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
    backend: Backend = "auto",
) -> Outputs:
    """Self-attention over [batch, length, heads, width] arrays, causal if `method.dims` is.

    Segment 0 is padding. Methods that act on embeddings need `posemb.embed` as well.
    `project(x) -> (q, k)` gives the layer's projections to the methods that reuse them.
    """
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
    layout = lay_out(method, Mask(dims.causal), q.shape, segments).for_layer(layer)
    with true_precision(q.dtype):
        return self_attention(
            method,
            jnp.asarray(q),
            jnp.asarray(k),
            jnp.asarray(v),
            x,
            layout,
            None,
            backend,
            project,
        )
