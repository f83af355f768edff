"""Gated DeltaNet: a matrix memory that fades, and that each token corrects by the delta rule.

Paper: Yang et al. 2025, arXiv 2412.06464

q, k and v are projections of x that have passed a causal convolution and SiLU. q and k are scaled
to unit length, and q is divided by the root of `key_width`. Each head then updates its matrix S:

    S = exp(g) S,  with g = -A softplus(w . x + c)
    S = S + b k (v - S'k)',  with b = sigmoid(u . x)
    output = RMSNorm(S'q) * SiLU(W x)

`heads` and `key_width` default to attention's, and `value_width` to `key_width`. With fewer
`key_heads`, several heads share their q and k, as in Qwen3.5. `reflections=True` doubles b, as in
Olmo Hybrid, so that S can change sign.

Checked against: transformers (Qwen3.5, Olmo Hybrid)
"""

import jax
import jax.numpy as jnp
from flax import nnx

from posemb.mixers._delta import DeltaRule
from posemb.mixers._layers import Decay, Projection, Tokens
from posemb.mixers._scan import Heads
from posemb.position import Hidden


class GatedDeltaNet(DeltaRule):
    def build_gates(self, rngs: nnx.Rngs) -> None:
        self.step = Projection(self.dims.width, self.heads, rngs)
        self.decay = Decay(self.heads, self.heads, rngs)
        self.gate = Projection(self.dims.width, self.heads * self.value_width, rngs)

    def gates(self, x: Hidden) -> tuple[Heads, Tokens]:
        return self.decay(self.step(x))[1], jax.nn.silu(self.gate(x).astype(jnp.float32))
