"""Selective RoPE: each token decides how far each pair of channels rotates.

Paper: Movahedi et al. 2025, github.com/timurcarstensen/selective-rope

Token t computes a step p_tk for each pair k, and the steps add up along the document. If every step
were 1, this would be RoPE.

    angle_ik = base^(-2k/d) x (sum of p_tk for t <= i)

To get p, the attention layer's input is cut into H slices, and each is scaled to unit length. A
projection of rank `rank` then gives one value per key head and pair, and a causal convolution over
`convolution_width` tokens follows.

Each layer has its own weights, initialised from N(0, 0.02^2). So p starts near 0, and the untrained
model is close to `nope`, not to `rope`. The defaults are those of the authors' configs. Their
optional gate, bias and activation are not implemented.

Checked against: the authors' code
"""

import numpy as np
from flax import nnx

from posemb import rotary
from posemb.errors import require, require_positive
from posemb.methods._inputs import Convolved, required
from posemb.position import At, Dims, Hidden, Keys, Mixed, Position, Queries, State, Values
from posemb.sequence import sum_of_turns, unit


class SelectiveRoPE(Position):
    bidirectional = False
    causal_reason = "its convolution reads earlier tokens only"
    shift_invariant = True
    reads_positions = False

    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        base: float = 500000.0,
        rank: int = 32,
        convolution_width: int = 4,
    ) -> None:
        super().__init__(dims, rngs)
        require_positive(base=base)
        require(
            dims.head_width % 2 == 0 and dims.width % dims.heads == 0,
            f"selective_rope needs an even head width, here {dims.head_width}, and a width that "
            f"the heads divide, here {dims.width} and {dims.heads}. Change the model's sizes.",
        )
        self.base = base
        pairs = dims.kv_heads * dims.head_width // 2
        self.speed = Convolved(dims, pairs, rank, convolution_width, rngs)

    def mix_tokens(
        self, q: Queries, k: Keys, v: Values, x: Hidden | None, at: At, state: State
    ) -> Mixed:
        x, (batch, length, key_heads, width) = required(x, "selective_rope"), k.shape
        recent, so_far = state or (None, None)
        slices = unit(x.reshape(batch, length, self.dims.heads, -1))
        speed, recent = self.speed(slices.reshape(x.shape), at, recent)
        per_token = np.tile(rotary.frequencies(width, self.base), key_heads) / (2 * np.pi)
        turns, so_far = sum_of_turns(speed * per_token, at, so_far)
        # `rotate` takes angles per token, so key heads are folded into the token axis.
        angle = 2 * np.pi * turns.reshape(batch, length * key_heads, -1)
        q, k = (
            rotary.rotate(y.reshape(*angle.shape[:2], -1, width), angle, "half").reshape(y.shape)
            for y in (q, k)
        )
        return q, k, v, (recent, so_far)
