"""YaRN: interpolates the slow pairs, leaves the fast ones, and sharpens attention.

Paper: Peng et al. 2023, arXiv 2309.00071

w'_k = w_k (1 - t_k + t_k / s), for s = `factor`. t_k rises linearly in k from 0, at the pair that
turns `beta_fast` times within `original_length`, to 1 at the pair that turns `beta_slow` times;
`truncate` rounds those two places outward. This is the authors' code: the paper's text ramps in
the number of turns instead. The turned channels of q and of k are each multiplied by
`attention_factor`, by default 1 + 0.1 ln s. `auto` is s = max(1, T / original_length) in a
document of T tokens. Below 201 tokens no pair makes 32 turns, so lower `beta_fast` there.

Checked against: transformers (`yarn`)
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from posemb import rotary
from posemb.errors import require, require_positive
from posemb.methods._rotary import Scaled, Stretch
from posemb.position import At, Dims


class YaRN(Scaled):
    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        attention_factor: float | None = None,
        beta_fast: float = 32.0,
        beta_slow: float = 1.0,
        truncate: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(dims, rngs, **options)
        require_positive(attention_factor=attention_factor, beta_slow=beta_slow)
        require(
            beta_fast >= beta_slow,
            f"beta_fast={beta_fast} cannot be below beta_slow={beta_slow}. Change either.",
        )
        require(self.base > 1, f"yarn needs a base above 1, not {self.base}.")
        self.attention_factor = attention_factor
        low, high = self._pair_turning(beta_fast), self._pair_turning(beta_slow)
        if truncate:
            low, high = math.floor(low), math.ceil(high)
        self.low, self.high = max(low, 0), min(high, self.rotary_width - 1)
        require(
            self.low <= self.high,
            f"No pair makes from {beta_slow} to {beta_fast} turns in {self.original_length} "
            "tokens. Change beta_slow, beta_fast or original_length.",
        )

    def _pair_turning(self, turns: float) -> float:
        slowdown = self.original_length / (2 * math.pi * turns)
        return self.rotary_width / 2 * math.log(slowdown, self.base)

    def frequencies(self, at: At) -> rotary.AnyFrequencies:
        pair = np.arange(self.rotary_width // 2)
        share = np.clip((pair - self.low) / (self.high - self.low or 0.001), 0, 1)
        return self.unscaled * (1 - share + share / self.stretch(at))

    def amplitude(self, at: At) -> Stretch:
        if self.attention_factor is not None:
            return self.attention_factor
        return 1 + 0.1 * jnp.log(self.stretch(at))
