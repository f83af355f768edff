"""The inner method in most layers, and no position term in the rest.

Paper: Yang et al. 2025, arXiv 2501.18795

Layer l, counted from 1, has no position term when `every` divides l. `every` is 4 by default, as
in SmolLM3 and Llama 4; in a model of fewer layers it is their number, so that the last has none.
The paper and Llama 4 also confine the RoPE layers to nearby keys, which is a matter of masks.

Checked against: transformers (SmolLM3)
"""

from typing import Any

from flax import nnx

from posemb.errors import require
from posemb.methods._wrapper import Wrapper
from posemb.methods.nope import NoPE
from posemb.position import Dims, Position


class Interleave(Wrapper):
    def __init__(
        self, dims: Dims, rngs: nnx.Rngs, every: int | None = None, **options: Any
    ) -> None:
        super().__init__(dims, rngs, **options)
        self.every = min(4, dims.layers) if every is None else every
        require(
            0 < self.every <= dims.layers,
            f"every must be from 1 to the number of layers, {dims.layers}, not {self.every}.",
        )
        require(
            "embed" not in self.inner.hooks(0),
            f"{type(self.inner).__name__} acts on the input, so no layer can leave it out. "
            "Choose an inner method that acts in attention.",
        )
        if self.every == 1:
            self.bidirectional, self.causal_reason = False, NoPE.causal_reason

    def serving(self, layer: int) -> Position:
        return self.inner if (layer + 1) % self.every else NoPE(self.dims, nnx.Rngs())
