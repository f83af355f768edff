"""Library kernels for bias-free attention: cuDNN on a GPU, splash on a TPU.

A kernel is used only after it has matched the dense reference, on this device, in this process.
"""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from posemb import console
from posemb.attention import device
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask
from posemb.attention.strips import KeySide, QuerySide, one_strip
from posemb.position import Dims, Keys, Outputs, PerToken, Position, Queries, Values

Kernel = Callable[[Queries, Keys, Values, PerToken | None, Mask, float], Outputs]

SPLASH_BLOCKS = (512, 256, 128)
PROBE_LENGTH, PROBE_WINDOW = 256, 48
# Relative to each array's norm. A TPU kernel multiplies in bfloat16 whatever the dtype.
PROBE_TOLERANCE = 0.03


def cudnn(
    q: Queries, k: Keys, v: Values, segments: PerToken | None, mask: Mask, scale: float
) -> Outputs:
    if q.dtype != jnp.bfloat16:
        raise NotImplementedError("it needs model.dtype=bfloat16")
    if segments is not None or mask.block or mask.sinks or (mask.window and not mask.causal):
        raise NotImplementedError("it would need this mask as a length x length array")
    window = (mask.window - 1, 0) if mask.window else None  # cuDNN does not count the query
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        scale=scale,
        is_causal=mask.causal,
        local_window_size=window,
        implementation="cudnn",
    )


def splash(
    q: Queries,
    k: Keys,
    v: Values,
    segments: PerToken | None,
    mask: Mask,
    scale: float,
    interpret: bool = False,
) -> Outputs:
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    if mask.block or mask.sinks:
        raise NotImplementedError("it has no mask of blocks or sinks")
    batch, length, heads, _ = q.shape
    padding = -length % min(SPLASH_BLOCKS)
    size = length + padding
    block = next(b for b in SPLASH_BLOCKS if size % b == 0)
    pattern: Any = (library.CausalMask if mask.causal else library.FullMask)((size, size))
    if mask.window:
        reach = mask.window - 1
        pattern = library.LocalMask((size, size), (reach, 0 if mask.causal else reach), 0)
    sizes = library.BlockSizes(
        block, block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
    )
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([pattern] * heads), block_sizes=sizes, interpret=interpret
    )
    real = jnp.ones((batch, length), jnp.int32) if segments is None else segments
    ids = jnp.pad(real, ((0, 0), (0, padding)))
    inputs = [
        jnp.pad(x, ((0, 0), (0, padding), (0, 0), (0, 0))).swapaxes(1, 2) for x in (q * scale, k, v)
    ]
    out = jax.vmap(kernel)(*inputs, library.SegmentIds(ids, ids))
    return jnp.where((real != 0)[..., None, None], out.swapaxes(1, 2)[:, :length], 0)


KERNELS: dict[str, tuple[str, Kernel]] = {"gpu": ("cuDNN", cudnn), "tpu": ("splash", splash)}


def try_fused(
    q: Queries, k: Keys, v: Values, segments: PerToken | None, mask: Mask, scale: float
) -> Outputs | None:
    """The device's kernel, or None, with the reason said once, if it cannot be trusted here."""
    if device.platform() not in KERNELS:
        return None
    name, kernel = KERNELS[device.platform()]

    def run(q: Queries, k: Keys, v: Values) -> Outputs:
        return kernel(q, k, v, segments, mask, scale)

    try:
        # Some shapes are refused only in the backward pass.
        jax.eval_shape(jax.grad(lambda *qkv: run(*qkv).sum(), (0, 1, 2)), q, k, v)
        heads = tuple(x.shape[2:] for x in (q, k, v))
        small = dataclasses.replace(mask, window=mask.window and min(mask.window, PROBE_WINDOW))
        # Another thread is outside any jit that is being traced, so the probe really runs.
        with ThreadPoolExecutor(1) as pool:
            probing = pool.submit(probe, kernel, heads, q.dtype, segments is not None, small)
        reason = probing.result()
    except Exception as error:  # libraries refuse shapes with many kinds of error
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
    if reason is None:
        return run(q, k, v)
    console.note_once(f"Not using {name} attention ({reason}); using tiles.")
    return None


@functools.cache
def probe(
    kernel: Kernel, heads: tuple[tuple[int, ...], ...], dtype: Any, segmented: bool, mask: Mask
) -> str | None:
    """How the kernel differs from the reference, in values or gradients, on a small input."""
    random = np.random.default_rng(0)
    (count, width), (key_count, _), (_, value_width) = heads
    q, k, v, d_out = (
        jnp.asarray(random.normal(size=(1, PROBE_LENGTH, *shape)), dtype)
        for shape in (*heads, (count, value_width))
    )
    segments = jnp.array([[1] * 100 + [2] * (PROBE_LENGTH - 110) + [0] * 10]) if segmented else None
    scale = 1.5 * width**-0.5  # unusual, so that a kernel which ignores it is caught
    dims = Dims(count * width, count, key_count, width, 1, mask.causal, PROBE_LENGTH, scale)
    plain = Position(dims, nnx.Rngs(0))
    layout = lay_out(plain, mask, q.shape, segments)

    def reference(*qkv: jax.Array) -> Outputs:
        q, k, v = (x.astype(jnp.float32) for x in qkv)
        queries = QuerySide(q, None, layout.at, layout.visible)
        return one_strip(plain, queries, KeySide(k, v, None, layout.at)).astype(dtype)

    def results(function: Callable[..., Outputs]) -> list[np.ndarray]:
        out, pull_back = jax.vjp(function, q, k, v)
        return [np.asarray(x, np.float32) for x in (out, *pull_back(d_out))]

    with jax.default_matmul_precision("highest"):
        expected = results(reference)
    found = results(lambda q, k, v: kernel(q, k, v, segments, mask, scale))
    for name, a, b in zip(("output", "dq", "dk", "dv"), found, expected, strict=True):
        error = np.linalg.norm(a - b) / max(float(np.linalg.norm(b)), 1.0)
        if not error <= PROBE_TOLERANCE:
            return f"its {name} differs from the reference by {error:.0%}"
    return None
