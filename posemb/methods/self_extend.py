"""Self-Extend: RoPE in which groups of distant tokens share one position.

Paper: Jin et al. 2024, arXiv 2401.01325

With w = `window` and G = `group_size`, a key gets RoPE's logit for this distance:

    within the window    i - j
    past it              i // G - j // G + w - w // G

By default w is a quarter of L = `original_length`. `group_size=auto` keeps every distance below L:
in a document of T tokens, G is 1 up to T = L, and ceil(T / (L - w)) past it.

A fixed G, such as the authors' 8, must divide w, whose default is then rounded down to a whole
number of groups, but at least one. Documents of more than (L - w) G + w tokens would hold distances
that the model has not seen, and are `unsupported`.

Checked against: a float64 loop; RoPE at G = 1
"""

from typing import Any, Literal

import jax.numpy as jnp
from flax import nnx

from posemb import rotary
from posemb.errors import require, require_positive
from posemb.methods._rotary import Angles, Remapped
from posemb.position import At, Dims, PerToken


class SelfExtend(Remapped):
    shift_invariant = False

    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        window: int | None = None,
        group_size: int | Literal["auto"] = "auto",
        **options: Any,
    ) -> None:
        super().__init__(dims, rngs, **options)
        self.group_size, length = group_size, self.original_length
        if group_size == "auto":
            self.set_window(max(length // 4, 1) if window is None else window)
            require(
                self.near < length,
                f"window={self.near} leaves the groups no distance below original_length={length}. "
                "Lower it.",
            )
            self.length_dependent = True
        else:
            require_positive(group_size=group_size)
            if window is None:
                window = max(length // 4 // group_size, 1) * group_size
            require(
                window % group_size == 0,
                f"group_size={group_size} does not divide window={window}. Change either.",
            )
            self.set_window(window)
            self.max_length = (length - window) * group_size + window

    def _group_size(self, at: At) -> PerToken:
        if self.group_size != "auto":
            return jnp.full_like(at.length, self.group_size)
        groups = self.original_length - self.near
        return jnp.where(at.length > self.original_length, -(-at.length // groups), 1)

    def far_angles(self, at: At) -> Angles:
        return rotary.angles(at.position // self._group_size(at), self.unscaled)

    def lead(self, at: At) -> Angles:
        return rotary.angles(self.near - self.near // self._group_size(at), self.unscaled)
