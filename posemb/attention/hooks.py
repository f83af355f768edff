"""Attention as the hooks define it: some queries against their keys, with all logits in memory."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from posemb.attention.dropout import Noise, drop_weights
from posemb.attention.masks import Visible
from posemb.attention.softmax import PLAIN, Softmax, share_of_keys, soft_capped
from posemb.errors import require
from posemb.position import (
    At,
    Bias,
    Distances,
    Extras,
    Outputs,
    PerToken,
    Position,
    Project,
    Scores,
    Strip,
)

# The first query's slot less the first key's, if a visible pair's distance is that of its slots.
Offset = Int[Array, ""] | None


class QuerySide(NamedTuple):
    q: Array
    extras: Extras
    at: At
    visible: Visible
    softmax: Softmax = PLAIN
    noise: Noise | None = None


class KeySide(NamedTuple):
    k: Array
    v: Array
    extras: Extras
    at: At
    noise: Noise | None = None


def take(side: Any, start: int | Int[Array, ""], size: int) -> Any:
    """Slices `size` consecutive tokens from every array in a pytree."""
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size, axis=1), side)


def checked_bias(method: Position, distance: Distances, layer: int) -> Bias:
    bias, expected = method.bias(distance, layer), (method.dims.heads, *distance.shape)
    require(
        bias.shape == expected,
        f"{type(method).__name__}.bias must return [heads, *distance.shape], here {expected}, "
        f"but returned {bias.shape}.",
    )
    return bias.astype(jnp.float32)


class Weighed(NamedTuple):
    """A strip's attention weights and the steps that led to them, which diagnostics read."""

    strip: Strip
    bias: Scores | None
    scores: Scores  # with the bias
    weights: Scores


def as_strip(
    queries: QuerySide,
    keys: KeySide,
    project: Project | None = None,
    slots: PerToken | None = None,
    offset: Offset = None,
    on_tiles: bool = False,
) -> Strip:
    """Builds the `Strip` for the hooks. `slots` locates the keys if they do not start the row."""
    slots = jnp.arange(keys.k.shape[1])[None] if slots is None else slots
    mask = queries.visible.of(slots)[:, None]
    arrays = queries.q, keys.k, keys.v, keys.extras, queries.extras, mask
    strip = Strip(*arrays, queries.at, keys.at, project, on_tiles)
    object.__setattr__(strip, "_offset", offset)
    return strip


def biased_scores(
    method: Position, strip: Strip, cap: float | None
) -> tuple[Scores, Scores | None]:
    """Returns the logits, and the bias that is part of them."""
    scores, layer = soft_capped(method.score(strip), cap), strip.k_at.layer
    if "bias" not in method.hooks(layer):
        return scores, None
    bias = checked_bias(method, strip.distance, layer).swapaxes(0, 1)
    return scores + bias, bias


def weigh(
    method: Position,
    queries: QuerySide,
    keys: KeySide,
    project: Project | None = None,
    slots: PerToken | None = None,
) -> Weighed:
    strip = as_strip(queries, keys, project, slots)
    scores, bias = biased_scores(method, strip, queries.softmax.cap)
    weights = method.weights(strip, scores)
    if queries.softmax.sink is not None:
        weights *= share_of_keys(scores, strip.mask, queries.softmax.sink)
    return Weighed(strip, bias, scores, weights)


def one_strip(
    method: Position,
    queries: QuerySide,
    keys: KeySide,
    project: Project | None = None,
    slots: PerToken | None = None,
) -> Outputs:
    """Computes attention through the method's hooks. On whole inputs, this is dense attention."""
    strip, _, _, weights = weigh(method, queries, keys, project, slots)
    if queries.noise and keys.noise:
        weights = drop_weights(weights, queries.noise, keys.noise)
    return method.mix(strip, weights).astype(keys.v.dtype)
