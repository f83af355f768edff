"""DAPE: a small network reads the logits and corrects the inner method's bias.

Paper: Zheng et al. 2024, arXiv 2405.14722

For each query and key, let z hold the scaled q . k of every head, and b what the inner method adds
to them. By default that is KERPLE's logarithmic bias. Then:

    logits = z + b + f([z; b])

Each layer has its own network f, of sizes 2H -> `mlp_width` -> H, with a leaky ReLU. It has no
output bias, since the softmax would cancel one. Where b is -inf, f reads 0 instead.

This is the first version of DAPE, not the later one with convolutions.

Checked against: a float64 loop, over `kerple` and over `fire`; the inner method when f is 0
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from posemb.methods._pairs import PairNetwork
from posemb.methods._wrapper import Inner, Wrapper
from posemb.position import Dims, Position, Scores, Strip


class DAPE(Wrapper):
    pairwise = True

    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        inner: Inner = "kerple",
        mlp_width: int = 32,
        **options: Any,
    ) -> None:
        super().__init__(dims, rngs, inner=inner, **options)
        self.correction = PairNetwork(dims.layers, 2 * dims.heads, mlp_width, dims.heads, rngs)

    def score(self, strip: Strip) -> Scores:
        layer = strip.q_at.layer
        products, scores = Position.score(self, strip), super().score(strip)
        bias = self.bias(strip.distance, layer).swapaxes(0, 1)
        added = scores - products + jnp.where(jnp.isneginf(bias), 0, bias)
        features = jnp.where(strip.mask, jnp.concatenate([products, added], 1), 0)
        # Attention itself adds the inner method's `bias` to what this returns.
        return scores + self.correction(features, layer, jax.nn.leaky_relu)
