"""JAX's splash attention for TPUs. It takes no bias, so a bias becomes extra channels of q and k.

A TPU multiplies in bfloat16, so each added channel holds only values that bfloat16 holds exactly.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as library
from jaxtyping import Array

from posemb.attention import device
from posemb.attention.masks import Mask
from posemb.attention.operands import Operands, running_sum
from posemb.attention.spec import Backend, Spec
from posemb.position import Channels, LogGates, Outputs, per_query_head

BLOCKS = (512, 256, 128)
# Splash keeps 3 bytes for each pair of 512-token blocks in a TPU's 1 MiB of scalar memory.
LONGEST = 1 << 18
ADDED_AT_ONCE = 16  # channels that a TPU's matrix unit sums in one step


def attend(x: Operands) -> Outputs:
    batch, length, heads, _ = x.q.shape
    block = block_for(length)
    padding = -length % block
    real = jnp.ones((batch, length), jnp.int32) if x.segments is None else x.segments
    ids = jnp.pad(real, ((0, 0), (0, padding)))
    inputs = [jnp.pad(a, ((0, 0), (0, padding), (0, 0), (0, 0))).swapaxes(1, 2) for a in _folded(x)]
    sinks = None if x.softmax.sink is None else x.softmax.sink[0, 0]
    # The kernel's compiler supports only these two precisions.
    exact = x.q.dtype == jnp.float32 and device.precision(x.q.dtype) == "highest"
    with jax.default_matmul_precision("highest" if exact else "default"):
        kernel = functools.partial(_kernel(x.mask, length + padding, block, heads), sinks=sinks)
        out = jax.vmap(kernel)(*inputs, library.SegmentIds(ids, ids))
    out = out.swapaxes(1, 2)[:, :length].astype(x.v.dtype)
    return jnp.where((real != 0)[..., None, None], out, 0)


def block_for(length: int) -> int:
    """The largest block whose padding adds at most an eighth to the length."""
    return next((block for block in BLOCKS if -length % block <= length // 8), min(BLOCKS))


class _Band(library.LocalMask):
    """Knows from its corners whether a block is all hidden or all visible.

    JAX reads every block on the host while it traces, and computing them all would take minutes.
    """

    def __getitem__(self, index: Any) -> np.ndarray:
        (rows, columns), (back, ahead) = index, self.window_size
        rows, columns = range(self.shape[0])[rows], range(self.shape[1])[columns]
        least, most = rows[0] - columns[-1], rows[-1] - columns[0]  # query minus key
        low, high = -(ahead or 0), self.shape[0] if back is None else back
        hidden, visible = most < low or least > high, low <= least and most <= high
        if hidden or visible:
            return np.full((len(rows), len(columns)), visible)
        return super().__getitem__(index)


def _kernel(mask: Mask, size: int, block: int, heads: int) -> Any:
    pattern: Any = library.FullMask((size, size))
    if mask.causal or mask.window:
        reach = mask.window - 1 if mask.window else None
        pattern = _Band((size, size), (reach, 0 if mask.causal else reach), 0)
    sizes = library.BlockSizes(
        block, block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
    )
    return library.make_splash_mha_single_device(
        library.MultiHeadMask([pattern] * heads), block_sizes=sizes, interpret=device.interprets()
    )


def _folded(x: Operands) -> Sequence[Array]:
    """Returns q, k and v, with q and k scaled and widened so that q.k is the whole logit."""
    added, dtype = [], x.q.dtype
    if x.log_gates is not None:
        added.append(_gate_channels(x.log_gates))
        dtype = jnp.float32  # with dq and dk in bfloat16, the gates' gradient is up to 60% wrong
    if x.factors is not None:
        (a, small_a), (b, small_b) = (_split(factor, 2) for factor in x.factors)
        added.append((jnp.concatenate([a, a, small_a], -1), jnp.concatenate([b, small_b, b], -1)))
    if not added:
        return x.q * x.scale, x.k, x.v
    k, v = (per_query_head(a, x.q.shape[2]) for a in (x.k, x.v))
    q, k = (jnp.concatenate(side, -1) for side in zip(*added, (x.q * x.scale, k), strict=True))
    return [a.astype(dtype) for a in (q, k, v)]


def _gate_channels(log_gates: LogGates) -> tuple[Channels, Channels]:
    """Returns channels whose inner product is the gates' running sum at the query minus at the key.

    The large parts come first, in a group of their own, so they cancel before a small one is added.
    """
    coarse, fine = (_split(part, 3) for part in running_sum(log_gates))
    one, zero = jnp.ones_like(log_gates), jnp.zeros_like(log_gates)
    parts = [*coarse, *[zero] * (ADDED_AT_ONCE // 2 - len(coarse)), *fine, zero]
    queries = jnp.stack([channel for part in parts for channel in (part, one)], -1)
    return queries, jnp.stack([channel for part in parts for channel in (one, -part)], -1)


def _split(x: Array, terms: int) -> list[Array]:
    """Splits x into terms of 8 significant bits each. The first term carries the gradient."""
    fixed = jax.lax.stop_gradient(x)
    parts: list[Array] = []
    for _ in range(terms):
        # XLA may optimise away a cast to bfloat16 and back, but not `reduce_precision`.
        parts.append(jax.lax.reduce_precision(fixed - sum(parts), 8, 7))
    return [parts[0] + (x - fixed), *parts[1:]]


def _limit(spec: Spec, forms: frozenset[str]) -> str | None:
    if spec.learned_sinks and "bias_as_product" in forms:
        return "it drops a constant from this bias, which learned sinks need"
    if spec.keys > LONGEST:
        return f"its tables of blocks fit only up to {LONGEST:,} tokens"
    return None


BACKEND = Backend(
    platforms={"tpu", "cpu"},
    features={"causal_window", "two_sided_window", "packing", "learned_sinks"},
    kernel=attend,
    forms={"bias_as_slopes", "bias_as_product", "score_as_gates"},
    limit=_limit,
)
