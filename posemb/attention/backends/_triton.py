"""The four GPU programs of flash attention with a bias, for Pallas's Triton back end.

Each sees one row and one head of every array. None uses atomics, so results repeat exactly. Logits
are in base 2. `pallas.py` prepares the arrays and launches these.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float

LOG2_E = math.log2(math.e)
LOWEST = -1e30  # a running maximum starts here, so that it stays finite while no key is visible

Refs = dict[str, Any]
Tile = Float[Array, "rows columns"]


class Blocks(NamedTuple):
    own: int  # tokens that one program owns
    step: int  # tokens of the other side in each step of its loop
    warps: int
    stages: int = 2


class Launch(NamedTuple):
    blocks: Blocks
    scale: float
    causal: bool
    precision: str | None  # applies to float32 products
    interpret: bool


def compiler_params(blocks: Blocks) -> Any:
    return triton.CompilerParams(num_warps=blocks.warps, num_stages=blocks.stages)


def first_diagonal(how: Launch, keys: int) -> int:
    return 0 if how.causal else 1 - keys // how.blocks.own


def _dot(how: Launch, a: Array, b: Array, transposed: bool = False) -> Array:
    axes = ((1,), (int(transposed),)), ((), ())
    precision = how.precision if b.dtype == jnp.float32 else "default"
    return lax.dot_general(a.astype(b.dtype), b, axes, precision, jnp.float32)


def _instruction(how: Launch, ptx: str, plain: Callable[..., Array], *operands: Any) -> Array:
    """Emits one PTX instruction. The compiler would use four for exp2, and not fuse a x b + c."""
    if how.interpret:
        return plain(*operands)
    arrays = jnp.broadcast_arrays(*(jnp.asarray(x, jnp.float32) for x in operands))
    registers = ", ".join(f"${n}" for n in range(len(arrays) + 1))
    return triton.elementwise_inline_asm(
        f"{ptx} {registers};",
        args=arrays,
        constraints="=f" + ",f" * len(arrays),
        pack=1,
        result_shape_dtypes=[jax.ShapeDtypeStruct(arrays[0].shape, jnp.float32)],
    )[0]


def _exp2(how: Launch, x: Tile) -> Tile:
    return _instruction(how, "ex2.approx.ftz.f32", jnp.exp2, x)


def _span(tile: Array, size: int) -> Any:
    return pl.ds(pl.multiple_of(tile * size, size), size)


def _logits(
    how: Launch,
    refs: Refs,
    products: Tile,
    queries: Any,
    keys: Any,
    masked: bool,
    keys_down: bool = False,
    bias: Tile | None = None,
) -> Tile:
    """Returns a tile's logits, as [queries, keys], or transposed if `keys_down` is set."""
    down, across = (slice(None), None), (None, slice(None))
    by_query, by_key = (across, down) if keys_down else (down, across)
    i = (queries.start + jnp.arange(queries.size))[by_query]
    j = (keys.start + jnp.arange(keys.size))[by_key]
    if bias is None and "table" in refs:
        bias = refs["table"][i - j + (refs["k"].shape[0] - 1)]
    if "coarse" in refs:  # the query's own remainder is the same for all its keys, so it cancels
        fade = refs["coarse"][queries][by_query] - refs["coarse"][keys][by_key]
        fade -= refs["fine"][keys][by_key]
        bias = fade if bias is None else bias + fade
    # Added straight to a product, a bias becomes its accumulator and is no longer prefetched.
    terms = products, how.scale * LOG2_E, 0.0 if bias is None else bias
    logits = _instruction(how, "fma.rn.f32", lambda a, b, c: a * b + c, *terms)
    if not masked:
        return logits
    sees = (j >= refs["first"][queries][by_query]) & (j <= refs["last"][queries][by_query])
    return jnp.where(sees, logits, -jnp.inf)


def _walk(refs: Refs, program: Array, visit: Callable[[bool, Array, Any], Any], carry: Any) -> Any:
    """Visits a program's range of tiles, and skips the mask for the fully visible ones."""
    for n, masked in enumerate((True, False, True)):
        ends = refs["ranges"][program, n], refs["ranges"][program, n + 1]
        carry = lax.fori_loop(*ends, functools.partial(visit, masked), carry)
    return carry


def _longest_first() -> Array:
    """Under a causal mask the last queries have the most keys, so they should start first."""
    return pl.num_programs(0) - 1 - pl.program_id(0)


def flash_forward(how: Launch, refs: Refs, results: Refs) -> None:
    program = _longest_first()
    queries = _span(program, how.blocks.own)
    q = refs["q"][queries, :]

    def visit(masked: bool, tile: Array, carry: Any) -> Any:
        (out, peak, total), keys = carry, _span(tile, how.blocks.step)
        logits = _logits(how, refs, _dot(how, q, refs["k"][keys, :], True), queries, keys, masked)
        new_peak = jnp.maximum(peak, logits.max(1))
        weights, fade = _exp2(how, logits - new_peak[:, None]), jnp.exp2(peak - new_peak)
        out = out * fade[:, None] + _dot(how, weights, refs["v"][keys, :])
        return out, new_peak, total * fade + weights.sum(1)

    zero = jnp.zeros(len(q), jnp.float32)
    empty = jnp.zeros((len(q), refs["v"].shape[1]), jnp.float32), zero + LOWEST, zero
    out, peak, total = _walk(refs, program, visit, empty)
    sees = (refs["first"][queries] <= refs["last"][queries]) & (total != 0)
    results["out"][queries, :] = jnp.where(sees[:, None], out / total[:, None], 0).astype(q.dtype)
    # An infinite total gives every key a weight of 0 in the backward pass, masked or not.
    results["log_total"][queries] = jnp.where(sees, peak + jnp.log2(total), jnp.inf)


def _d_logits(how: Launch, refs: Refs, logits: Tile, d_weights: Tile, queries: Any) -> Tile:
    weights = _exp2(how, logits - refs["log_total"][queries][:, None])
    return weights * (d_weights - refs["expected"][queries][:, None])


def flash_dq(how: Launch, refs: Refs, results: Refs) -> None:
    program, gated = _longest_first(), "sums" in results
    queries = _span(program, how.blocks.own)
    q, d_out = refs["q"][queries, :], refs["d_out"][queries, :]

    def visit(masked: bool, tile: Array, carry: Any) -> Any:
        (dq, sums), keys = carry, _span(tile, how.blocks.step)
        k = refs["k"][keys, :]
        logits = _logits(how, refs, _dot(how, q, k, True), queries, keys, masked)
        d_logits = _d_logits(how, refs, logits, _dot(how, d_out, refs["v"][keys, :], True), queries)
        return dq + _dot(how, d_logits, k), sums + d_logits.sum(1) if gated else sums

    zeros = jnp.zeros(q.shape, jnp.float32), jnp.zeros(len(q), jnp.float32)
    dq, sums = _walk(refs, program, visit, zeros)
    results["dq"][queries, :] = (dq * how.scale).astype(q.dtype)
    if gated:
        results["sums"][queries] = sums


def flash_dkv(how: Launch, refs: Refs, results: Refs) -> None:
    program, gated = pl.program_id(0), "sums" in results
    keys = _span(program, how.blocks.own)
    k, v = refs["k"][keys, :], refs["v"][keys, :]

    def visit(masked: bool, tile: Array, carry: Any) -> Any:
        (dk, dv, sums), queries = carry, _span(tile, how.blocks.step)
        q, d_out = refs["q"][queries, :], refs["d_out"][queries, :]
        logits = _logits(how, refs, _dot(how, k, q, True), queries, keys, masked, keys_down=True)
        weights = _exp2(how, logits - refs["log_total"][queries][None, :])
        d_logits = weights * (_dot(how, v, d_out, True) - refs["expected"][queries][None, :])
        sums = sums + d_logits.sum(1) if gated else sums
        return dk + _dot(how, d_logits, q), dv + _dot(how, weights, d_out), sums

    zeros = tuple(jnp.zeros(shape, jnp.float32) for shape in (k.shape, v.shape, len(k)))
    dk, dv, sums = _walk(refs, program, visit, zeros)
    results["dk"][keys, :] = (dk * how.scale).astype(k.dtype)
    results["dv"][keys, :] = dv.astype(v.dtype)
    if gated:
        results["sums"][keys] = sums


def flash_dtable(how: Launch, refs: Refs, results: Refs) -> None:
    """Adds up the square tiles of one diagonal, which all cover the same distances."""
    program, size, length = pl.program_id(0), how.blocks.own, refs["k"].shape[0]
    diagonal = program + first_diagonal(how, length)
    inside = jnp.arange(size)[:, None] - jnp.arange(size)[None, :]
    bias = refs["table"][inside + diagonal * size + (length - 1)]

    def visit(tile: Array, total: Tile) -> Tile:
        queries, keys = _span(tile, size), _span(tile - diagonal, size)
        products = _dot(how, refs["q"][queries, :], refs["k"][keys, :], True)
        logits = _logits(how, refs, products, queries, keys, masked=True, bias=bias)
        d_weights = _dot(how, refs["d_out"][queries, :], refs["v"][keys, :], True)
        return total + _d_logits(how, refs, logits, d_weights, queries)

    ends = refs["ranges"][program, 0], refs["ranges"][program, 3]
    results["tiles"][_span(program, size), :] = lax.fori_loop(*ends, visit, jnp.zeros_like(bias))
