"""The base classes of RoPE and of the methods that are built on it."""

import dataclasses
import math
from typing import Any, Literal

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from posemb import rotary
from posemb.errors import require, require_positive
from posemb.position import At, Dims, Encoded, Hidden, Keys, Position, Queries, Scores, Strip

Factor = float | Literal["auto"]
# A scaling factor. Each token has its own if it depends on the document's length.
Stretch = float | Float[Array, ""] | Float[Array, "#batch length 1"]
Angles = Float[Array, "#batch length pairs"]


class Rotary(Position):
    """Rotates q and k by position x `frequencies`. It has no parameters."""

    shift_invariant = True

    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        base: float = 10000.0,
        pairing: rotary.Pairing = "half",
        rotary_percentage: float = 1.0,
    ) -> None:
        super().__init__(dims, rngs)
        require_positive(base=base)
        require(
            0 < rotary_percentage <= 1,
            f"rotary_percentage is a fraction above 0 and up to 1, not {rotary_percentage}.",
        )
        self.rotary_width = int(dims.head_width * rotary_percentage)
        require(
            self.rotary_width > 0 and self.rotary_width % 2 == 0,
            f"The rotary width must be even and positive, but head width {dims.head_width} x "
            f"rotary_percentage {rotary_percentage} gives {self.rotary_width}. Change either.",
        )
        self.base, self.pairing = base, pairing

    @property
    def unscaled(self) -> rotary.Frequencies:
        return rotary.frequencies(self.rotary_width, self.base)

    def frequencies(self, at: At) -> rotary.AnyFrequencies:
        return self.unscaled

    def amplitude(self, at: At) -> Stretch:
        """Returns the factor on the rotated channels of both q and k."""
        return 1.0

    def encode(self, q: Queries, k: Keys, x: Hidden | None, at: At) -> Encoded:
        angle, amplitude = rotary.angles(at.position, self.frequencies(at)), self.amplitude(at)
        q, k = (rotary.rotate(y, angle, self.pairing, amplitude) for y in (q, k))
        return q, k, None


class Scaled(Rotary):
    """RoPE with its frequencies lowered, to reach `factor` times `original_length`."""

    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        factor: Factor = "auto",
        original_length: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dims, rngs, **options)
        require_positive(original_length=original_length)
        require(
            factor == "auto" or factor >= 1,
            f"factor (new length / original length) must be 1 or more, or auto, not {factor}.",
        )
        self.factor, self.original_length = factor, original_length or dims.train_length
        self.length_dependent = factor == "auto"

    def stretch(self, at: At) -> Stretch:
        return growth(at, self.original_length) if self.factor == "auto" else self.factor


def growth(at: At, original_length: int) -> Float[Array, "#batch length 1"]:
    """Returns the document's length divided by the original length, but at least 1."""
    return jnp.maximum(at.length / original_length, 1)[..., None]


class Ramped(Scaled):
    """The base of YaRN and MrRoPE, which interpolate gradually from pair `low` to pair `high`."""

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
        require(
            self.base > 1, f"{type(self).__name__.lower()} needs a base above 1, not {self.base}."
        )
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
        """Returns the fractional index of the pair that makes this many turns in training."""
        slowdown = self.original_length / (2 * math.pi * turns)
        return self.rotary_width / 2 * math.log(slowdown, self.base)

    def amplitude(self, at: At) -> Stretch:
        if self.attention_factor is not None:
            return self.attention_factor
        return 1 + 0.1 * jnp.log(self.stretch(at))


class Remapped(Rotary):
    """The base of ReRoPE and Self-Extend, which shorten the distances of `near` or more."""

    bidirectional = False
    causal_reason = "its source defines distances to the left only"
    pairwise = True

    def __init__(
        self, dims: Dims, rngs: nnx.Rngs, original_length: int | None = None, **options: Any
    ) -> None:
        super().__init__(dims, rngs, **options)
        require_positive(original_length=original_length)
        self.original_length = original_length or dims.train_length

    def set_window(self, window: int) -> None:
        # Named `window`, it would be recorded in the config and stop following `original_length`.
        require(
            0 < window <= self.original_length,
            f"window={window} must be from 1 to original_length={self.original_length}, since "
            "the model has not seen longer distances. Change either.",
        )
        self.near = window

    def far_angles(self, at: At) -> Angles:
        """Returns the angles for keys outside the window. Queries add `lead` to them."""
        raise NotImplementedError

    def lead(self, at: At) -> Angles | rotary.Frequencies:
        """Returns the angles that make far distances start at the window's edge."""
        raise NotImplementedError

    def encode(self, q: Queries, k: Keys, x: Hidden | None, at: At) -> Encoded:
        near_q, near_k, _ = super().encode(q, k, x, at)
        return near_q, near_k, rotary.rotate(k, self.far_angles(at), self.pairing)

    def score(self, strip: Strip) -> Scores:
        # The far query is made by rotating the encoded one further. No second copy is cached, and
        # a wrapper's changes to the query apply to far keys too.
        turn = self.far_angles(strip.q_at) - rotary.angles(strip.q_at.position, self.unscaled)
        turn += self.lead(strip.q_at)
        far = dataclasses.replace(
            strip, q=rotary.rotate(strip.q, turn, self.pairing), k=strip.extras
        )
        is_near = strip.distance[:, None] < self.near
        return jnp.where(is_near, super().score(strip), super().score(far))
