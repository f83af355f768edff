"""Cross-attention: the encoded source, and the positions of a target relative to it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from posemb.attention.hooks import KeySide, take
from posemb.attention.masks import Visible
from posemb.config.schema import Alignment
from posemb.errors import require
from posemb.position import At, Position


def require_crossable(method: Position) -> None:
    hooks = frozenset().union(*map(method.hooks, range(method.dims.layers)))
    reasons = {
        "has no position term": not hooks,
        "acts on the input, where cross-attention already sees it": "embed" in hooks,
        "chooses the positions of each sequence alone": "positions" in hooks,
        "carries a state along one sequence": "mix_tokens" in hooks,
        "follows one sequence's length, unless given a fixed factor": method.length_dependent,
        "has a longest length": method.max_length,
        "numbers the keys of one sequence": method.reads_sinks,
    }
    reason = next(filter(reasons.get, reasons), None)
    require(
        not reason,
        f"{type(method).__name__} {reason}, so it cannot serve cross-attention. Unset "
        "model.cross_position, or choose a method such as alibi, relative or rope.",
    )


def placed(alignment: Alignment, target: At, source: At, visible: Visible) -> tuple[At, At]:
    """Returns the positions of the queries and of the keys, on one shared axis.

    Under `after_source`, each target's positions continue from the end of its own source.
    """
    start = visible.keys if alignment == "after_source" else 0
    index, count, length, segment = jnp.broadcast_arrays(
        start + target.index, jnp.maximum(visible.keys, 1), target.length, target.segment
    )
    keys = dataclasses.replace(source, position=source.index)
    return At(index, index, count, length, segment), keys


def no_positions(length: int) -> At:
    """Returns an `At` of zeros, for attention that has no position term."""
    return At(*[jnp.zeros((1, length), jnp.int32)] * 5)


class Memory(NamedTuple):
    """The encoder's final states, and which of them each of the decoder's tokens sees."""

    states: Float[Array, "batch source_length width"]
    visible: Visible
    methods: Sequence[Position]  # by layer
    target_at: At | None = None  # this and the next are set only with `model.cross_position`
    source_at: At | None = None
    encoded: Sequence[KeySide] = ()  # by layer; generation computes them once

    def part(self, start: int | Int[Array, ""], size: int) -> "Memory":
        """Returns the memory for `size` consecutive decoder tokens."""
        visible, at = take((self.visible, self.target_at), start, size)
        return self._replace(visible=visible, target_at=at)

    def places(self, layer: int) -> tuple[At, At]:
        """Returns the `At` of the queries and of the keys at this layer."""
        target = self.target_at or no_positions(self.visible.first.shape[1])
        source = self.source_at or no_positions(self.states.shape[1])
        return dataclasses.replace(target, layer=layer), dataclasses.replace(source, layer=layer)
