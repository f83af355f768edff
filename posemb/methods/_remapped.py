"""What the methods share that give distant keys a smaller distance than their true one."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from posemb import rotary
from posemb.errors import require, require_positive
from posemb.methods._rotary import Rotary
from posemb.position import At, Dims, Encoded, Hidden, Keys, Queries, Scores, Strip

Angles = Float[Array, "#batch length pairs"]


class Remapped(Rotary):
    """RoPE for keys nearer than `near`, and a second pair of rotations for the rest."""

    bidirectional = False
    causal_reason = "its source defines distances to the left only"

    def __init__(
        self, dims: Dims, rngs: nnx.Rngs, original_length: int | None = None, **options: Any
    ) -> None:
        super().__init__(dims, rngs, **options)
        require_positive(original_length=original_length)
        self.original_length = original_length or dims.train_length

    def keep_exact(self, window: int) -> None:
        # It is not stored as `window`, so that a default goes on following `original_length`.
        require(
            0 < window <= self.original_length,
            f"window={window} must be from 1 to original_length={self.original_length}, since "
            "the model has not seen longer distances. Change either.",
        )
        self.near = window

    def far_angles(self, at: At) -> Angles:
        """The angles of keys when they are far. A query adds `lead` to them."""
        raise NotImplementedError

    def lead(self) -> float:
        """In tokens: what makes the far distance continue from the edge of the window."""
        raise NotImplementedError

    def encode(self, q: Queries, k: Keys, x: Hidden | None, at: At) -> Encoded:
        near_q, near_k, _ = super().encode(q, k, x, at)
        return near_q, near_k, rotary.rotate(k, self.far_angles(at), self.pairing)

    def score(self, strip: Strip) -> Scores:
        # The query is turned on from where `encode` left it, so no second copy is cached, and
        # whatever a wrapper has done to it counts for far keys too.
        turn = self.far_angles(strip.q_at) - rotary.angles(strip.q_at.position, self.unscaled)
        turn += self.lead() * self.unscaled % (2 * np.pi)
        far = dataclasses.replace(
            strip, q=rotary.rotate(strip.q, turn, self.pairing), k=strip.extras
        )
        is_near = strip.distance[:, None] < self.near
        return jnp.where(is_near, super().score(strip), super().score(far))
