"""Timing on a machine whose speed drifts."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from posemb.attention import device
from posemb.errors import require_at_most, require_positive

Name = TypeVar("Name")
MOST_REPEATS = 10**7


def check_repeats(repeats: int) -> None:
    require_positive(repeats=repeats)
    require_at_most("--repeats", repeats, MOST_REPEATS)


def median_seconds(calls: Mapping[Name, Callable[[], Any]], repeats: int) -> dict[Name, float]:
    """Times the calls in turn, after one warm-up, so that drift in speed affects them equally."""
    times: dict[Name, list[float]] = {name: [] for name in calls}
    for _ in range(repeats + 1):
        for name, call in calls.items():
            began = time.perf_counter()
            jax.block_until_ready(call())
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def matmul_rate(dtype: str) -> float:
    """Returns the FLOP/s of a plain matrix product, taking the best of a few shapes."""
    unit = 256 if device.platform() == "cpu" else 2048
    shapes = [(8 * unit, unit, 4 * unit), (4 * unit, 4 * unit, 4 * unit)]
    product = device.jit(lambda a, b: a @ b)
    pairs = {(m, k, n): (jnp.ones((m, k), dtype), jnp.ones((k, n), dtype)) for m, k, n in shapes}
    with device.true_precision(dtype):
        seconds = median_seconds({s: functools.partial(product, *p) for s, p in pairs.items()}, 30)
    return max(2 * m * k * n / t for (m, k, n), t in seconds.items())
