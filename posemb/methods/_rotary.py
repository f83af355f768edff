"""What RoPE and the methods built on it share."""

from typing import Any, Literal

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from posemb import rotary
from posemb.errors import require, require_positive
from posemb.position import At, Dims, Encoded, Hidden, Keys, Position, Queries

Factor = float | Literal["auto"]
# One number, or one per token when it follows from the length.
Stretch = float | Float[Array, ""] | Float[Array, "#batch length 1"]


class Rotary(Position):
    """Turns q and k by position x `frequencies`. It has no parameters."""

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
        """Multiplies the turned channels of both q and k."""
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
            f"factor is the new length over the original: 1 or more, or auto, not {factor}.",
        )
        self.factor, self.original_length = factor, original_length or dims.train_length
        self.length_dependent = factor == "auto"

    def stretch(self, at: At) -> Stretch:
        return growth(at, self.original_length) if self.factor == "auto" else self.factor


def growth(at: At, original_length: int) -> Float[Array, "#batch length 1"]:
    """The document's length over the original length, and 1 within it."""
    return jnp.maximum(at.length / original_length, 1)[..., None]
