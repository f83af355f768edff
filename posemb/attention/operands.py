"""The inputs of tiles and kernels, which take a method's terms as plain arrays."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from posemb.attention.hooks import KeySide, QuerySide, as_strip, checked_bias
from posemb.attention.masks import Mask, Visible
from posemb.attention.softmax import LOWEST, PLAIN, Softmax, share_of_keys, soft_capped
from posemb.errors import require
from posemb.position import (
    Channels,
    Keys,
    LogGates,
    Outputs,
    PerToken,
    Position,
    Queries,
    Reflections,
    Values,
    per_query_head,
)

# A bias, indexed by query slot minus key slot, from 1 - keys to queries - 1.
Table = Float[Array, "heads distances"]
GATE_STEP = 16
# A lower log gate leaves earlier keys no weight either, and would make running sums inexact.
LOWEST_GATE = -4096


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operands:
    """The logit is scale x q.k, soft-capped if asked, with any of the fields from `table` on."""

    q: Queries
    k: Keys
    v: Values
    visible: Visible
    mask: Mask = dataclasses.field(metadata={"static": True})
    scale: float = dataclasses.field(metadata={"static": True})
    segments: PerToken | None = None  # if rows may hold padding or several documents
    softmax: Softmax = PLAIN
    table: Table | None = None
    log_gates: LogGates | None = None  # a pair gets those after its key, up to its query's own
    factors: tuple[Channels, Channels] | None = None  # a pair gets their inner product
    pair_bias: Float[Array, "1 heads queries keys"] | None = None
    reflections: Reflections | None = None  # q passes through those after the key, up to its own
    # The part of `visible`, sinks aside, that has any weight, as [batch, heads, queries] arrays.
    # A backend may skip the rest.
    kept: Visible | None = None


def with_terms(
    x: Operands, method: Position, hooks: frozenset[str], queries: QuerySide, keys: KeySide
) -> Operands:
    """Calls the named hooks and forms of the method, and adds their results to the operands."""
    at, (batch, length, heads, _) = keys.at, x.q.shape

    def shaped(hook: str, array: Array, *shape: int) -> Array:
        require(
            array.shape in (shape, (1, *shape[1:])),
            f"{type(method).__name__}.{hook} must give the shape {shape}, not {array.shape}.",
        )
        return jnp.broadcast_to(array, shape).astype(jnp.float32)

    if "bias" in hooks:
        distance = jnp.arange(0 if x.mask.causal else 1 - length, length)
        table = checked_bias(method, distance, at.layer)
        table = jnp.pad(table, ((0, 0), (2 * length - 1 - len(distance), 0)))
        x = dataclasses.replace(x, table=table)
    if "score_as_gates" in hooks:
        gates = jnp.maximum(method.score_as_gates(keys.extras, at), LOWEST_GATE)
        x = dataclasses.replace(x, log_gates=shaped("score_as_gates", gates, batch, length, heads))
    if "score_as_reflections" in hooks:
        x = dataclasses.replace(x, reflections=method.score_as_reflections(keys.extras, at))
    if "bias_as_slopes" in hooks:
        slopes = shaped("bias_as_slopes", method.bias_as_slopes(at.layer), heads)
        gates = jnp.zeros((batch, length, heads)) if x.log_gates is None else x.log_gates
        x = dataclasses.replace(x, log_gates=gates - slopes)
    if "bias_as_product" in hooks:
        a, b = method.bias_as_product(at)
        a, b = (shaped("bias_as_product", c, batch, length, heads, a.shape[-1]) for c in (a, b))
        x = dataclasses.replace(x, factors=(a, b))
    if "score_as_bias" in hooks:
        first_row = as_strip(*jax.tree.map(lambda array: array[:1], (queries, keys)))
        bias = shaped("score_as_bias", method.score_as_bias(first_row), 1, heads, length, length)
        x = dataclasses.replace(x, pair_bias=bias)
    return x


def running_sum(log_gates: LogGates) -> tuple[LogGates, LogGates]:
    """Returns a cumulative sum in two parts: multiples of 16, and a small remainder.

    The multiples add exactly up to 2^28, whereas one float32 would be off by 0.1 at a million
    tokens. The remainder carries the whole gradient.
    """

    def rounded(x: Array) -> Array:
        return jnp.round(jax.lax.stop_gradient(x) / GATE_STEP) * GATE_STEP

    coarse = rounded(log_gates)
    fine = log_gates - coarse
    carries = jnp.diff(rounded(jnp.cumsum(fine, 1)), axis=1, prepend=0.0)
    return jnp.cumsum(coarse + carries, 1), jnp.cumsum(fine - carries, 1)


def dense_reference(x: Operands) -> Outputs:
    """Computes attention from the operands pair by pair in float32, to test kernels against."""
    q, k, v = (per_query_head(a, x.q.shape[2]).astype(jnp.float32) for a in (x.q, x.k, x.v))
    i, j = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
    sees = x.visible.of(j[None])[:, None]
    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest") * x.scale
    logits = soft_capped(logits, x.softmax.cap)
    if x.table is not None:
        logits += x.table[:, i - j + len(j) - 1]
    if x.log_gates is not None:
        later = jnp.where(j < i, jnp.roll(x.log_gates, -1, 1).mT[:, :, None], 0)
        logits += jax.lax.cumsum(later, 3, reverse=True)
    if x.factors is not None:
        logits += jnp.einsum("bqhd,bkhd->bhqk", *x.factors, precision="highest")
    if x.pair_bias is not None:
        logits += x.pair_bias
    weights = jax.nn.softmax(jnp.where(sees, logits, LOWEST)) * sees
    if x.softmax.sink is not None:
        weights *= share_of_keys(logits, sees, x.softmax.sink)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision="highest").astype(x.v.dtype)
