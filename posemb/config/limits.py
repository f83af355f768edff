"""The largest allowed value of each size, checked before anything is built from it.

No run could finish at these limits, and memory usually sets a lower one.
"""

from collections.abc import Mapping
from typing import Any

from posemb.errors import require

LONGEST = 1 << 24  # past this, float32 no longer tells neighbouring distances apart
INT32 = 2**31 - 1
LARGEST = {
    "model.layers": 10_000,
    **dict.fromkeys(("model.heads", "model.kv_heads", "model.head_width"), 1 << 20),
    **dict.fromkeys(("model.width", "model.experts", "model.active_experts"), 1 << 20),
    **dict.fromkeys(("model.feed_forward_width", "model.vocabulary_size"), 1 << 28),
    **dict.fromkeys(("model.window", "model.sinks", "model.mask_block"), INT32),
    "model.global_window": INT32,
    **dict.fromkeys(("train.length", "train.source_length"), LONGEST),
    **dict.fromkeys(("train.batch_size", "eval.examples"), 1 << 24),
    "train.steps": INT32,
}
# Limits on the built-in methods' integer options. Options not listed are limited to INT32.
LARGEST_OPTIONS = {"num_buckets": 1 << 16, "width": 1 << 20, "max_relative_positions": 1 << 28}


def require_at_most(name: str, value: int | None, largest: int) -> None:
    if value is not None:
        require(value <= largest, f"{name} can be at most {largest:,}, not {value:,}. Lower it.")


def largest_option(options: Mapping[str, Any]) -> int:
    """Checks a built-in method's integer options against their limits, and returns the largest."""
    sizes = [0]
    for name, value in options.items():
        for size in value if isinstance(value, tuple) else [value]:
            if isinstance(size, int):
                limit = LARGEST_OPTIONS.get(name.rpartition(".")[2], INT32)
                require_at_most(f"The option {name}", size, limit)
                sizes.append(size)
    return max(sizes)
