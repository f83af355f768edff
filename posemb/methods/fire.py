"""FIRE: a bias learned by a small network, from the distance relative to the query's position.

Paper: Li et al. 2023, arXiv 2310.04418

The distance is divided by the query's position, both on a logarithmic scale, so the network's input
stays between 0 and 1 at any length:

    bias = f(psi(i - j) / psi(max(i, |m T0|))),  where psi(x) = ln(1 + |c x|)

The network f has sizes 1 -> `mlp_width` -> H, with a ReLU. It has no output bias, since the softmax
would cancel one. Each layer learns its own f, c (initially 0.1) and m (initially 1). T0 is
`threshold`, by default a quarter of the training length. If it were the training length or more,
the denominator would never vary in training.

The paper covers only causal attention. Without a causal mask, f's input takes the sign of i - j,
and the denominator uses the distance to the farthest visible key wherever that exceeds i. That is
at least half the document, so T0 seldom matters there, and m is fixed at 1.

Checked against: a float64 loop
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from posemb.errors import require_positive
from posemb.methods._pairs import PairNetwork
from posemb.position import Dims, Position, Scores, Strip


class FIRE(Position):
    def __init__(
        self, dims: Dims, rngs: nnx.Rngs, threshold: float | None = None, mlp_width: int = 32
    ) -> None:
        super().__init__(dims, rngs)
        require_positive(threshold=threshold)
        self.threshold = threshold or dims.train_length / 4
        self.rate = nnx.Param(jnp.full(dims.layers, 0.1, jnp.float32))
        if dims.causal:
            self.threshold_multiplier = nnx.Param(jnp.ones(dims.layers))
        self.network = PairNetwork(dims.layers, 1, mlp_width, dims.heads, rngs)

    @property
    def pairwise(self) -> bool:  # type: ignore[override]
        return self.dims.causal  # otherwise it looks along the row for the farthest key

    def score(self, strip: Strip) -> Scores:
        return super().score(strip) + self.score_as_bias(strip)

    def score_as_bias(self, strip: Strip) -> Float[Array, "#batch heads queries keys"]:
        layer, distance = strip.q_at.layer, strip.distance

        def psi_over_rate(x: Array) -> Array:
            return x * _log1p_over_x(jnp.abs(self.rate[layer] * x))

        span = strip.q_at.position
        if not self.dims.causal:
            span = jnp.maximum(span, jnp.abs(distance).max(-1))
        multiplier = self.threshold_multiplier[layer] if self.dims.causal else 1.0
        span = jnp.maximum(span, jnp.abs(multiplier * self.threshold))
        share = psi_over_rate(distance) / psi_over_rate(jnp.maximum(span, 1))[..., None]
        return self.network(share[:, None], layer, jax.nn.relu)


def _log1p_over_x(x: Array) -> Array:
    """Returns ln(1 + x) / x. It cancels c from psi's ratio, which stays exact as c nears 0."""
    small = x < 0.1
    series = sum((-jnp.where(small, x, 0)) ** n / (n + 1) for n in range(8))
    return jnp.where(small, series, jnp.log1p(x) / jnp.where(small, 1, x))
