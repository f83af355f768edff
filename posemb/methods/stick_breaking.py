"""Stick-breaking attention: each key, nearest first, takes a share of the remaining weight.

Paper: Tan et al. 2024, arXiv 2410.17980

With z the scaled logits, the softmax is replaced by:

    weight_ij = sigmoid(z_ij) x (product of 1 - sigmoid(z_it) for j < t < i)

The weights sum to less than 1, and the remainder is dropped. A token does not attend to itself
unless `attend_current` is set, so by default the first token's output is 0.

Checked against: flash-linear-attention
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool

from posemb.position import Dims, Position, Scores, Strip
from posemb.sequence import later_sums


class StickBreaking(Position):
    bidirectional = False
    causal_reason = "it hands out its weight from the query backwards"
    shift_invariant = True
    reads_positions = False

    def __init__(self, dims: Dims, rngs: nnx.Rngs, attend_current: bool = False) -> None:
        super().__init__(dims, rngs)
        self.attend_current = attend_current

    def weights(self, strip: Strip, scores: Scores) -> Scores:
        passed_on = self.weights_as_sticks(strip, scores)
        taken = scores + passed_on  # ln sigmoid(z), without a second logarithm
        return jnp.exp(jnp.where(self._takers(strip), taken + later_sums(passed_on), -jnp.inf))

    def weights_as_sticks(self, strip: Strip, scores: Scores) -> Scores:
        return jnp.where(self._takers(strip), jax.nn.log_sigmoid(-scores), 0)

    def _takers(self, strip: Strip) -> Bool[Array, "#batch 1 queries keys"]:
        if self.attend_current:
            return strip.mask
        return strip.mask & (strip.k_at.index[:, None, :] < strip.q_at.index[:, :, None])[:, None]
