"""Parameters and small layers for the methods that read the attention layer's input."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from posemb.errors import UsageError, require_positive
from posemb.position import At, Dims, Hidden, State
from posemb.sequence import convolve


def required(x: Hidden | None, method: str) -> Hidden:
    if x is None:
        raise UsageError(f"{method} reads the attention layer's input. Pass it as `x`.")
    return x


def normal_param(rngs: nnx.Rngs, *size: int) -> nnx.Param:
    return nnx.Param(0.02 * jax.random.normal(rngs.params(), size))


class Affine(nnx.Module):
    """An affine map of the attention layer's input, with separate weights for each layer."""

    def __init__(self, dims: Dims, outputs: int, rngs: nnx.Rngs) -> None:
        self.matrix = normal_param(rngs, dims.layers, dims.width, outputs)
        self.offset = nnx.Param(jnp.zeros((dims.layers, outputs)))

    def __call__(self, x: Hidden, at: At) -> Float[Array, "batch length outputs"]:
        return x @ self.matrix[at.layer] + self.offset[at.layer]


class Convolved(nnx.Module):
    """A low-rank projection and then a causal depthwise convolution, with weights per layer."""

    def __init__(self, dims: Dims, outputs: int, rank: int, taps: int, rngs: nnx.Rngs) -> None:
        require_positive(rank=rank, convolution_width=taps)
        self.down = normal_param(rngs, dims.layers, dims.width, rank)
        self.up = normal_param(rngs, dims.layers, rank, outputs)
        self.taps = normal_param(rngs, dims.layers, taps, outputs)  # by distance

    def __call__(
        self, x: Hidden, at: At, state: State
    ) -> tuple[Float[Array, "batch length outputs"], State]:
        return convolve(x @ self.down[at.layer] @ self.up[at.layer], self.taps[at.layer], at, state)
