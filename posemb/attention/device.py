"""Settings that depend on the device: strip and tile sizes, precision and compiler options."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from posemb.attention.tile_schedule import Tiling
from posemb.system import mesh


@dataclasses.dataclass(frozen=True)
class Budget:
    step: int  # logits per step: a CPU wants them in its cache, an accelerator wants many
    dense_keys: int  # up to this many keys, one strip beats tiles


CPU = Budget(step=1 << 19, dense_keys=128)
ACCELERATOR = Budget(step=1 << 25, dense_keys=512)  # reasoned, not measured

SMALLEST_TILE, LARGEST_TILE = 64, 512
SMALLEST_STRIP, LARGEST_STRIP = 32, 256


def platform() -> str:
    """Returns "cpu", "gpu" or "tpu". In a dry run, that is the target's platform."""
    target = mesh.target()
    return target.platform if target else jax.default_backend()


def capability() -> tuple[int, int] | None:
    """Returns an NVIDIA card's compute capability, or None for any other device."""
    if target := mesh.target():
        return target.capability
    stated = getattr(jax.local_devices()[0], "compute_capability", "")
    numbers = re.match(r"(\d+)\.(\d+)", stated)
    return (int(numbers[1]), int(numbers[2])) if numbers else None


def interprets() -> bool:
    """Whether Pallas kernels run as ordinary XLA code, which is slow but checks them."""
    return platform() == "cpu"


def precision(dtype: Any) -> str | None:
    """Returns JAX's matmul precision. If unset, float32 gets `highest`, not a device's default."""
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return chosen or ("highest" if jnp.dtype(dtype) == jnp.float32 else None)


def true_precision(dtype: Any) -> contextlib.AbstractContextManager[Any]:
    return jax.default_matmul_precision(precision(dtype))


def budget() -> Budget:
    return CPU if platform() == "cpu" else ACCELERATOR


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` for an outermost function, with this device's compiler options."""
    compiler_options = _cpu_options() if platform() == "cpu" else None
    return jax.jit(function, compiler_options=compiler_options, **options)


def compiled(jitted: Any, *arguments: Any) -> Any:
    """Compiles for the devices in use. Returns None for a target that has no compiler here."""
    traced, target = jitted.trace(*arguments), mesh.target()
    if target is None or target.compiles:
        return traced.lower().compile()
    if target.platform == "tpu":
        traced.lower(lowering_platforms=("tpu",))
    return None


@functools.cache
def _cpu_options() -> dict[str, Any] | None:
    """Asks XLA for 512-bit vectors instead of 256, if this version accepts the option."""
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    try:
        jax.jit(lambda: 0).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return None
    return options


def strip_size(batch: int, heads: int, keys: int) -> int:
    fitting = 4 * budget().step // (batch * heads * keys)
    return _power_of_two(fitting, SMALLEST_STRIP, LARGEST_STRIP)


def tiling(
    batch: int, heads: int, key_heads: int, queries: int, reach: int, by_head: bool = False
) -> Tiling:
    """Chooses the tiling for this device. `reach` is the most keys that one query sees.

    `by_head` says that heads may keep different keys, and so should seldom share a step.
    """
    step, shared = budget().step, heads // key_heads
    # Tiles that the mask cuts through are partly wasted, so aim for several across the reach.
    size = _power_of_two(reach // 4, SMALLEST_TILE, LARGEST_TILE)
    if platform() != "cpu":
        # Never loop over rows or heads here: they may be spread over several devices.
        size = max(size, 128)
        run = min(step // (batch * heads * size**2), -(-queries // size) // 4)
        return Tiling(size, batch, key_heads, max(run, 1))
    while size > SMALLEST_TILE and shared * size**2 > step:
        size //= 2
    tiles = max(step // (shared * size**2), 1)
    rows = _largest_divisor(batch, tiles)
    # A run wastes half its length on each diagonal, so only long rows can fill a step with one.
    run = min(tiles // rows, -(-queries // size) // 16) if by_head else 1
    groups = _largest_divisor(key_heads, tiles // (rows * max(run, 1)))
    run = min(tiles // (rows * groups), -(-queries // size) // 8)
    return Tiling(size, rows, groups, max(run, 1))


def hooked_tile_size(batch: int, heads: int, reach: int) -> int:
    """Chooses the size of tiles that hooks are called on, which hold every row and head."""
    fitting = math.isqrt(budget().step // (batch * heads))
    return _power_of_two(reach // 4, SMALLEST_TILE, max(fitting, SMALLEST_TILE))


def _power_of_two(value: int, low: int, high: int) -> int:
    return 1 << (min(max(value, low), high).bit_length() - 1)


def _largest_divisor(number: int, limit: int) -> int:
    return max(d for d in range(1, min(number, limit) + 1) if number % d == 0)
