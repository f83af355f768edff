"""The inner product of two sinusoidal embeddings, used as a fixed bias.

Paper: Chi et al. 2023, arXiv 2212.10356

b = sum_k (cos(n 10000^(-2k/width)) - 1) / (8h / H), for n = |i - j|, head h = 1..H and the
width/2 values of k from `first_frequency`. The defaults are NeMo's: `width` is the head width,
so the strength changes with it, and k starts at 1, which leaves out frequency 1.

Checked against: NeMo
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx

from posemb import rotary
from posemb.errors import require
from posemb.position import Bias, Dims, Distances, Position, per_head


class Sandwich(Position):
    shift_invariant = True

    def __init__(
        self, dims: Dims, rngs: nnx.Rngs, width: int | None = None, first_frequency: int = 1
    ) -> None:
        super().__init__(dims, rngs)
        self.width = dims.head_width if width is None else width
        require(
            self.width > 0 and self.width % 2 == 0,
            f"sandwich's width must be even and positive, not {self.width}.",
        )
        require(first_frequency >= 0, f"first_frequency cannot be negative: {first_frequency}.")
        self.first_frequency = first_frequency

    def bias(self, distance: Distances, layer: int) -> Bias:
        k = self.first_frequency + np.arange(self.width // 2)
        angle = rotary.angles(jnp.abs(distance), 10000.0 ** (-2 * k / self.width))
        heads = self.dims.heads
        compression = 8 * jnp.arange(1, heads + 1) / heads
        return (jnp.cos(angle) - 1).sum(-1) / per_head(compression, distance)
