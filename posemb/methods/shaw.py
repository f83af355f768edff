"""Shaw's relative positions: learned vectors for each distance, added to keys and values.

Paper: Shaw et al. 2018, arXiv 1803.02155

Distances are clipped to K = `max_distance`, and look up a row in each of two tables:

    r = clip(j - i, -K, K)
    logit = q_i . (k_j + A_K[r]) / sqrt(d)
    output = sum over j of weight_ij (v_j + A_V[r])

Each layer has its own two tables, which its heads share. `value_term=False` leaves out A_V, as
`relative_key` does in transformers. K defaults to half the training length, up to the paper's 16.

Checked against: transformers (Wav2Vec2-BERT); float64 for the value term
"""

import jax
import jax.numpy as jnp
from flax import nnx

from posemb.errors import require_positive
from posemb.position import Dims, Distances, Outputs, Position, Scores, Strip


class Shaw(Position):
    shift_invariant = True
    pairwise = True

    def __init__(
        self, dims: Dims, rngs: nnx.Rngs, max_distance: int | None = None, value_term: bool = True
    ) -> None:
        super().__init__(dims, rngs)
        if max_distance is None:
            max_distance = min(16, max(dims.train_length // 2, 1))
        require_positive(max_distance=max_distance)
        self.max_distance, self.value_term = max_distance, value_term
        init = nnx.initializers.glorot_uniform(batch_axis=0)
        size = (dims.layers, 2 * max_distance + 1, dims.head_width)
        self.key_table = nnx.Param(init(rngs.params(), size))
        if value_term:
            self.value_table = nnx.Param(init(rngs.params(), size))

    def _row(self, distance: Distances) -> Distances:
        return jnp.clip(-distance, -self.max_distance, self.max_distance) + self.max_distance

    def score(self, strip: Strip) -> Scores:
        term = strip.by_distance(strip.q, self.key_table[strip.q_at.layer], self._row)
        return super().score(strip) + self.dims.scale * term

    def mix(self, strip: Strip, weights: Scores) -> Outputs:
        out = super().mix(strip, weights)
        if not self.value_term:
            return out
        table = self.value_table[strip.q_at.layer]
        # Summing the rows by their weights is the transpose of multiplying a vector by each row.
        zeros = jnp.zeros_like(out, jnp.float32)
        _, summed = jax.vjp(lambda x: strip.by_distance(x, table, self._row), zeros)
        return out + summed(weights)[0]
