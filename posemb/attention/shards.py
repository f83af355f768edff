"""Attention over a row that is split among devices, each of which holds one run of its tokens.

Everything but attention treats each token alone, and so needs nothing from the other devices. For
attention they trade their tokens for heads: each gets the whole row of some heads, and runs any
backend on it as usual. Where the method's hooks need all heads, each gathers the keys instead.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Int

from posemb.attention.dispatch import Choice, attend_sides
from posemb.attention.hooks import KeySide, QuerySide, take
from posemb.attention.layout import Layout
from posemb.attention.spec import ON_PAIRS
from posemb.position import (
    At,
    Bias,
    Distances,
    Extras,
    LogGates,
    Outputs,
    Position,
    Project,
    Scores,
    Strip,
    per_query_head,
)
from posemb.sequence import later_sums
from posemb.system import mesh


@dataclasses.dataclass(frozen=True)
class Shards:
    """Each `count` adjacent devices share their rows. It works only inside `mesh.per_device`."""

    count: int
    length: int  # of a whole row; the last shards are padded if `count` does not divide it

    @property
    def size(self) -> int:
        return -(-self.length // self.count)

    @property
    def index(self) -> Int[Array, ""]:
        return lax.axis_index(mesh.AXIS) % self.count

    @property
    def _groups(self) -> list[list[int]]:
        firsts = range(0, lax.axis_size(mesh.AXIS), self.count)
        return [list(range(first, first + self.count)) for first in firsts]

    def _padded(self, x: Array) -> Array:
        spare = self.size * self.count - self.length
        return jnp.pad(x, [(0, 0), (0, spare), *[(0, 0)] * (x.ndim - 2)], "edge")

    def own(self, tree: Any) -> Any:
        """This device's tokens of arrays that it holds whole."""
        return take(jax.tree.map(self._padded, tree), self.index * self.size, self.size)

    def gathered(self, tree: Any) -> Any:
        def gather(x: Array) -> Array:
            whole = lax.all_gather(x, mesh.AXIS, axis=1, axis_index_groups=self._groups, tiled=True)
            return whole[:, : self.length]

        return jax.tree.map(gather, tree)

    def token_before(self, x: Array) -> Array:
        """The last token of the shard before. The first shard gets zeros."""
        pairs = [(device, device + 1) for group in self._groups for device in group[:-1]]
        return lax.ppermute(x[:, -1:], mesh.AXIS, pairs)

    def to_heads(self, x: Array) -> Array:
        """From [batch, own tokens, heads, ...] to [batch, all tokens, own heads, ...]."""
        whole = lax.all_to_all(x, mesh.AXIS, 2, 1, axis_index_groups=self._groups, tiled=True)
        return whole[:, : self.length]

    def to_tokens(self, x: Array) -> Array:
        x = self._padded(x)
        return lax.all_to_all(x, mesh.AXIS, 1, 2, axis_index_groups=self._groups, tiled=True)


@dataclasses.dataclass(frozen=True)
class ShardLayout(Layout):
    """The layout of one device's tokens. What they see is still given in slots of the whole row."""

    whole: Layout = dataclasses.field(kw_only=True)
    shards: Shards = dataclasses.field(kw_only=True)

    @classmethod
    def of(cls, whole: Layout, shards: Shards) -> "ShardLayout":
        at, documents, visible = shards.own((whole.at, whole.documents, whole.visible))
        fields = vars(whole) | {"at": at, "documents": documents, "visible": visible}
        return cls(**fields, whole=whole, shards=shards)


class _OwnHeads(Position):
    """What a method adds to the logits of one device's heads: a bias, forget gates, or both."""

    def __init__(self, method: Position, shards: Shards, has_gates: bool) -> None:
        heads = method.dims.heads // shards.count
        super().__init__(dataclasses.replace(method.dims, heads=heads, kv_heads=heads), nnx.Rngs())
        self.method, self.shards, self.has_gates = method, shards, has_gates

    def hooks(self, layer: int) -> frozenset[str]:
        return self.method.hooks(layer) & {"positions", "bias", "score"}

    def kernel_forms(self, layer: int) -> frozenset[str]:
        return frozenset({"score_as_gates"} if self.has_gates else ())

    def bias(self, distance: Distances, layer: int) -> Bias:
        heads = self.dims.heads
        bias = self.method.bias(distance, layer)
        return lax.dynamic_slice_in_dim(bias, self.shards.index * heads, heads)

    def score(self, strip: Strip) -> Scores:
        scores = super().score(strip)
        if not self.has_gates:
            return scores
        return scores + later_sums(jnp.where(strip.mask, strip.extras.mT[:, :, None], 0))

    def score_as_gates(self, extras: Extras, at: At) -> LogGates:
        return extras


def attend_shards(
    method: Position,
    queries: QuerySide,
    keys: KeySide,
    layout: ShardLayout,
    backend: Choice,
    project: Project,
) -> Outputs:
    """`queries` and `keys` are this device's tokens, as the method's `encode` left them."""
    shards, whole, layer, heads = layout.shards, layout.whole, layout.at.layer, method.dims.heads
    has_gates = "score_as_gates" in method.kernel_forms(layer)
    on_pairs = method.hooks(layer) & ON_PAIRS
    if heads % shards.count or on_pairs - {"bias", *(["score"] if has_gates else [])}:
        return attend_sides(method, queries, shards.gathered(keys), None, None, backend, project)
    k, v = (x if x.shape[2] % shards.count == 0 else per_query_head(x, heads) for x in keys[:2])
    gates = None
    if has_gates:
        gates = method.score_as_gates(keys.extras, keys.at)
        gates = jnp.broadcast_to(gates, queries.q.shape[:3])
    q, k, v, gates, sink = jax.tree.map(
        shards.to_heads, (queries.q, k, v, gates, queries.softmax.sink)
    )
    softmax = dataclasses.replace(queries.softmax, sink=sink)
    sides = QuerySide(q, gates, whole.at, whole.visible, softmax), KeySide(k, v, gates, whole.at)
    own = _OwnHeads(method, shards, has_gates)
    return shards.to_tokens(attend_sides(own, *sides, whole, None, backend))
