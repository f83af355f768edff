"""Two steps on all pairs of queries and keys, in the forms that XLA runs fastest on a CPU."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Left = Float[Array, "batch n heads width"]
Right = Float[Array, "batch m heads width"]
Pairs = Float[Array, "batch heads n m"]
Unskewed = Float[Array, "batch heads n columns"]


def inner(a: Left, b: Right) -> Pairs:
    return jnp.einsum("bnhd,bmhd->bhnm", a, b, preferred_element_type=jnp.float32)


def _skewed(x: Unskewed) -> Pairs:
    """result[i, j] = x[i, n - i + j], for n + m columns."""
    n, columns = x.shape[-2:]
    return _windows(x, n - jnp.arange(n), columns - n)


def _windows(x: Unskewed, starts: Array, size: int) -> Pairs:
    window = functools.partial(lax.dynamic_slice_in_dim, slice_size=size, axis=-1)
    return jax.vmap(window, (-2, 0), -2)(x, starts)


# JAX's own gradients would transpose and scatter every pair. These do neither, but they allow only
# reverse-mode differentiation.
reverse_inner, reverse_skewed = jax.custom_vjp(inner), jax.custom_vjp(_skewed)


def _inner_gradients(inputs: tuple[Left, Right], d_pairs: Pairs) -> tuple[Left, Right]:
    a, b = inputs
    d_pairs = d_pairs.astype(jnp.result_type(a, b))
    d_a, d_b = d_pairs @ b.swapaxes(1, 2), a.transpose(0, 2, 3, 1) @ d_pairs
    return d_a.swapaxes(1, 2).astype(a.dtype), d_b.transpose(0, 3, 1, 2).astype(b.dtype)


def _skewed_gradient(_: Any, d_pairs: Pairs) -> tuple[Unskewed]:
    n, m = d_pairs.shape[-2:]
    padded = jnp.pad(d_pairs, ((0, 0), (0, 0), (0, 0), (n, n)))
    return (_windows(padded, jnp.arange(n), n + m),)


reverse_inner.defvjp(lambda a, b: (inner(a, b), (a, b)), _inner_gradients)
reverse_skewed.defvjp(lambda x: (_skewed(x), None), _skewed_gradient)
