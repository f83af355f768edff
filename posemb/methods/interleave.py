"""Uses the inner method in most layers, and no position term or another method in the rest.

Paper: Yang et al. 2025, arXiv 2501.18795

Counting layers from 1, those that are multiples of `every` have no position term. `every` defaults
to 4, as in SmolLM3 and Llama 4. In a model with fewer layers it defaults to their number, so the
last layer has no position term. A copy head has none either. The paper and Llama 4 also restrict
the RoPE layers to nearby keys; to do that, set `model.window` and `model.window_layers`.

To give those layers a second method instead, name it in `other`, and put its options under
`other_options`. For example, Gemma 3 has `every=6`, `other=rope` and `other_options.base=1e6`, with
`model.window_layers=LLLLLG`.

Checked against: transformers (SmolLM3)
"""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from posemb.errors import require
from posemb.methods._building import construct, inner_class
from posemb.methods._wrapper import Wrapper
from posemb.methods.nope import NoPE
from posemb.position import Dims, Position


class Interleave(Wrapper):
    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        every: int | None = None,
        other: str = "nope",
        other_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dims, rngs, **options)
        require(
            every is not None or dims.blocks > 1,
            "interleave would leave the inner method out of the only layer. Raise model.layers.",
        )
        self.every = min(4, dims.blocks) if every is None else every
        require(
            0 < self.every <= dims.blocks,
            f"every must be from 1 to the number of layers, {dims.blocks}, not {self.every}.",
        )
        require(
            "embed" not in self.inner.hooks(0),
            f"{type(self.inner).__name__} acts on the input, so no layer can leave it out. "
            "Choose an inner method that acts in attention.",
        )
        if other == "nope":
            self.other = None
            if self.every == 1:
                self.bidirectional, self.causal_reason = False, NoPE.causal_reason
        else:
            self.other = construct(inner_class(other), dims, rngs, other_options or {})
            self._declare_with(self.other)

    def _declare_with(self, other: Position) -> None:
        require(
            not other.hooks(0) & {"embed", "positions"},
            f"{type(other).__name__} acts once for all layers, so it cannot serve only some. "
            "Choose another `other`.",
        )
        if not other.bidirectional:
            self.bidirectional, self.causal_reason = False, other.causal_reason
        self.max_length = min(filter(None, (self.max_length, other.max_length)), default=None)
        self.shift_invariant &= other.shift_invariant
        self.length_dependent |= other.length_dependent
        self.reads_positions |= other.reads_positions
        self.reads_sinks |= other.reads_sinks
        self.needs_qk_norm |= other.needs_qk_norm

    def serving(self, layer: int) -> Position:
        if layer < self.dims.blocks and (layer + 1) % self.every:
            return self.inner
        return NoPE(self.dims, nnx.Rngs()) if self.other is None else self.other

    def constrain(self) -> None:
        super().constrain()
        if self.other is not None:
            self.other.constrain()
