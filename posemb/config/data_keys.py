"""The `data.*` keys: their types, their defaults, and the values that cannot work."""

import dataclasses
from typing import Any, Literal

from posemb.data import objectives
from posemb.data.sources import absolute
from posemb.errors import require

# These leave the trained weights as they are.
FREE_DATA_KEYS = ("data.eval_source", "data.eval_target_source")
# A corpus is known by its fingerprint, so these may say where it is now.
SOURCE_KEYS = ("data.source", "data.target_source")


@dataclasses.dataclass(frozen=True)
class Data:
    source: str = "builtin"
    eval_source: str | None = None
    tokenizer: Literal["bytes"] = "bytes"
    objective: objectives.Name | None = None
    mask_rate: float | None = None
    mean_span: float | None = None
    symbols: int | None = None
    target_source: str | None = None
    eval_target_source: str | None = None
    source_key: str | None = None
    target_key: str | None = None


def with_data(flat: dict[str, Any]) -> dict[str, Any]:
    flat = dict(flat)
    for key in (*SOURCE_KEYS, *FREE_DATA_KEYS):
        if flat[key] is not None:
            require(flat[key], f"{key} is empty. Give 'builtin', a text file, a folder or a glob.")
            flat[key] = absolute(flat[key])
    return flat
