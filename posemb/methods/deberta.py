"""DeBERTa's disentangled attention: content and relative position get separate terms.

Paper: He et al. 2021, arXiv 2006.03654

The logit sums three terms: content to content, content to position, and position to content.

    logit = (q_i . k_j + q_i . K[r] + k_j . Q[r]) / sqrt(3d)
    r = clip(g(i - j) + B, 0, 2B - 1)

Q and K are a layer's two projections of one layer-normalised table with 2B rows, where B =
`position_buckets`. Both terms use the same row r, as in the authors' code. With
`share_att_key=True`, the projections are the layer's own query and key matrices.

The function g puts distances into buckets, and keeps their sign. With m = B // 2 and M =
`max_relative_positions`, a distance n up to m is unchanged, and a longer one becomes:

    g(n) = m + ceil((m - 1) ln(n / m) / ln((M - 1) / m))

Distances are first clamped to M - 1, which the authors do and transformers does not. M defaults to
the training length, and B to half of M. B = 0 turns the buckets off and gives the table 2M rows, as
in the first DeBERTa. No dropout is applied to the table.

Checked against: transformers (DeBERTa-v2)
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from posemb.errors import UsageError, require
from posemb.methods._inputs import normal_param
from posemb.position import Dims, Distances, Position, Scores, Strip, per_query_head


class DeBERTa(Position):
    shift_invariant = True
    pairwise = True

    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        position_buckets: int | None = None,
        max_relative_positions: int | None = None,
        share_att_key: bool = True,
    ) -> None:
        super().__init__(dims, rngs)
        most = dims.train_length if max_relative_positions is None else max_relative_positions
        buckets = most // 2 if position_buckets is None else position_buckets
        require(
            most > 0 and (buckets == 0 or 2 <= buckets // 2 < most - 1),
            f"position_buckets={buckets} must be 0, or from 4 to below twice "
            f"max_relative_positions={most}, which must be above 0. Change either.",
        )
        self.position_buckets, self.max_relative_positions = buckets, most
        self.share_att_key, self.span = share_att_key, buckets or most
        self.table = normal_param(rngs, 2 * self.span, dims.width)
        self.norm = nnx.LayerNorm(dims.width, epsilon=1e-7, use_fast_variance=False, rngs=rngs)
        if not share_att_key:
            self.query = normal_param(rngs, dims.layers, dims.width, dims.heads, dims.head_width)
            self.key = normal_param(rngs, dims.layers, dims.width, dims.kv_heads, dims.head_width)

    def bucket(self, distance: Distances) -> Distances:
        if not self.position_buckets:
            return distance
        exact, n = self.position_buckets // 2, np.arange(self.max_relative_positions)
        growth = np.log(np.maximum(n, exact) / exact) / np.log(n[-1] / exact)
        of_distance = np.where(n <= exact, n, exact + np.ceil((exact - 1) * growth))
        bucket = jnp.asarray(of_distance.astype(np.int32))[jnp.minimum(jnp.abs(distance), n[-1])]
        return jnp.sign(distance) * bucket

    def _row(self, distance: Distances) -> Distances:
        return jnp.clip(self.bucket(distance) + self.span, 0, 2 * self.span - 1)

    def _projected(self, strip: Strip) -> list[Float[Array, "1 rows heads head_width"]]:
        table, layer = self.norm(self.table[...])[None], strip.q_at.layer
        if not self.share_att_key:
            both = [jnp.einsum("brw,whd->brhd", table, w[layer]) for w in (self.query, self.key)]
        elif strip.project is None:
            raise UsageError(
                "deberta needs the layer's projections: pass `project`, or set share_att_key=False."
            )
        else:
            both = list(strip.project(table))
        return [per_query_head(x, self.dims.heads).astype(jnp.float32) for x in both]

    def score(self, strip: Strip) -> Scores:
        queries, keys = self._projected(strip)
        k = per_query_head(strip.k, self.dims.heads)
        terms = strip.by_distance(strip.q, keys[0], self._row)
        terms += strip.by_distance(k, queries[0], self._row, of_keys=True)
        return (super().score(strip) + self.dims.scale * terms) / 3**0.5
