"""A decoding step that reads only those chunks of a long cache that can have any weight.

It uses the bound of `skipping.py`, with each key's own norm, which the cache keeps.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from posemb.attention import device
from posemb.attention.hooks import KeySide, QuerySide, as_strip, checked_bias
from posemb.attention.masks import Mask
from posemb.attention.skipping import NEGLIGIBLE, norms, own_logits
from posemb.attention.softmax import LOWEST, soft_capped, with_sink
from posemb.position import Keys, Outputs, PerToken, Position, Scores
from posemb.sequence import later_sums
from posemb.system import mesh

SIZE = 512
FEWEST = 8  # a smaller cache is quicker to read whole
MOST_NEEDED = 0.25  # so is one that needs a larger share of its chunks

KeyNorms = Float[Array, "batch kv_heads slots"]


def suit(k: Keys, mask: Mask, capacity: int) -> bool:
    """An accelerator would wait for its host at every chunk, and several devices for each other."""
    on_one_cpu = device.platform() == "cpu" and not mesh.partitions(k)
    return on_one_cpu and capacity >= FEWEST * SIZE and not mask.sinks


def serve(method: Position, layer: int, capped: bool) -> bool:
    """Whether the method is the usual softmax, with only a bias or gates added to its logits."""
    hooks = method.hooks(layer)
    # A soft cap applies to a whole `score`, so its gates could no longer be added afterwards.
    gated = "score_as_gates" in method.kernel_forms(layer) and not capped
    return not hooks & {"weights", "mix"} and (gated if "score" in hooks else "bias" in hooks)


def attend(
    method: Position,
    queries: QuerySide,
    own_keys: Keys,
    keys: KeySide,
    key_norms: KeyNorms,
    slots: PerToken,
) -> Outputs:
    (batch, count, heads, _), (_, length, key_heads, _) = queries.q.shape, keys.k.shape
    scale, cap, chunks = method.dims.scale, queries.softmax.cap, -(-length // SIZE)

    def by_key_head(x: Float[Array, "batch heads queries width"]) -> Array:
        return x.reshape(batch * key_heads, -1, x.shape[-1])

    terms, own_term = _terms(method, queries, keys, slots)
    own = own_logits(queries.q, own_keys, scale, cap)[..., None] + own_term
    q, terms, own = map(by_key_head, (queries.q.swapaxes(1, 2), terms, own))
    k, v = (jnp.moveaxis(x, 1, -1).reshape(len(q), -1, length) for x in (keys.k, keys.v))
    largest = abs(scale) * norms(q)[..., None] * _by_chunk(key_norms.reshape(len(q), 1, length))
    bound = soft_capped(largest, cap) + _by_chunk(terms) - own
    needed = ~(bound < NEGLIGIBLE - math.log(length)).all(1)

    def over(q: Array, k: Array, v: Array, terms: Array) -> tuple[Array, Array]:
        products = jnp.matmul(q, k, preferred_element_type=jnp.float32)
        logits = soft_capped(scale * products, cap) + terms
        return _softmax(logits, lambda weights: _mixed(weights, v))

    def read(head: Int[Array, ""], chunk: Int[Array, ""]) -> tuple[Array, Array]:
        start = jnp.minimum(chunk * SIZE, length - SIZE)  # so the last overlaps the one before
        some_k, some_v, some_terms = (
            lax.dynamic_slice(x, (head, 0, start), (1, x.shape[1], SIZE))[0] for x in (k, v, terms)
        )
        unread = start + jnp.arange(SIZE) >= chunk * SIZE
        return over(q[head], some_k, some_v, jnp.where(unread, some_terms, -jnp.inf))

    def visit(place: tuple[Array, Array, Bool[Array, ""]]) -> tuple[Array, Array]:
        nothing = jnp.zeros((q.shape[1], v.shape[1]), "f"), jnp.full((q.shape[1], 1), LOWEST, "f")
        return lax.cond(place[2], read, lambda *_: nothing, *place[:2])

    def by_chunks() -> tuple[Array, Array]:
        parts = lax.map(visit, (*jnp.divmod(jnp.arange(needed.size), chunks), needed.ravel()))
        outs, log_totals = (x.reshape(len(q), chunks, *x.shape[1:]) for x in parts)
        return _softmax(log_totals[..., 0].mT, lambda w: jnp.einsum("nqc,ncqd->nqd", w, outs))

    merged = lax.cond(needed.mean() <= MOST_NEEDED, by_chunks, lambda: over(q, k, v, terms))
    out, log_total = (x.reshape(batch, heads, count, -1).swapaxes(1, 2) for x in merged)
    if queries.softmax.sink is not None:
        out, _ = with_sink(out, log_total, queries.softmax.sink[..., None])
    return out.astype(keys.v.dtype)


def _terms(
    method: Position, queries: QuerySide, keys: KeySide, slots: PerToken
) -> tuple[Scores, Float[Array, "#heads 1 1"]]:
    """Returns what each pair adds to its logit, -inf if hidden, and what a query's own key adds."""
    strip, layer = as_strip(queries, keys, None, slots), keys.at.layer
    terms = checked_bias(method, strip.distance, layer).swapaxes(0, 1)
    if "score" in method.hooks(layer):
        gates = method.score_as_gates(keys.extras, keys.at).astype(jnp.float32)
        terms += later_sums(jnp.where(strip.mask, gates.mT[:, :, None], 0))
    own = checked_bias(method, jnp.zeros((1, 1), jnp.int32), layer)
    return jnp.where(strip.mask, terms, -jnp.inf), own


def _by_chunk(x: Float[Array, "heads rows slots"]) -> Float[Array, "heads rows chunks"]:
    """Takes each chunk's largest value."""
    x = jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % SIZE)), constant_values=-jnp.inf)
    return x.reshape(*x.shape[:2], -1, SIZE).max(-1)


def _mixed(
    weights: Float[Array, "*heads queries keys"], v: Float[Array, "*heads width keys"]
) -> Array:
    return jnp.einsum(
        "...qk,...dk->...qd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32
    )


def _softmax(logits: Array, mix: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Returns the mixture by the softmax of the last axis, and its log-sum-exp."""
    peak = jax.lax.stop_gradient(logits.max(-1, keepdims=True, initial=LOWEST))
    weights = jnp.exp(logits - peak)
    total = jnp.maximum(weights.sum(-1, keepdims=True), 1)  # only hidden keys give less
    return mix(weights) / total, peak + jnp.log(total)
