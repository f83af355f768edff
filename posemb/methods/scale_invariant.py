"""Scale-invariant attention: distant keys' logits get a larger variance and a lower mean.

Paper: Anson et al. 2025, arXiv 2505.17083

With z the inner method's score:

    u = ln(1 + |i - j| / tau)
    logit = sqrt(1 + 2u) z - 2u

If the inner method has a bias, it is added afterwards. The formula assumes that z has unit
variance, so `model.qk_norm` is on unless a config sets it or trained weights lack it. The authors
apply it to `p_rope`, and found that it extrapolates badly when applied to plain `rope`.

Checked against: a float64 loop
"""

from typing import Any

import jax.numpy as jnp
from flax import nnx

from posemb.errors import require_positive
from posemb.methods._wrapper import Inner, Wrapper
from posemb.position import Dims, Scores, Strip


class ScaleInvariant(Wrapper):
    pairwise = True

    def __init__(
        self, dims: Dims, rngs: nnx.Rngs, inner: Inner = "p_rope", tau: float = 10.0, **options: Any
    ) -> None:
        super().__init__(dims, rngs, inner=inner, **options)
        require_positive(tau=tau)
        self.tau, self.reads_positions, self.needs_qk_norm = tau, True, True

    def score(self, strip: Strip) -> Scores:
        u = jnp.log1p(jnp.abs(strip.distance[:, None]) / self.tau)
        return jnp.sqrt(1 + 2 * u) * super().score(strip) - 2 * u
