"""Operations on every query-key pair of a strip: sums along a row, and a small network."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from posemb.errors import require_positive
from posemb.position import Scores, Strip
from posemb.sequence import later_sums

MOST_HIDDEN_VALUES = 1 << 20  # 4 MiB at a time


def sum_after(strip: Strip, terms: Float[Array, "batch heads #queries keys"]) -> Scores:
    """For each pair, the sum of the terms of the later keys that the query sees.

    Each row is summed from its query backwards. A difference of two sums from the document's
    start would lose the nearest keys' small totals to rounding in a long document.
    """
    return later_sums(jnp.where(strip.mask, terms, 0))


class PairNetwork(nnx.Module):
    """One hidden layer, with weights for each layer of the model, initialised as in PyTorch.

    There is no output bias, since the softmax would cancel it.
    """

    def __init__(self, layers: int, inputs: int, width: int, heads: int, rngs: nnx.Rngs) -> None:
        require_positive(mlp_width=width)

        def uniform(fan_in: int, *size: int) -> nnx.Param:
            draw = jax.random.uniform(rngs.params(), (layers, *size), minval=-1)
            return nnx.Param(draw / fan_in**0.5)

        self.hidden, self.offset = uniform(inputs, inputs, width), uniform(inputs, width)
        self.output = uniform(width, width, heads)

    def __call__(
        self,
        features: Float[Array, "rows inputs queries keys"],
        layer: int,
        activation: Callable[[Array], Array],
    ) -> Float[Array, "rows heads queries keys"]:
        hidden, offset, output = self.hidden[layer], self.offset[layer], self.output[layer]

        @jax.checkpoint
        def apply(x: Float[Array, "inputs rows size keys"]) -> Array:
            x = activation(jnp.tensordot(hidden.T, x, 1) + offset[:, None, None, None])
            return jnp.tensordot(output.T, x, 1)

        # Strips are sized for one value per head, so the wider hidden layer runs in chunks.
        rows, inputs, queries, keys = features.shape
        fitting = max(MOST_HIDDEN_VALUES // (rows * keys * len(offset)), 1)
        size = max(n for n in range(1, min(queries, fitting) + 1) if queries % n == 0)
        parts = features.reshape(rows, inputs, -1, size, keys).transpose(2, 1, 0, 3, 4)
        return jax.lax.map(apply, parts).transpose(2, 1, 0, 3, 4).reshape(rows, -1, queries, keys)
