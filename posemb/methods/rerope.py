"""ReRoPE: RoPE whose distances stop growing, or grow slowly, past a window.

Paper: Su 2023, github.com/bojone/rerope

A key at distance n = i - j gets RoPE's logit for a shorter distance. With w = `window`, which
defaults to an eighth of `original_length`:

    within the window          n
    past it                    w
    past it, with leak = c     w + (n - w) / c

Setting `leak` gives Leaky ReRoPE, for which the author uses c = 16. The author also applies log-n
scaling; to do the same, wrap this method in `logn`.

LM-Infinite is this method with w = `original_length`, under a mask that has the same window and
some sinks.

Checked against: a float64 loop; RoPE when the window covers the input, and at c = 1
"""

import math
from typing import Any

from flax import nnx

from posemb import rotary
from posemb.errors import require
from posemb.methods._rotary import Angles, Remapped
from posemb.position import At, Dims


class ReRoPE(Remapped):
    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        window: int | None = None,
        leak: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dims, rngs, **options)
        require(leak is None or leak >= 1, f"leak divides distances: 1 or more, not {leak}.")
        self.set_window(max(self.original_length // 8, 1) if window is None else window)
        self.slope = 0.0 if leak is None else 1 / leak

    def far_angles(self, at: At) -> Angles:
        return rotary.angles(at.position, self.slope * self.unscaled)

    def lead(self, at: At) -> rotary.Frequencies:
        return self.near * (1 - self.slope) * self.unscaled % (2 * math.pi)
