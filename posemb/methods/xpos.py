"""xPos: RoPE whose pairs of channels also decay with distance.

Paper: Sun et al. 2023, arXiv 2212.10554

Pair k's share of the logit is multiplied by:

    zeta_k^((i - j) / scale_base),  where zeta_k = (2k/d + 0.4) / 1.4

`scale_base` is 512 in torchscale and 2048 in NeMo. Those implementations split the factor between q
and k around one central position, which overflows float32 by 73,000 tokens. Here each group of
queries has its own centre, so any length works.

The paper's blockwise causal mask is not part of this method. To use it, set `model.mask_block`.

Checked against: torchscale, NeMo, rotary-embedding-torch; float64 at 100,000 tokens
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from posemb import rotary
from posemb.errors import require, require_positive
from posemb.position import At, Dims, Encoded, Hidden, Keys, Position, Queries, Scores, Strip

# Queries within this many scale_base of their centre are amplified by at most 3.5^32 = 3e17.
REACH = 32


class XPos(Position):
    bidirectional = False
    causal_reason = "it would amplify the keys to the right instead of damping them"
    shift_invariant = True
    pairwise = True

    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        scale_base: float = 512.0,
        base: float = 10000.0,
        pairing: rotary.Pairing = "adjacent",
    ) -> None:
        super().__init__(dims, rngs)
        require_positive(scale_base=scale_base, base=base)
        require(
            dims.head_width % 2 == 0,
            f"The rotary width must be even, but heads are {dims.head_width} wide. "
            "Change model.width or model.heads.",
        )
        self.scale_base, self.base, self.pairing = scale_base, base, pairing

    def encode(self, q: Queries, k: Keys, x: Hidden | None, at: At) -> Encoded:
        angle = rotary.angles(at.position, rotary.frequencies(self.dims.head_width, self.base))
        return rotary.rotate(q, angle, self.pairing), rotary.rotate(k, angle, self.pairing), None

    def score(self, strip: Strip) -> Scores:
        size = max(1, int(REACH * self.scale_base))
        groups = [slice(i, i + size) for i in range(0, strip.q.shape[1], size)]
        return jnp.concatenate([self._score_group(strip, group) for group in groups], axis=2)

    def _score_group(self, strip: Strip, group: slice) -> Scores:
        q, q_at = jax.tree.map(lambda x: x[:, group], (strip.q, strip.q_at))
        width = self.dims.head_width
        log_zeta = rotary.spread(
            jnp.log((jnp.arange(0, width, 2) / width + 0.4) / 1.4), self.pairing
        )

        def behind(at: At) -> jax.Array:
            """How far each token is behind its document's last query in the group."""
            same = at.segment[:, :, None] == q_at.segment[:, None, :]
            ahead = q_at.position[:, None, :] - at.position[:, :, None]
            return jnp.where(same, ahead, 0).max(-1, initial=0)[..., None, None] / self.scale_base

        q = (q * jnp.exp(-behind(q_at) * log_zeta)).astype(q.dtype)
        k = (strip.k * jnp.exp(behind(strip.k_at) * log_zeta)).astype(q.dtype)
        return super().score(dataclasses.replace(strip, q=q, k=k))
