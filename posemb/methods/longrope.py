"""LongRoPE: divides the frequency of each of RoPE's pairs by its own factor.

Paper: Ding et al. 2024, arXiv 2402.13753

Pair k's frequency becomes:

    w'_k = w_k / l_k

The list l is `short_factor` in documents of up to L = `original_length` tokens, and `long_factor`
in longer ones. `short_factor` defaults to all 1. `long_factor` has no default, because the paper
finds it by a search, which `posemb search` runs. `long_factor=linear` sets it all to s = `factor`,
which is linear interpolation. `factor=auto` means s = max(1, T / `original_length`) in a document
of T tokens.

The rotated channels of both q and k are multiplied by `attention_factor`, by default sqrt(1 + ln s
/ ln L). As in transformers, the first few positions are scaled like all the others.

Checked against: transformers (`longrope`)
"""

import math
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx

from posemb import rotary
from posemb.errors import require, require_positive
from posemb.methods._rotary import Scaled, Stretch
from posemb.position import At, Dims


class LongRoPE(Scaled):
    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        short_factor: tuple[float, ...] | None = None,
        long_factor: Literal["linear"] | tuple[float, ...] | None = None,
        attention_factor: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dims, rngs, **options)
        require_positive(attention_factor=attention_factor)
        require(self.original_length > 1, "longrope needs an original_length above 1.")
        require(
            long_factor is not None,
            "longrope needs its option long_factor, with one factor for each turned pair. Run "
            "`posemb search` to find them, and pass the file that it writes as --config.",
        )
        pairs = self.rotary_width // 2
        for name, given in (("short_factor", short_factor), ("long_factor", long_factor)):
            require(
                not isinstance(given, tuple) or (len(given) == pairs and min(given) > 0),
                f"{name} needs {pairs} numbers above 0, one for each turned pair, not {given}.",
            )
        self.short_factor, self.long_factor = short_factor, long_factor
        self.attention_factor, self.length_dependent = attention_factor, True

    def frequencies(self, at: At) -> rotary.AnyFrequencies:
        short = self.unscaled / np.array(self.short_factor or 1.0)
        long = self.unscaled / (
            self.stretch(at) if self.long_factor == "linear" else np.array(self.long_factor)
        )
        return jnp.where((at.length > self.original_length)[..., None], long, short)

    def amplitude(self, at: At) -> Stretch:
        if self.attention_factor is not None:
            return self.attention_factor
        return jnp.sqrt(1 + jnp.log(self.stretch(at)) / math.log(self.original_length))
