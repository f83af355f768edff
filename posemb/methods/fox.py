"""Forgetting attention (FoX): each token's gate decides how much earlier tokens fade.

Paper: Lin et al. 2025, arXiv 2503.02130

Each token t computes a forget gate from the attention layer's input x. A key is penalised by all
the gates after it, up to the query's own:

    f_t = sigmoid(w . x_t + c)
    bias = sum of ln f_t for t from j + 1 to i

The sum covers only the tokens that the query sees. Each layer and head has its own w, initialised
from N(0, 0.02^2), and its own c, which starts at `initial_offset`. The authors start c at 0, and
x-transformers at 5.

With `ungated_heads`, that many last heads have no gate, and so no position term, in every layer
from `first_ungated_layer` on. The paper's "Pro" block is `model.preset=fox_pro`.

Checked against: x-transformers, flash-linear-attention; ALiBi for a constant gate
"""

import jax
import jax.numpy as jnp
from flax import nnx

from posemb.errors import require
from posemb.methods._inputs import normal_param, required
from posemb.methods._pairs import sum_after
from posemb.position import (
    At,
    Dims,
    Encoded,
    Extras,
    Hidden,
    Keys,
    LogGates,
    Position,
    Queries,
    Scores,
    Strip,
)


class FoX(Position):
    bidirectional = False
    causal_reason = "its gates fade the past only"
    shift_invariant = True
    reads_positions = False

    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        initial_offset: float = 0.0,
        ungated_heads: int = 0,
        first_ungated_layer: int = 0,
    ) -> None:
        super().__init__(dims, rngs)
        require(
            0 <= ungated_heads <= dims.heads,
            f"ungated_heads must be from 0 to the {dims.heads} heads, not {ungated_heads}.",
        )
        require(
            0 <= first_ungated_layer < (dims.layers if ungated_heads else 1),
            f"first_ungated_layer needs ungated_heads, and must be from 0 to {dims.layers - 1}.",
        )
        self.ungated_heads, self.first_ungated_layer = ungated_heads, first_ungated_layer
        self.gate = normal_param(rngs, dims.layers, dims.width, dims.heads)
        self.offset = nnx.Param(jnp.full((dims.layers, dims.heads), initial_offset, jnp.float32))

    def encode(self, q: Queries, k: Keys, x: Hidden | None, at: At) -> Encoded:
        x = required(x, "fox")
        log_gates = jax.nn.log_sigmoid(x @ self.gate[at.layer] + self.offset[at.layer])
        if self.ungated_heads and at.layer >= self.first_ungated_layer:
            log_gates = log_gates.at[..., -self.ungated_heads :].set(0)
        return q, k, log_gates

    def score(self, strip: Strip) -> Scores:
        gates = self.score_as_gates(strip.extras, strip.k_at)
        return super().score(strip) + sum_after(strip, gates.mT[:, :, None])

    def score_as_gates(self, extras: Extras, at: At) -> LogGates:
        return extras
