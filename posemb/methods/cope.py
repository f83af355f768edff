"""CoPE: distance counts only the keys in between that the query finds relevant.

Paper: Golovneva et al. 2024, arXiv 2405.18719

Each key gets a gate from its scaled logit z. The sum of the gates from key j to query i is a
fractional position, which looks up a learned vector:

    p_ij = min(sum of sigmoid(z_it) for t from j to i, max_positions - 1)
    bias = q_i . e[p_ij]

The bias is interpolated linearly between whole positions, and is not scaled. Each layer has its own
table e, with `max_positions` rows, which its heads share. The table is initialised to 0.

`max_positions` defaults to a quarter of the training length, up to the paper's 64. Half-open gates
count only half the keys, and training must reach the last row, which all distant keys read.

Checked against: x-transformers; NoPE while e is 0
"""

import jax
import jax.numpy as jnp
from flax import nnx

from posemb.errors import require
from posemb.methods._pairs import sum_after
from posemb.position import Dims, Position, Scores, Strip


class CoPE(Position):
    bidirectional = False
    causal_reason = "it counts keys back from the query"
    shift_invariant = True
    reads_positions = False

    def __init__(self, dims: Dims, rngs: nnx.Rngs, max_positions: int | None = None) -> None:
        super().__init__(dims, rngs)
        if max_positions is None:
            max_positions = min(64, max(dims.train_length // 4, 2))
        require(max_positions > 1, f"max_positions must be 2 or more, not {max_positions}.")
        self.max_positions, self.last = max_positions, max_positions - 1
        self.table = nnx.Param(jnp.zeros((dims.layers, max_positions, dims.head_width)))

    def score(self, strip: Strip) -> Scores:
        logits = super().score(strip)
        gates = jax.nn.sigmoid(logits)
        place = jnp.minimum(gates + sum_after(strip, gates), self.last)
        below = jnp.clip(place.astype(jnp.int32), 0, self.last - 1)
        per_row = jnp.einsum("bqhd,pd->bhqp", strip.q, self.table[strip.q_at.layer])
        # A flat index saves memory: `take_along_axis` builds an index for every other axis too.
        flat = below + jnp.arange(0, per_row.size, self.last + 1).reshape(*per_row.shape[:3], 1)
        lower, upper = (
            per_row.ravel()[shift:].at[flat].get(mode="promise_in_bounds") for shift in (0, 1)
        )
        return logits + lower + (place - below) * (upper - lower)
