"""Kimi Delta Attention: Gated DeltaNet with a decay for each channel of the keys.

Paper: Kimi Team 2025, arXiv 2510.26692

It has `gated_deltanet`'s options and update, except that g is a vector, so that each row of S fades
at its own rate. The output's gate is a sigmoid. Both come through a projection of low rank, which
is the width of a head.

Checked against: transformers (Kimi Linear)
"""

import jax
import jax.numpy as jnp
from flax import nnx

from posemb.mixers._delta import DeltaRule
from posemb.mixers._layers import Decay, Projection, Tokens
from posemb.mixers._scan import Heads
from posemb.position import Hidden


class KDA(DeltaRule):
    def build_gates(self, rngs: nnx.Rngs) -> None:
        width, rank, channels = self.dims.width, self.value_width, self.heads * self.key_width
        self.step_down = Projection(width, rank, rngs)
        self.step_up = Projection(rank, channels, rngs)
        self.decay = Decay(self.heads, channels, rngs)
        self.gate_down = Projection(width, rank, rngs)
        self.gate_up = Projection(rank, self.heads * self.value_width, rngs)

    def gates(self, x: Hidden) -> tuple[Heads, Tokens]:
        _, log_decay = self.decay(self.step_up(self.step_down(x)))
        return log_decay, jax.nn.sigmoid(self.gate_up(self.gate_down(x)).astype(jnp.float32))
