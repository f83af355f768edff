"""Operations on every query-key pair of a strip: sums along a row, and a small network."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from posemb.errors import require_positive
from posemb.position import Scores, Strip

MOST_HIDDEN_VALUES = 1 << 21  # 8 MiB at a time
BLOCK = 32


def sum_after(strip: Strip, terms: Float[Array, "batch heads #queries keys"]) -> Scores:
    """For each pair, the sum of the terms of the later keys that the query sees.

    Each row is summed from its query backwards. A difference of two sums from the document's
    start would lose the nearest keys' small totals to rounding in a long document.
    """
    return _later_sums(jnp.where(strip.mask, terms, 0))


def _later_sums(terms: Float[Array, "*rows n"]) -> Float[Array, "*rows n"]:
    """Sums within blocks by a product, since on a CPU `cumsum` alone is several times slower."""
    *rows, n = terms.shape
    unpadded = [(0, 0)] * len(rows)
    blocks = jnp.pad(terms, [*unpadded, (0, -n % BLOCK)]).reshape(*rows, -1, BLOCK)
    within = jnp.matmul(blocks, jnp.tri(BLOCK, k=-1, dtype=terms.dtype), precision="highest")
    next_totals = jnp.pad(blocks.sum(-1)[..., 1:], [*unpadded, (0, 1)])
    beyond = jax.lax.cumsum(next_totals, axis=len(rows), reverse=True)
    return (within + beyond[..., None]).reshape(*rows, -1)[..., :n]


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
        def apply(x: Array) -> Array:
            return activation(x @ hidden + offset) @ output

        # Strips are sized for one value per head, so the wider hidden layer runs in chunks.
        rows, _, queries, keys = features.shape
        fitting = max(MOST_HIDDEN_VALUES // (rows * keys * len(offset)), 1)
        size = max(n for n in range(1, min(queries, fitting) + 1) if queries % n == 0)
        parts = features.reshape(rows, -1, queries // size, size, keys).transpose(2, 0, 3, 4, 1)
        return jax.lax.map(apply, parts).transpose(1, 4, 0, 2, 3).reshape(rows, -1, queries, keys)
