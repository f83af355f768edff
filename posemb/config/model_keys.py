"""The `model.*` keys: their types, their defaults, and the values that cannot work."""

import dataclasses
from typing import Any, Literal

from posemb.data import objectives
from posemb.errors import require_divides, require_positive

SIZES = ("vocabulary_size", "width", "layers", "heads", "kv_heads", "feed_forward_width", "window")
# These may change when a trained model is loaded, and then name a variant.
VARIANT_KEYS = ("model.window", "model.dtype")


@dataclasses.dataclass(frozen=True)
class Stack:
    position_embedding_type: str | None = None
    position_options: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Model:
    architecture: objectives.Architecture = "decoder"
    vocabulary_size: int | None = None
    width: int = 128
    layers: int = 2
    heads: int = 4
    kv_heads: int | None = None
    feed_forward_width: int | None = None
    dtype: Literal["float32", "bfloat16"] = "float32"
    window: int | None = None
    remat: bool = False
    enhanced_mask_decoder: bool | None = None
    position_embedding_type: str = "rope"
    position_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    encoder: Stack = dataclasses.field(default_factory=Stack)
    decoder: Stack = dataclasses.field(default_factory=Stack)


def with_model(flat: dict[str, Any]) -> dict[str, Any]:
    require_positive(**{f"model.{name}": flat[f"model.{name}"] for name in SIZES})
    derived = {
        "model.kv_heads": flat["model.heads"],
        "model.feed_forward_width": 4 * flat["model.width"],
    }
    flat = flat | {key: value for key, value in derived.items() if flat[key] is None}
    require_divides(flat, "model.heads", "model.width")
    require_divides(flat, "model.kv_heads", "model.heads")
    return flat
