"""Tiled attention that calls the method's own hooks on each tile.

It serves a `pairwise` score, and weights that are handed out like a stick. Each tile of queries
visits its keys from the latest to the earliest. The backward pass visits them again, and
differentiates the hooks one tile at a time.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from posemb.attention import device
from posemb.attention.hooks import KeySide, QuerySide, as_strip, biased_scores, take
from posemb.attention.masks import Visible
from posemb.attention.skipping import NEGLIGIBLE
from posemb.attention.softmax import LOWEST, Softmax, with_sink
from posemb.attention.spec import Call
from posemb.attention.tile_schedule import Scalar, Tiling
from posemb.position import Outputs

PerQuery = Float[Array, "batch queries heads 1"]


class Part(NamedTuple):
    """What one tile adds. The `level` that it is given puts its weights on the row's scale."""

    out: Outputs
    amount: PerQuery  # the softmax's sum of weights, or the logarithm of the stick's share left
    level: PerQuery  # the level that it used


class _Plan(NamedTuple):
    # Takes the arrays that the hooks close over, then the arguments of `_part`.
    part: Callable[..., Part]
    size: int
    sticks: bool
    out: jax.ShapeDtypeStruct  # one tile's


def attend(call: Call, tiling: Tiling | None = None) -> Outputs:
    method, queries, keys, mask, *_ = call
    (batch, count, heads, _), length = queries.q.shape, keys.k.shape[1]
    reach = min(count, length, length if mask.reach is None else mask.reach + 1)
    size = tiling.size if tiling else device.hooked_tile_size(batch, heads, reach)
    sticks = "weights" in method.hooks(keys.at.layer)

    def padded(side: Any) -> Any:
        """Copies of the last token are safe for any hook to compute with."""

        def pad(x: Array) -> Array:
            return jnp.pad(x, [(0, 0), (0, -x.shape[1] % size)] + [(0, 0)] * (x.ndim - 2), "edge")

        return jax.tree.map(pad, side)

    sides = padded(queries._replace(softmax=Softmax(queries.softmax.cap))), padded(keys)
    level, start = jnp.zeros((batch, size, heads, 1), jnp.float32), jnp.zeros((), jnp.int32)
    example = *(take(side, 0, size) for side in sides), start, start, level
    part, constants, like = _closed(functools.partial(_part, call, sticks), *example)
    out, level = _attend(_Plan(part, size, sticks, like.out), constants, *sides)
    out, level = out[:, :count], level[:, :count]
    if queries.softmax.sink is not None:
        out, _ = with_sink(out, level, queries.softmax.sink[..., None])
    return out.astype(keys.v.dtype)


def _part(
    call: Call,
    sticks: bool,
    queries: QuerySide,
    keys: KeySide,
    first_query: Scalar,
    first_key: Scalar,
    level: PerQuery,
) -> Part:
    method, slots = call.method, first_key + jnp.arange(keys.k.shape[1])[None]
    offset = call.offset(first_query, first_key)
    strip = as_strip(queries, keys, call.project, slots, offset, on_tiles=True)
    scores, _ = biased_scores(method, strip, queries.softmax.cap)
    level = level.swapaxes(1, 2)
    if sticks:
        weights = method.weights(strip, scores) * jnp.where(level < NEGLIGIBLE, 0, jnp.exp(level))
        amount = method.weights_as_sticks(strip, scores).sum(-1, keepdims=True)
    else:
        scores = jnp.where(strip.mask, scores, -jnp.inf)
        level = lax.stop_gradient(jnp.maximum(level, scores.max(-1, keepdims=True)))
        weights = jnp.exp(scores - level)
        amount = weights.sum(-1, keepdims=True)
    part = Part(method.mix(strip, weights), amount.swapaxes(1, 2), level.swapaxes(1, 2))
    return jax.tree.map(lambda x: x.astype(jnp.float32), part)


def _closed(function: Callable[..., Any], *example: Any) -> tuple[Callable[..., Any], Any, Any]:
    """Returns `function` with the traced arrays that it closes over as its first argument.

    Also returns those arrays, and the result's shapes. `jax.closure_convert` would leave out some
    that a custom gradient needs, such as those of `jax.vmap`.
    """
    traced, like = jax.make_jaxpr(function, return_shape=True)(*example)
    program, structure = traced.jaxpr, jax.tree.structure(like)
    known = [None if isinstance(x, jax.core.Tracer) else x for x in traced.consts]

    def closed(tracers: list[Array], *arguments: Any) -> Any:
        given = iter(tracers)
        constants = [next(given) if x is None else x for x in known]
        results = jax.core.eval_jaxpr(program, constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(structure, results)

    return closed, [x for x in traced.consts if isinstance(x, jax.core.Tracer)], like


def _key_tiles(visible: Visible, size: int) -> tuple[Scalar, Scalar]:
    """Returns the earliest and the latest tile that any of these queries sees."""
    sees = visible.first <= visible.last
    earliest = visible.first.min(where=sees, initial=jnp.iinfo(jnp.int32).max)
    return earliest // size, visible.last.max(where=sees, initial=-1) // size


def _over_keys(
    plan: _Plan, visible: Visible, visit: Callable[..., Any], level: PerQuery, carry: Any
) -> tuple[PerQuery, Any]:
    """Calls `visit(first_key, level, carry)`, which updates the last two, for each needed tile."""
    earliest, latest = _key_tiles(visible, plan.size)
    first_sink, last_sink = _key_tiles(visible.sinks or visible, plan.size)

    def unfinished(state: Any) -> Bool[Array, ""]:
        tile, level, _ = state
        more = tile >= jnp.minimum(earliest, first_sink)
        if plan.sticks:
            wanting = visible.first < jnp.minimum(visible.last + 1, (tile + 1) * plan.size)
            more &= (wanting[..., None, None] & ~(level < NEGLIGIBLE)).any()
        return more

    def step(state: Any) -> Any:
        tile, level, carry = state
        following = jnp.where(tile > earliest, tile - 1, jnp.minimum(tile - 1, last_sink))
        return following, *visit(tile * plan.size, level, carry)

    return lax.while_loop(unfinished, step, (latest, level, carry))[1:]


def _starts(plan: _Plan, queries: QuerySide) -> Int[Array, " tiles"]:
    return jnp.arange(0, queries.q.shape[1], plan.size)


def _joined(tiles: Float[Array, "tiles batch size *rest"]) -> Float[Array, "batch length *rest"]:
    return tiles.swapaxes(0, 1).reshape(tiles.shape[1], -1, *tiles.shape[3:])


def _forward(plan: _Plan, constants: list[Array], queries: QuerySide, keys: KeySide) -> Any:
    zeros = jnp.zeros(plan.out.shape, jnp.float32)
    column = zeros[..., :1]

    def of_queries(first_query: Scalar) -> tuple[Outputs, PerQuery]:
        some = take(queries, first_query, plan.size)

        def visit(first_key: Scalar, level: PerQuery, carry: Any) -> Any:
            (out, total), tile = carry, take(keys, first_key, plan.size)
            part = plan.part(constants, some, tile, first_query, first_key, level)
            if plan.sticks:
                return level + part.amount, (out + part.out, total)
            fade = jnp.exp(level - part.level)
            return part.level, (out * fade + part.out, total * fade + part.amount)

        start = column if plan.sticks else column + LOWEST
        level, (out, total) = _over_keys(plan, some.visible, visit, start, (zeros, column))
        total = jnp.where(total == 0, 1, total)
        return out / total, level + jnp.log(total)

    out, log_total = map(_joined, lax.map(of_queries, _starts(plan, queries)))
    return (out, log_total), (constants, queries, keys, out, log_total)


def _gradient_zeros(tree: Any) -> Any:
    """Gradients are summed in float32. Integers have none."""
    return jax.tree.map(
        lambda x: jnp.zeros(x.shape, jnp.float32) if _is_real(x) else jnp.zeros((), bool), tree
    )


def _is_real(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _added(totals: Any, more: Any, start: Scalar | None = None) -> Any:
    """Adds gradients to their totals, from the token `start` on if that is given."""

    def add(total: Array, x: Array) -> Array:
        if not _is_real(total):
            return total
        if start is None:
            return total + x
        summed = lax.dynamic_slice_in_dim(total, start, x.shape[1], 1) + x
        return lax.dynamic_update_slice_in_dim(total, summed, start, 1)

    return jax.tree.map(add, totals, more)


def _backward(plan: _Plan, saved: Any, cotangents: Any) -> Any:
    (constants, queries, keys, out, log_total), (d_out, d_log_total) = saved, cotangents
    expected = (out * d_out).sum(-1, keepdims=True) - d_log_total

    def of_queries(totals: Any, first_query: Scalar) -> Any:
        d_constants, d_queries, d_keys = totals
        given = take((queries, d_out, expected, log_total), first_query, plan.size)
        some, d_some_out, some_expected, level = given

        def visit(first_key: Scalar, level: PerQuery, carry: Any) -> Any:
            d_constants, d_some, d_keys, expected = carry
            part, pull_back = jax.vjp(
                lambda *inputs: plan.part(*inputs, first_query, first_key, level),
                *(constants, some, take(keys, first_key, plan.size)),
            )
            if plan.sticks:  # what this tile leaves of the stick scales all that lies beyond it
                level += part.amount
                expected -= (part.out * d_some_out).sum(-1, keepdims=True)
                d_amount = jnp.where(level < NEGLIGIBLE, 0, expected)
            else:
                d_amount = -expected
            more = pull_back(Part(d_some_out, d_amount, jnp.zeros_like(level)))
            sums = _added((d_constants, d_some), more[:2])
            return level, (*sums, _added(d_keys, more[2], first_key), expected)

        carry = d_constants, _gradient_zeros(some), d_keys, some_expected
        start = jnp.zeros_like(level) if plan.sticks else level
        _, (d_constants, d_some, d_keys, _) = _over_keys(plan, some.visible, visit, start, carry)
        return (d_constants, _added(d_queries, d_some, first_query), d_keys), None

    inputs = constants, queries, keys
    totals, _ = lax.scan(of_queries, _gradient_zeros(inputs), _starts(plan, queries))
    return jax.tree.map(lambda x, d: d.astype(x.dtype) if _is_real(x) else None, inputs, totals)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(plan: _Plan, constants: list[Array], queries: QuerySide, keys: KeySide) -> Any:
    """Returns the output, and the logarithm of the softmax's denominator."""
    return _forward(plan, constants, queries, keys)[0]


_attend.defvjp(_forward, _backward)
