"""Operations along the sequence that respect document boundaries and cached decoding."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from posemb.position import At

Tokens = Float[Array, "batch length *rest"]
LastToken = Float[Array, "batch 1 *rest"]
Square = Float[Array, "*batch size size"]

SUMMED_AT_ONCE = 1024  # tokens per parallel scan, whose compiled size grows with their number
BLOCK = 32


def shift(x: Tokens, at: At, state: LastToken | None) -> tuple[Tokens, LastToken]:
    """Gives each token the value of the token before it, for use in `Position.mix_tokens`.

    The first token of each document gets zero.

    Args:
        x: One value per token, as `[batch, tokens, ...]`.
        at: Where the tokens are.
        state: `None` at first. While decoding, the state that the previous call returned.

    Returns:
        The shifted values, in the shape of `x`, and the next state.
    """
    before = jnp.zeros_like(x[:, :1]) if state is None else state
    previous = jnp.concatenate([before, x[:, :-1]], 1)
    return jnp.where(_starts(at, x), 0, previous), x[:, -1:]


def convolve(
    x: Tokens, taps: Float[Array, "taps *rest"], at: At, state: list[LastToken] | None
) -> tuple[Tokens, list[LastToken]]:
    """Convolves each channel with its own short causal filter, within each document.

    Args:
        x: One value per token, as `[batch, tokens, ...]`.
        taps: The weights of the token itself, of the one before, and so on, as `[taps, ...]`.
        at: Where the tokens are.
        state: `None` at first. While decoding, the state that the previous call returned.

    Returns:
        The weighted sums, in the shape of `x`, and the next state.
    """
    shape, rows = x.shape, (-1, *x.shape[2:])  # a batch axis of 1 would slow a CPU's gradient
    total, kept = taps[0] * x.reshape(rows), []
    for distance in range(1, len(taps)):
        x, last = shift(x, at, state[distance - 1] if state else None)
        total += taps[distance] * x.reshape(rows)
        kept.append(last)
    return total.reshape(shape), kept


def cumsum(x: Tokens, at: At, state: LastToken | None) -> tuple[Tokens, LastToken]:
    """Sums values along each document, for use in `Position.mix_tokens`.

    Each token gets the sum from its document's first token up to and including itself.

    Args:
        x: One value per token, as `[batch, tokens, ...]`.
        at: Where the tokens are.
        state: `None` at first. While decoding, the state that the previous call returned.

    Returns:
        The float32 sums, in the shape of `x`, and the next state.
    """
    return _sums(x, at, state, lambda total: total)


def sum_of_turns(x: Tokens, at: At, state: LastToken | None) -> tuple[Tokens, LastToken]:
    """Like `cumsum`, but drops whole turns, which keeps an angle exact in a long document."""
    return _sums(x, at, state, lambda total: total - jnp.round(total))


def _sums(
    x: Tokens, at: At, state: LastToken | None, reduce: Callable[[Array], Array]
) -> tuple[Tokens, LastToken]:
    def add(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return left[0] | right[0], reduce(jnp.where(right[0], 0, left[1]) + right[1])

    def block(before: Array, part: tuple[Array, Array]) -> tuple[Array, Array]:
        # Sums restart at each document, so earlier documents add no rounding error to it.
        started, sums = jax.lax.associative_scan(add, part, axis=1)
        sums = reduce(sums + jnp.where(started, 0, before))
        return sums[:, -1:], sums

    def cut(y: Array) -> Array:
        y = jnp.pad(y, [(0, 0), (0, -length % size)] + [(0, 0)] * (y.ndim - 2))
        return y.reshape(len(y), -1, size, *y.shape[2:]).swapaxes(0, 1)

    x, length, size = x.astype(jnp.float32), x.shape[1], min(x.shape[1], SUMMED_AT_ONCE)
    start = jnp.zeros_like(x[:, :1]) + (0 if state is None else state)
    state, sums = jax.lax.scan(block, start, (cut(_starts(at, x)), cut(x)))
    return sums.swapaxes(0, 1).reshape(len(x), -1, *x.shape[2:])[:, :length], state


def later_sums(terms: Float[Array, "*rows n"]) -> Float[Array, "*rows n"]:
    """Sums the terms after each one.

    It sums within blocks by a product, since on a CPU `cumsum` alone is several times slower.
    """
    *rows, n = terms.shape
    unpadded = [(0, 0)] * len(rows)
    blocks = jnp.pad(terms, [*unpadded, (0, -n % BLOCK)]).reshape(*rows, -1, BLOCK)
    within = jnp.matmul(blocks, jnp.tri(BLOCK, k=-1, dtype=terms.dtype), precision="highest")
    next_totals = jnp.pad(blocks.sum(-1)[..., 1:], [*unpadded, (0, 1)])
    beyond = jax.lax.cumsum(next_totals, axis=len(rows), reverse=True)
    return (within + beyond[..., None]).reshape(*rows, -1)[..., :n]


@jax.custom_jvp
def unit_lower_inverse(coupling: Square) -> Square:
    """Returns (I + L)^-1, where L is the part of `coupling` below its diagonal.

    The size must be a power of two. It is inverted by halves, because a program with several of
    JAX's triangular solves can hang on a CPU.
    """
    half = coupling.shape[-1] // 2
    if not half:
        return jnp.ones_like(coupling)
    a, b = unit_lower_inverse(jnp.stack([coupling[..., :half, :half], coupling[..., half:, half:]]))
    with jax.default_matmul_precision("highest"):
        return jnp.block([[a, jnp.zeros_like(a)], [-b @ coupling[..., half:, :half] @ a, b]])


@unit_lower_inverse.defjvp
def _(coupling: tuple[Square], change: tuple[Square]) -> tuple[Square, Square]:
    inverse = unit_lower_inverse(*coupling)
    with jax.default_matmul_precision("highest"):
        return inverse, -inverse @ jnp.tril(change[0], -1) @ inverse


def unit(x: Float[Array, "*shape width"]) -> Float[Array, "*shape width"]:
    flat = x.astype(jnp.float32).reshape(-1, x.shape[-1])
    return (flat * jax.lax.rsqrt((flat * flat).sum(-1, keepdims=True) + 1e-6)).reshape(x.shape)


def _starts(at: At, x: Tokens) -> Bool[Array, "#batch length ..."]:
    return (at.index == 0).reshape(*at.index.shape, *[1] * (x.ndim - 2))
