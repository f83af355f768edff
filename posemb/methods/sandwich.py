"""Sandwich: the inner product of two sinusoidal embeddings, used as a fixed bias.

Paper: Chi et al. 2023, arXiv 2212.10356

With n = |i - j| and heads numbered h = 1, ..., H:

    bias = sum over k of (cos(n 10000^(-2k/width)) - 1) / (8h / H)

The sum runs over `width` / 2 values of k, starting at `first_frequency`. The defaults are those of
the paper's code. NeMo's bias is weaker: for it, set `first_frequency=1` and `width` to the head
width.

Checked against: NeMo
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from posemb import rotary
from posemb.errors import require
from posemb.position import At, Bias, Channels, Dims, Distances, Position, per_head


class Sandwich(Position):
    shift_invariant = True

    def __init__(
        self, dims: Dims, rngs: nnx.Rngs, width: int = 128, first_frequency: int = 0
    ) -> None:
        super().__init__(dims, rngs)
        require(
            width > 0 and width % 2 == 0,
            f"sandwich's width must be even and positive, not {width}.",
        )
        require(first_frequency >= 0, f"first_frequency cannot be negative: {first_frequency}.")
        self.width, self.first_frequency = width, first_frequency

    def bias(self, distance: Distances, layer: int) -> Bias:
        angle = self._angles(jnp.abs(distance))
        return (jnp.cos(angle) - 1).sum(-1) / per_head(self._compression(), distance)

    def bias_as_product(self, at: At) -> tuple[Channels, Channels]:
        angle = self._angles(at.position)
        waves = jnp.concatenate([jnp.cos(angle), jnp.sin(angle)], -1)[:, :, None]
        weighted = waves / self._compression()[:, None]
        return weighted, jnp.broadcast_to(waves, weighted.shape)

    def _angles(self, position: Distances) -> Float[Array, "*shape pairs"]:
        k = self.first_frequency + np.arange(self.width // 2)
        return rotary.angles(position, 10000.0 ** (-2 * k / self.width))

    def _compression(self) -> Float[Array, " heads"]:
        return 8 * jnp.arange(1, self.dims.heads + 1) / self.dims.heads
