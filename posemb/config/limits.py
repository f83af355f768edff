"""The largest allowed value of each size, checked before anything is built from it.

No run could finish at these limits, and memory usually sets a lower one.
"""

from collections.abc import Mapping
from typing import Any

from posemb.config.values import LARGEST_FLOAT
from posemb.data.tasks import MOST_IDS
from posemb.errors import require

LONGEST = 1 << 24  # past this, float32 no longer tells neighbouring distances apart
INT32 = 2**31 - 1
LARGEST = {
    "model.layers": 10_000,
    **dict.fromkeys(("model.heads", "model.kv_heads", "model.head_width"), 1 << 20),
    **dict.fromkeys(("model.width", "model.experts", "model.active_experts"), 1 << 20),
    "model.feed_forward_width": 1 << 28,
    "model.vocabulary_size": MOST_IDS,
    **dict.fromkeys(("model.window", "model.sinks", "model.mask_block"), INT32),
    "model.global_window": INT32,
    **dict.fromkeys(("train.length", "train.source_length"), LONGEST),
    **dict.fromkeys(("train.batch_size", "eval.examples"), 1 << 24),
    "train.steps": INT32,
}
# Norms square what these multiply or divide, so they need less than float32's whole range.
RANGES = {
    **dict.fromkeys(
        ("model.embedding_scale", "model.attention_scale", "model.output_scale"), (1e-6, 1e6)
    ),
    **dict.fromkeys(("model.attention_softcap", "model.output_softcap"), (1e-6, LARGEST_FLOAT)),
    "model.norm_epsilon": (1e-20, 1e6),
    "model.balance_weight": (0, 1e6),
}
# Limits on the built-in methods' options. Whole numbers that are not listed are limited to INT32.
LARGEST_OPTIONS = {
    "num_buckets": 1 << 16,
    "width": 1 << 20,
    "max_relative_positions": 1 << 28,
    **dict.fromkeys(("original_length", "target_length", "max_position"), LONGEST),
    **dict.fromkeys(("gain", "attention_factor", "initial_scale", "strength"), 10**6),
}


def require_at_most(name: str, value: float | None, largest: int) -> None:
    if value is not None:
        require(value <= largest, f"{name} can be at most {largest:,}, not {value:,}. Lower it.")


def check_ranges(flat: Mapping[str, Any]) -> None:
    for key, (least, most) in RANGES.items():
        require(
            flat[key] is None or least <= flat[key] <= most,
            f"{key} must be from {least:g} to {most:g}, not {flat[key]}.",
        )


def largest_option(options: Mapping[str, Any]) -> int:
    """Checks a built-in method's options, and returns the largest whole number among them."""
    sizes = [0]
    for name, value in options.items():
        for size in value if isinstance(value, tuple) else [value]:
            limit = LARGEST_OPTIONS.get(name.rpartition(".")[2])
            if isinstance(size, int):
                require_at_most(f"The option {name}", size, limit or INT32)
                sizes.append(size)
            elif isinstance(size, float) and limit:
                require_at_most(f"The option {name}", abs(size), limit)
    return max(sizes)
