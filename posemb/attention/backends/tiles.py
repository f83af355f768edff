"""Attention by square tiles, with an online softmax and a backward pass that recomputes.

Tiles on one diagonal cover the same distances, so a bias and its gradient are built once per
diagonal, from one value per head and distance.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from posemb.attention import device
from posemb.attention.backends import _hooked
from posemb.attention.backends._reflected import in_reflected_tiles
from posemb.attention.masks import Visible
from posemb.attention.operands import Operands, running_sum
from posemb.attention.softmax import LOWEST, sink_gradient, soft_capped, with_sink
from posemb.attention.spec import FEATURES, HOOKED, Backend, Spec
from posemb.attention.tile_schedule import Scalar, Step, Tiling, Walk, toeplitz
from posemb.position import Outputs, per_query_head

# Gates seldom keep more keys than this, so on long rows they are tiled as such a window would be.
GATES_REACH, LONG_GATED = 1024, 32768


def attend(x: Operands, tiling: Tiling | None = None) -> Outputs:
    if x.reflections:
        return in_reflected_tiles(x, x.reflections, tiling)
    batch, length, heads, width = x.q.shape
    if x.kept and not tiling and device.platform() == "cpu":
        # Heads that shared their keys would share their steps, and wait for the farthest-seeing.
        x = dataclasses.replace(x, k=per_query_head(x.k, heads), v=per_query_head(x.v, heads))
    key_heads = x.k.shape[2]
    q, biases, sums = x.q.reshape(batch, length, key_heads, -1, width), None, None
    # Every array has its key heads on the same axis.
    if x.table is not None:
        biases = x.table.reshape(1, 1, key_heads, -1, x.table.shape[1])
    if x.log_gates is not None:
        sums = tuple(part.reshape(q.shape[:4]) for part in running_sum(x.log_gates))
    sink = x.softmax.sink
    if sink is not None:
        sink = jnp.broadcast_to(sink, (batch, length, heads)).reshape(*q.shape[:4], 1)
        if sums:  # `_logits` leaves out the query's remainder, so the sink must too
            sink -= lax.stop_gradient(sums[1])[..., None]
    plan = _Plan(tiling or _default_tiling(x), x.scale, x.softmax.cap, device.precision(x.v.dtype))
    kept = jax.tree.map(lambda edge: edge.mT.reshape(q.shape[:4]), x.kept)
    out = _attend(plan, q, x.k, x.v, biases, sums, sink, kept, x.visible)
    return out.reshape(*x.q.shape[:3], -1)


class _Plan(NamedTuple):
    tiling: Tiling
    scale: float
    cap: float | None
    precision: str | None  # the backward pass is traced outside the caller's setting


def _default_tiling(x: Operands) -> Tiling:
    (batch, queries, heads, _), (_, keys, key_heads, _) = x.q.shape, x.k.shape
    reach = min(queries, keys, keys if x.mask.reach is None else x.mask.reach + 1)
    if x.kept and x.log_gates is not None and queries >= LONG_GATED and device.platform() == "cpu":
        reach = GATES_REACH
    tiling = device.tiling(batch, heads, key_heads, queries, reach, x.kept is not None)
    if not x.mask.sinks:
        return tiling
    # Every diagonal has a tile of sinks, and pays for a whole run to reach it.
    return dataclasses.replace(tiling, run=min(tiling.run, -(-reach // tiling.size)))


def _product(spec: str, a: Array, b: Array) -> Array:
    """Multiplies the matrices of a step's tiles, accumulating in float32."""
    a3, b3 = a.astype(b.dtype).reshape(-1, *a.shape[3:]), b.reshape(-1, *b.shape[3:])
    out = jnp.einsum(spec, a3, b3, preferred_element_type=jnp.float32)
    return out.reshape(*a.shape[:3], *out.shape[1:])


def _by_head(walk: Walk, x: Array) -> Array:
    """Gives the query heads that share a key head their own axis, before the tile's two."""
    return x.reshape(*x.shape[:3], -1, walk.tiling.size, walk.tiling.size)


def _cut_sums(walk: Walk, sums: Any) -> Any:
    """Tiles the gates' running sums: the coarse part for queries, and both parts for keys."""
    return sums and (walk.cut_queries(sums[0][..., None]), *(walk.cut_keys(x).mT for x in sums))


def _scores(walk: Walk, plan: _Plan, q: Array, k: Array) -> Array:
    return soft_capped(_by_head(walk, _product("nqd,nkd->nqk", q, k)) * plan.scale, plan.cap)


def _logits(walk: Walk, step: Step, scores: Array, bias: Array | None, sums: Any) -> Array:
    logits, stacked = scores, (*scores.shape[:3], -1, walk.tiling.size)
    if bias is not None:
        logits += bias
    if sums:  # the query's own remainder is the same for all its keys, so it cancels
        coarse, fine = (walk.read(x, walk.key_corner(step))[..., None, :] for x in sums[1:])
        own = walk.read(sums[0], walk.query_corner(step)).reshape(*logits.shape[:-1], 1)
        logits += (own - coarse) - fine
    return jnp.where(walk.mask(step), logits, -jnp.inf).reshape(stacked)


def _diagonal_biases(walk: Walk, biases: Array, diagonal: Scalar) -> Array:
    return lax.dynamic_slice_in_dim(biases, walk.bias_start(diagonal), 2 * walk.tiling.size - 1, -1)


def _walk(plan: _Plan, visible: Visible, kept: Visible | None, k: Array) -> Walk:
    return Walk(plan.tiling, kept._replace(sinks=visible.sinks) if kept else visible, *k.shape[:2])


def _forward(plan: _Plan, visible: Visible, *arrays: Any) -> Any:
    q, k, v, biases, sums, kept = arrays
    walk = _walk(plan, visible, kept, k)
    q, k, v, sums = walk.cut_queries(q), walk.cut_keys(k), walk.cut_keys(v), _cut_sums(walk, sums)
    biases = None if biases is None else walk.pad_biases(biases)

    def visit_diagonal(diagonal: Scalar, carry: Any) -> Any:
        bias = None if biases is None else toeplitz(_diagonal_biases(walk, biases, diagonal))

        def visit(step: Step, carry: Any) -> Any:
            here, there = walk.query_corner(step), walk.key_corner(step)
            out, peak, total = (walk.read(x, here) for x in carry)
            scores = _scores(walk, plan, walk.read(q, here), walk.read(k, there))
            logits = _logits(walk, step, scores, bias, sums)
            new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
            weights, fade = jnp.exp(logits - new_peak), jnp.exp(peak - new_peak)
            out = out * fade + _product("nqk,nkd->nqd", weights, walk.read(v, there))
            total = total * fade + weights.sum(-1, keepdims=True)
            new = zip(carry, (out, new_peak, total), strict=True)
            return tuple(walk.write(x, here, value) for x, value in new)

        return walk.along(diagonal, visit, carry)

    column = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
    empty = (jnp.zeros((*q.shape[:-1], v.shape[-1]), jnp.float32), column + LOWEST, column)
    out, peak, total = walk.over_diagonals(visit_diagonal, empty)
    total = jnp.where(total == 0, 1, total)
    out, log_total = (out / total).astype(v.dtype), peak + jnp.log(total)
    return walk.join_queries(out), walk.join_queries(log_total)


def _backward(plan: _Plan, visible: Visible, *arrays: Any) -> Any:
    q, k, v, biases, sums, kept, out, log_total, d_out = arrays
    walk = _walk(plan, visible, kept, k)
    expected = jnp.einsum("...d,...d", out, d_out, preferred_element_type=jnp.float32)[..., None]
    q, d_out, log_total, expected = map(walk.cut_queries, (q, d_out, log_total, expected))
    k, v, sums = walk.cut_keys(k), walk.cut_keys(v), _cut_sums(walk, sums)
    biases = None if biases is None else walk.pad_biases(biases)
    # Key gradients are gathered transposed, which spares transposing each tile of weights.
    q_t, d_out_t = q.mT, d_out.mT

    def visit_diagonal(diagonal: Scalar, carry: Any) -> Any:
        *grads, d_biases = carry
        bias = d_bias = None
        if biases is not None:
            bias, sum_diagonals = jax.vjp(toeplitz, _diagonal_biases(walk, biases, diagonal))
            d_bias = jnp.zeros_like(bias)

        def visit(step: Step, carry: Any) -> Any:
            dq, dk_t, dv_t, d_sums, d_bias = carry
            here, there = walk.query_corner(step), walk.key_corner(step)
            keys = walk.read(k, there)
            scores = _scores(walk, plan, walk.read(q, here), keys)
            logits = _logits(walk, step, scores, bias, sums)
            weights = jnp.exp(logits - walk.read(log_total, here))
            d_weights = _product("nqd,nkd->nqk", walk.read(d_out, here), walk.read(v, there))
            d_logits = weights * (d_weights - walk.read(expected, here))
            if d_bias is not None:
                d_bias += _by_head(walk, d_logits).sum((0, 1), keepdims=True)
            if d_sums:
                d_sums = (
                    walk.add(d_sums[0], here, d_logits.sum(-1, keepdims=True)),
                    walk.add(d_sums[1], there, _by_head(walk, d_logits).sum(-2)),
                )
            if plan.cap:
                d_logits *= 1 - (scores.reshape(logits.shape) / plan.cap) ** 2
            weights, d_logits = weights.astype(v.dtype), d_logits.astype(k.dtype)
            return (
                walk.add(dq, here, _product("nqk,nkd->nqd", d_logits, keys)),
                walk.add(dk_t, there, _product("ndq,nqk->ndk", walk.read(q_t, here), d_logits)),
                walk.add(dv_t, there, _product("ndq,nqk->ndk", walk.read(d_out_t, here), weights)),
                d_sums,
                d_bias,
            )

        *grads, d_bias = walk.along(diagonal, visit, (*grads, d_bias))
        if biases is not None:
            summed = _diagonal_biases(walk, d_biases, diagonal) + sum_diagonals(d_bias)[0]
            start = walk.bias_start(diagonal)
            d_biases = lax.dynamic_update_slice_in_dim(d_biases, summed, start, -1)
        return (*grads, d_biases)

    like = q, k.mT, v.mT, sums and sums[:2], biases
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), like)
    dq, dk_t, dv_t, d_sums, d_biases = walk.over_diagonals(visit_diagonal, zeros)
    if d_sums:  # without a sink, the row sums only cancel `out`'s rounding error in the column sums
        d_fine = walk.join_queries(d_sums[0])[..., 0] - walk.join_keys(d_sums[1].mT)
        d_sums = jnp.zeros_like(d_fine), d_fine
    return (
        walk.join_queries(dq * plan.scale).astype(q.dtype),
        walk.join_keys(dk_t.mT * plan.scale).astype(k.dtype),
        walk.join_keys(dv_t.mT).astype(v.dtype),
        None if biases is None else walk.unpad_biases(d_biases),
        d_sums,
    )


def _over_key_heads(function: Callable[..., Any], groups: int, arrays: Any, results: Any) -> Any:
    """Fill `results` from `groups` key heads at a time, so that scratch arrays stay small."""
    key_heads = arrays[0].shape[2]
    if groups == key_heads:
        return function(*arrays)

    def visit(i: Scalar, results: Any) -> Any:
        some = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, i * groups, groups, 2), arrays)
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, i * groups, 2),
            results,
            function(*some),
        )

    return lax.fori_loop(0, key_heads // groups, visit, results)


def _attend_and_save(plan: _Plan, *inputs: Any) -> tuple[Array, Any]:
    *arrays, sink, kept, visible = inputs
    q, _, v = arrays[:3]
    forward = functools.partial(_forward, plan, visible)
    empty = jnp.zeros((*q.shape[:-1], v.shape[-1]), v.dtype), jnp.zeros((*q.shape[:-1], 1), "f")
    with jax.default_matmul_precision(plan.precision):
        out, log_total = _over_key_heads(forward, plan.tiling.groups, (*arrays, kept), empty)
    if sink is not None:
        out, log_total = with_sink(out, log_total, sink)
    return out, (inputs, out, log_total)


def _gradients(plan: _Plan, saved: Any, d_out: Array) -> Any:
    (*arrays, sink, kept, visible), out, log_total = saved
    backward = functools.partial(_backward, plan, visible)
    empty = jax.tree.map(jnp.zeros_like, tuple(arrays))
    with jax.default_matmul_precision(plan.precision):
        gradients = _over_key_heads(
            backward, plan.tiling.groups, (*arrays, kept, out, log_total, d_out), empty
        )
    d_sink = None if sink is None else sink_gradient(out, log_total, sink, d_out)
    return *gradients, d_sink, None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(plan: _Plan, *inputs: Any) -> Array:
    return _attend_and_save(plan, *inputs)[0]


_attend.defvjp(_attend_and_save, _gradients)


def _limit(spec: Spec, forms: frozenset[str]) -> str | None:
    if {"bias", "score_as_reflections"} <= forms:
        return "it cannot combine a bias with reflections"
    if forms & HOOKED and forms - HOOKED - {"bias"}:
        return "it can call the method's hooks only if its `score` is pairwise"
    if "weights_as_sticks" in forms and spec.learned_sinks:
        return "it cannot combine sticks with learned sinks"
    return None


BACKEND = Backend(
    platforms={"cpu", "gpu", "tpu"},
    features=FEATURES.keys() - {"dropout", "typed_sharding"},
    with_hooks=_hooked.attend,
    kernel=attend,
    forms={"bias", "score_as_gates", "score_as_reflections", *HOOKED},
    limit=_limit,
)
