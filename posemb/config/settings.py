"""Every config key, with its type and default. docs/config.md says what each one does."""

import dataclasses
from typing import Any, Literal

from posemb.data import objectives

Protocol = Literal[
    "fixed_targets",
    "nonoverlapping",
    "source_length",
    "target_length",
    "shuffled_source",
    "by_length",
]


@dataclasses.dataclass(frozen=True)
class Stack:
    position_embedding_type: str | None = None
    position_options: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Model:
    architecture: objectives.Architecture = "decoder"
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


@dataclasses.dataclass(frozen=True)
class Train:
    length: int = 64
    source_length: int | None = None
    batch_size: int = 16
    steps: int = 600
    micro_batches: int = 1
    learning_rate: float = 3e-3
    warmup_steps: int | None = None
    final_rate_fraction: float = 0.1
    weight_decay: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    clip_norm: float = 1.0
    log_every: int = 10
    validate_every: int = 100
    validation_targets: int = 16384
    checkpoint_every: int = 500


@dataclasses.dataclass(frozen=True)
class Eval:
    lengths: tuple[int, ...] | None = None
    protocols: tuple[Protocol, ...] | None = None
    split: Literal["test", "validation"] = "test"
    targets: int | None = None
    targets_per_window: int | None = None
    position_windows: int | None = None
    examples: int | None = None
    memory_mib: int | None = None


@dataclasses.dataclass(frozen=True)
class Wandb:
    mode: Literal["offline", "online", "disabled"] = "offline"
    project: str = "posemb"
    entity: str | None = None
    group: str | None = None


@dataclasses.dataclass(frozen=True)
class Settings:
    seed: int = 0
    model: Model = dataclasses.field(default_factory=Model)
    data: Data = Data()
    train: Train = Train()
    eval: Eval = Eval()
    wandb: Wandb = Wandb()


# Keys that leave the trained weights as they are, but for rounding. A resumed run may change them.
FREE_PREFIXES = ("eval.", "wandb.")
FREE_KEYS = {
    "data.eval_source",
    "data.eval_target_source",
    "model.remat",
    "train.micro_batches",
    "train.log_every",
    "train.validate_every",
    "train.validation_targets",
    "train.checkpoint_every",
}
# A corpus is known by its fingerprint, so these may say where it is now.
SOURCE_KEYS = ("data.source", "data.target_source")


def shapes_training(key: str) -> bool:
    return key not in FREE_KEYS and not key.startswith(FREE_PREFIXES)
