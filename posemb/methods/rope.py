"""Rotary embeddings: queries and keys turn by an angle proportional to their position.

Paper: Su et al. 2021, arXiv 2104.09864

The first r = floor(head_width x rotary_percentage) channels form pairs, and pair k at position
p turns by p base^(-2k/r). `half` pairs channels (k, k + r/2), `adjacent` pairs (2k, 2k + 1).
Position interpolation (Chen et al. 2023, arXiv 2306.15595) uses p = i / s for
s = seq_len_interpolation_factor, as Megatron and transformers do. NeMo 1.23 instead uses
p = i / max(s, T / original_length) in a document of T tokens: that is `dynamic_linear`.
"""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from posemb import rotary
from posemb.errors import require, require_positive
from posemb.position import At, Dims, Encoded, Hidden, Keys, Position, Queries


class RoPE(Position):
    shift_invariant = True

    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        base: float = 10000.0,
        pairing: rotary.Pairing = "half",
        rotary_percentage: float = 1.0,
        seq_len_interpolation_factor: float = 1.0,
        dynamic_linear: bool = False,
        original_length: int | None = None,
    ) -> None:
        super().__init__(dims, rngs)
        require_positive(
            base=base,
            seq_len_interpolation_factor=seq_len_interpolation_factor,
            original_length=original_length,
        )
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
        require(
            dynamic_linear or original_length is None,
            "original_length applies only with dynamic_linear=True. Unset it.",
        )
        self.base, self.pairing, self.factor = base, pairing, seq_len_interpolation_factor
        self.length_dependent = dynamic_linear
        self.original_length = (original_length or dims.train_length) if dynamic_linear else None

    def angles(self, at: At) -> Float[Array, "#batch length pairs"]:
        frequencies = rotary.frequencies(self.rotary_width, self.base)
        if self.original_length is None:
            return rotary.angles(at.position, frequencies / self.factor)
        factor = jnp.maximum(self.factor, at.length / self.original_length)
        return (at.position / factor)[..., None] * jnp.asarray(frequencies, jnp.float32)

    def encode(self, q: Queries, k: Keys, x: Hidden | None, at: At) -> Encoded:
        angle = self.angles(at)
        return rotary.rotate(q, angle, self.pairing), rotary.rotate(k, angle, self.pairing), None
