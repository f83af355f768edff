"""Dual Chunk Attention: RoPE whose positions restart in every chunk.

Paper: An et al. 2024, arXiv 2402.17463

Let c = `chunk_size` and w = `local_window`, which default to 3/4 and 1/8 of L = `original_length`.
The document is cut into chunks of m = c - w tokens, and key j has position j mod m. The position of
query i depends on where the key is:

    in the same chunk        i mod m
    in the previous chunk    min(i mod m + m, c)
    in an older chunk        min(2m - 1, c)

So no distance exceeds c. Distant keys are moved even in a document that is shorter than L.

`sharpen=True` multiplies the rotated channels of both q and k by 1 + 0.05 ln max(1, T / L) in a
document of T tokens. The authors' code does this, but the results in their paper were obtained
without it.

Checked against: the authors' code
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import nnx

from posemb import rotary
from posemb.errors import require, require_positive
from posemb.methods._rotary import Rotary, Stretch, growth
from posemb.position import At, Dims, Encoded, Hidden, Keys, PerToken, Queries, Scores, Strip


class DualChunk(Rotary):
    bidirectional = False
    causal_reason = "its source defines distances to the left only"
    shift_invariant = False
    pairwise = True

    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        chunk_size: int | None = None,
        local_window: int | None = None,
        sharpen: bool = False,
        original_length: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dims, rngs, **options)
        require_positive(original_length=original_length)
        length = self.original_length = original_length or dims.train_length
        # Under their options' names, these would be recorded and stop following `original_length`.
        self.furthest = 3 * length // 4 if chunk_size is None else chunk_size
        window = length // 8 if local_window is None else local_window
        require(
            0 < self.furthest <= length,
            f"chunk_size={self.furthest} must be from 1 to original_length={length}, since the "
            "model has not seen longer distances. Change either.",
        )
        require(
            0 <= window < self.furthest,
            f"local_window={window} must be from 0 to below chunk_size={self.furthest}, since a "
            "chunk holds their difference. Change either.",
        )
        self.period = self.furthest - window
        self.sharpen = self.length_dependent = sharpen

    def amplitude(self, at: At) -> Stretch:
        return 1 + 0.05 * jnp.log(growth(at, self.original_length)) if self.sharpen else 1.0

    def encode(self, q: Queries, k: Keys, x: Hidden | None, at: At) -> Encoded:
        return super().encode(q, k, x, dataclasses.replace(at, position=at.position % self.period))

    def score(self, strip: Strip) -> Scores:
        chunk, place = jnp.divmod(strip.q_at.position, self.period)
        apart = (chunk[:, :, None] - strip.k_at.position[:, None] // self.period)[:, None]
        previous = self._score_from(strip, place, place + self.period)
        older = self._score_from(strip, place, 2 * self.period - 1)
        return jnp.where(apart == 0, super().score(strip), jnp.where(apart == 1, previous, older))

    def _score_from(self, strip: Strip, place: PerToken, wanted: PerToken | int) -> Scores:
        """Scores the strip with its queries rotated from position `place` to `wanted`."""
        turn = rotary.angles(jnp.minimum(wanted, self.furthest) - place, self.unscaled)
        q = rotary.rotate(strip.q, turn, self.pairing)
        return super().score(dataclasses.replace(strip, q=q))
