"""RoPE: queries and keys are rotated by angles proportional to their positions.

Paper: Su et al. 2021, arXiv 2104.09864

The first r = floor(d x `rotary_percentage`) channels of each head form pairs. At position p, pair k
is rotated by:

    angle = p base^(-2k/r)

`pairing=half` pairs channels k and k + r/2, and `pairing=adjacent` pairs 2k and 2k + 1.

Position interpolation (Chen et al. 2023, arXiv 2306.15595) divides positions by s =
`seq_len_interpolation_factor`. For token i in a document of T tokens:

    by default             p = i / s                              as in Megatron and transformers
    dynamic_linear=True    p = i / max(s, T / original_length)    as in NeMo 1.23

s = `auto` means max(1, T / `original_length`), which is the same as `dynamic_linear` with s = 1.

Checked against: transformers (Llama), NeMo, megatron-core, x-transformers, rotary-embedding-torch
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx

from posemb import rotary
from posemb.errors import require, require_positive
from posemb.methods._rotary import Factor, Rotary
from posemb.position import At, Dims


class RoPE(Rotary):
    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        seq_len_interpolation_factor: Factor = 1.0,
        dynamic_linear: bool = False,
        original_length: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dims, rngs, **options)
        factor = seq_len_interpolation_factor
        require(
            not (dynamic_linear and factor == "auto"),
            "seq_len_interpolation_factor=auto already follows the length. Unset dynamic_linear.",
        )
        self.length_dependent = dynamic_linear or factor == "auto"
        self.factor = 1.0 if factor == "auto" else factor
        require_positive(seq_len_interpolation_factor=self.factor, original_length=original_length)
        require(
            self.length_dependent or original_length is None,
            "original_length applies only with dynamic_linear=True or "
            "seq_len_interpolation_factor=auto. Unset it.",
        )
        self.original_length = (
            (original_length or dims.train_length) if self.length_dependent else None
        )

    @classmethod
    def idle_options(cls, options: Mapping[str, Any]) -> set[str]:
        follows = (
            options.get("dynamic_linear") or options.get("seq_len_interpolation_factor") == "auto"
        )
        return set() if follows else {"original_length"}

    def frequencies(self, at: At) -> rotary.AnyFrequencies:
        if self.original_length is None:
            return self.unscaled / self.factor
        return self.unscaled / jnp.maximum(self.factor, at.length / self.original_length)[..., None]
