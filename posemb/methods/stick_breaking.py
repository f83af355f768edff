"""Stick-breaking attention: each key, nearest first, takes a share of the remaining weight.

Paper: Tan et al. 2024, arXiv 2410.17980

With z the scaled logits, the softmax is replaced by:

    weight_ij = sigmoid(z_ij) x (product of 1 - sigmoid(z_it) for j < t < i)

The weights sum to less than 1, and the remainder is dropped. A token does not attend to itself
unless `attend_current` is set, so by default the first token's output is 0.

Checked against: flash-linear-attention
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from posemb.methods._pairs import sum_after
from posemb.position import Dims, Position, Scores, Strip


class StickBreaking(Position):
    bidirectional = False
    causal_reason = "it hands out its weight from the query backwards"
    shift_invariant = True
    reads_positions = False

    def __init__(self, dims: Dims, rngs: nnx.Rngs, attend_current: bool = False) -> None:
        super().__init__(dims, rngs)
        self.attend_current = attend_current

    def weights(self, strip: Strip, scores: Scores) -> Scores:
        if not self.attend_current:
            earlier = strip.k_at.index[:, None, :] < strip.q_at.index[:, :, None]
            strip = dataclasses.replace(strip, mask=strip.mask & earlier[:, None])
        passed_on = jax.nn.log_sigmoid(-scores)
        taken = scores + passed_on  # ln sigmoid(z), without a second logarithm
        return jnp.where(strip.mask, jnp.exp(taken + sum_after(strip, passed_on)), 0)
