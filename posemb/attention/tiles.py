"""Attention by square tiles, with an online softmax and a backward pass that recomputes.

Tiles on one diagonal cover the same distances, so a bias and its gradient are built once per
diagonal, from one value per head and distance.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from posemb.attention.masks import Visible
from posemb.attention.walk import Scalar, Step, Tiling, Walk, toeplitz
from posemb.position import Keys, Outputs, Queries, Values

# A running maximum starts here and not at -inf, so that rows with no visible key stay finite.
LOWEST = float(jnp.finfo(jnp.float32).min)


def in_tiles(
    q: Queries,
    k: Keys,
    v: Values,
    biases: Float[Array, "heads distances"] | None,
    visible: Visible,
    scale: float,
    tiling: Tiling,
) -> Outputs:
    """`biases` runs over query slot minus key slot, from -(keys - 1) to queries - 1."""
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    if biases is not None:
        # Give the key heads the same axis as in q, k and v.
        biases = biases.reshape(1, 1, k.shape[2], -1, biases.shape[1])
    out = _attend(tiling, scale, grouped, k, v, biases, visible)
    return out.reshape(*q.shape[:3], v.shape[3])


def _product(spec: str, a: Array, b: Array) -> Array:
    """Matrix products over a step's tiles, accumulated in float32."""
    precision = lax.Precision.HIGHEST if b.dtype == jnp.float32 else None
    a3, b3 = a.astype(b.dtype).reshape(-1, *a.shape[3:]), b.reshape(-1, *b.shape[3:])
    out = jnp.einsum(spec, a3, b3, precision=precision, preferred_element_type=jnp.float32)
    return out.reshape(*a.shape[:3], *out.shape[1:])


def _by_head(walk: Walk, x: Array) -> Array:
    """[rows, run, groups, shared x size, size] with the shared heads on their own axis."""
    return x.reshape(*x.shape[:3], -1, walk.tiling.size, walk.tiling.size)


def _logits(walk: Walk, step: Step, q: Array, k: Array, bias: Array | None, scale: float) -> Array:
    products = _product("nqd,nkd->nqk", q, k)
    logits = _by_head(walk, products) * scale
    if bias is not None:
        logits += bias
    return jnp.where(walk.mask(step)[:, :, None, None], logits, -jnp.inf).reshape(products.shape)


def _diagonal_biases(walk: Walk, biases: Array, diagonal: Scalar) -> Array:
    return lax.dynamic_slice_in_dim(biases, walk.bias_start(diagonal), 2 * walk.tiling.size - 1, -1)


def _forward(walk: Walk, scale: float, q: Array, k: Array, v: Array, biases: Array | None) -> Any:
    q, k, v = walk.cut_queries(q), walk.cut_keys(k), walk.cut_keys(v)
    biases = None if biases is None else walk.pad_biases(biases)

    def visit_diagonal(diagonal: Scalar, carry: Any) -> Any:
        bias = None if biases is None else toeplitz(_diagonal_biases(walk, biases, diagonal))

        def visit(step: Step, carry: Any) -> Any:
            here, there = walk.query_corner(step), walk.key_corner(step)
            out, peak, total = (walk.read(x, here) for x in carry)
            logits = _logits(walk, step, walk.read(q, here), walk.read(k, there), bias, scale)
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
    return walk.join_queries((out / total).astype(v.dtype)), walk.join_queries(
        peak + jnp.log(total)
    )


def _backward(walk: Walk, scale: float, *arrays: Any) -> Any:
    q, k, v, biases, out, log_total, d_out = arrays
    expected = (out.astype(jnp.float32) * d_out).sum(-1, keepdims=True)
    q, d_out, log_total, expected = map(walk.cut_queries, (q, d_out, log_total, expected))
    k, v = walk.cut_keys(k), walk.cut_keys(v)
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
            dq, dk_t, dv_t, d_bias = carry
            here, there = walk.query_corner(step), walk.key_corner(step)
            keys = walk.read(k, there)
            logits = _logits(walk, step, walk.read(q, here), keys, bias, scale)
            weights = jnp.exp(logits - walk.read(log_total, here))
            d_weights = _product("nqd,nkd->nqk", walk.read(d_out, here), walk.read(v, there))
            d_logits = weights * (d_weights - walk.read(expected, here))
            if d_bias is not None:
                d_bias += _by_head(walk, d_logits).sum((0, 1), keepdims=True)
            weights, d_logits = weights.astype(v.dtype), d_logits.astype(k.dtype)
            return (
                walk.add(dq, here, _product("nqk,nkd->nqd", d_logits, keys)),
                walk.add(dk_t, there, _product("ndq,nqk->ndk", walk.read(q_t, here), d_logits)),
                walk.add(dv_t, there, _product("ndq,nqk->ndk", walk.read(d_out_t, here), weights)),
                d_bias,
            )

        *grads, d_bias = walk.along(diagonal, visit, (*grads, d_bias))
        if biases is not None:
            summed = _diagonal_biases(walk, d_biases, diagonal) + sum_diagonals(d_bias)[0]
            start = walk.bias_start(diagonal)
            d_biases = lax.dynamic_update_slice_in_dim(d_biases, summed, start, -1)
        return (*grads, d_biases)

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), (q, k.mT, v.mT, biases))
    dq, dk_t, dv_t, d_biases = walk.over_diagonals(visit_diagonal, zeros)
    return (
        walk.join_queries(dq * scale).astype(q.dtype),
        walk.join_keys(dk_t.mT * scale).astype(k.dtype),
        walk.join_keys(dv_t.mT).astype(v.dtype),
        None if biases is None else walk.unpad_biases(d_biases),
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


def _attend_and_save(tiling: Tiling, scale: float, *inputs: Any) -> tuple[Array, Any]:
    q, k, v, biases, visible = inputs
    forward = functools.partial(_forward, Walk(tiling, visible, *k.shape[:2]), scale)
    empty = jnp.zeros((*q.shape[:-1], v.shape[-1]), v.dtype), jnp.zeros((*q.shape[:-1], 1), "f")
    out, log_total = _over_key_heads(forward, tiling.groups, (q, k, v, biases), empty)
    return out, (inputs, out, log_total)


def _gradients(tiling: Tiling, scale: float, saved: Any, d_out: Array) -> Any:
    (q, k, v, biases, visible), out, log_total = saved
    backward = functools.partial(_backward, Walk(tiling, visible, *k.shape[:2]), scale)
    empty = jax.tree.map(jnp.zeros_like, (q, k, v, biases))
    arrays = (q, k, v, biases, out, log_total, d_out)
    return *_over_key_heads(backward, tiling.groups, arrays, empty), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(
    tiling: Tiling, scale: float, q: Array, k: Array, v: Array, biases: Any, visible: Visible
) -> Array:
    return _attend_and_save(tiling, scale, q, k, v, biases, visible)[0]


_attend.defvjp(_attend_and_save, _gradients)
