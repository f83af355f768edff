"""T5's relative bias: a learned value per head for each bucket of distances.

Paper: Raffel et al. 2020, arXiv 1910.10683

All layers share one table W, initialised from N(0, 0.02^2). Of the N = `num_buckets` buckets, the
first E = N // 2 hold one distance each, and the rest grow logarithmically:

    bias = gain x W[bucket, h]
    bucket = min(N - 1, E + floor((N - E) ln(n / E) / ln(max_distance / E)))    for distance n >= E

An encoder gives half of the buckets to each direction. This is what NeMo calls `relative`, though
its manual cites Shaw et al. for it.

T5 and NeMo have `num_buckets=32`, `max_distance=128` and `gain=1`. Here `max_distance` defaults to
half the training length, up to 128, so that training reaches every bucket, and there are fewer than
32 buckets if that leaves no room for them. `gain` defaults to sqrt(d), as in x-transformers and the
KERPLE paper's baseline. Under Adam, the bias then learns that many times faster.

Checked against: transformers (T5), NeMo, x-transformers
"""

import bisect
import functools

import jax.numpy as jnp
from flax import nnx

from posemb.errors import require, require_positive
from posemb.methods._inputs import normal_param
from posemb.position import Bias, Dims, Distances, Position


@functools.cache
def bucket_starts(buckets: int, max_distance: int) -> tuple[int, ...]:
    """Returns the first distance of each bucket after bucket 0.

    Some edges fall on exact integers, where logarithms could round either way, so this solves
    (n/E)^(N - E) >= (max_distance/E)^step in integers.
    """
    exact = buckets // 2
    steps = buckets - exact
    far = (
        bisect.bisect_left(
            range(max_distance + 1),
            max_distance**step * exact ** (steps - step),
            key=lambda n: n**steps,
        )
        for step in range(steps)
    )
    return (*range(1, exact), *far)


class Relative(Position):
    shift_invariant = True

    def __init__(
        self,
        dims: Dims,
        rngs: nnx.Rngs,
        num_buckets: int | None = None,
        max_distance: int | None = None,
        gain: float | None = None,
    ) -> None:
        super().__init__(dims, rngs)
        require_positive(max_distance=max_distance, gain=gain)
        sides = 1 if dims.causal else 2
        if max_distance is None:
            max_distance = min(128, max(dims.train_length // 2, 3))
        if num_buckets is None:  # those that hold one distance each must end before max_distance
            num_buckets = min(32, max(2 * sides * (max_distance - 1), 4))
        require(num_buckets >= 4, f"num_buckets must be at least 4, not {num_buckets}.")
        self.per_side = num_buckets // sides
        require(
            max_distance > self.per_side // 2,
            f"max_distance must exceed the {self.per_side // 2} distances that have a bucket "
            f"each, not {max_distance}. Raise it, or lower num_buckets.",
        )
        self.num_buckets, self.max_distance = num_buckets, max_distance
        self.gain = gain or dims.head_width**0.5
        self.table = normal_param(rngs, num_buckets, dims.heads)

    def bucket(self, distance: Distances) -> Distances:
        starts = jnp.array(bucket_starts(self.per_side, self.max_distance))
        if self.dims.causal:
            return (distance[..., None] >= starts).sum(-1)
        return (jnp.abs(distance)[..., None] >= starts).sum(-1) + self.per_side * (distance < 0)

    def bias(self, distance: Distances, layer: int) -> Bias:
        return self.gain * self.table[...].T[:, self.bucket(distance)]
