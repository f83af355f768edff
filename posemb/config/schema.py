"""Every config key, with its type, default and meaning. The manual is generated from them."""

import dataclasses
from typing import Any, Literal

from posemb.config.data_keys import FREE_DATA_KEYS, Data
from posemb.config.model_keys import Model


@dataclasses.dataclass(frozen=True)
class Train:
    """How the model is trained."""

    init_from: str | None = None
    """A run's folder, `hf:NAME` or a checkpoint's folder to fine-tune. A run also gives its data,
    unless you set `data.source`."""
    length: int = 64
    """Input tokens per row. It is the target's length for `continuation` and pairs, the source's
    for `span_corruption`, and the longest prompt's for a task. When a published model is scored,
    it is the length that the model was last trained at."""
    source_length: int | None = None
    """The source's length for `continuation` and pairs. Unset, it is `train.length`."""
    batch_size: int = 16
    """Rows per step, summed over all devices."""
    steps: int = 600
    """Optimiser steps. Raise it later to train a finished run for longer."""
    micro_batches: int = 1
    """Accumulates each step's gradient over this many parts of the batch, to save memory."""
    optimizer: str = "adamw"
    """`adamw`, `muon`, `sgd`, or your own as `FILE.py:function`."""
    optimizer_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """An option of the optimiser."""
    learning_rate: float = 3e-3
    """The peak learning rate. With `train.init_from`, it defaults to a tenth of that run's, or to
    2e-5 for a published model."""
    position_learning_rate: float | None = None
    """The peak rate of the position method's parameters, if it should differ."""
    warmup_steps: int | None = None
    """Steps of linear warm-up. Unset, they are a tenth of `train.steps`."""
    schedule: Literal["cosine", "wsd"] = "cosine"
    """After the warm-up, `cosine` decays at once. `wsd` holds the rate, then decays it linearly."""
    decay_fraction: float | None = None
    """The share of the steps that `wsd` spends on its decay. Unset, it is 0.2."""
    final_rate_fraction: float = 0.1
    """The last step's learning rate, as a share of the peak."""
    weight_decay: float = 0.1
    """Applies to matrices and token embeddings, and never to norms, biases or position
    parameters."""
    beta1: float = 0.9
    """The decay rate of Adam's first moment."""
    beta2: float = 0.95
    """The decay rate of Adam's second moment."""
    clip_norm: float = 1.0
    """The largest global norm of the gradient."""
    log_every: int = 10
    """Steps between lines of `metrics.jsonl`."""
    validate_every: int = 100
    """Steps between validation losses."""
    validation_targets: int = 16384
    """Tokens scored for each validation loss. For a task, it counts the prompts' tokens."""
    validation_lengths: tuple[int, ...] | None = None
    """Also logs the validation loss at these lengths. It does not apply to pairs."""
    checkpoint_every: int = 500
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: int | Literal["all"] = 2
    """How many of the newest checkpoints are kept, or `all`. A resumed run may only raise it."""
    parallelism: Literal["jit", "pmap"] = "jit"
    """The JAX transformation that spreads a step over several devices."""
    fsdp: bool = False
    """Splits the weights and the optimiser's state over the devices."""


@dataclasses.dataclass(frozen=True)
class Eval:
    """How the model is scored."""

    lengths: tuple[int, ...] | None = None
    """The input lengths to score. Unset, they are 1, 2, 4, 8 and 16 times `train.length`, or 1, 2
    and 4 times for a published model."""
    protocols: tuple[str, ...] | None = None
    """The evaluators to run, by name or as `FILE.py:Class`. Unset, a language model gets
    `fixed_targets`, and another objective all of its own."""
    protocol_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """An option of an evaluator. NAME is the evaluator's name, a dot and the option."""
    task_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """An option of the task, changed for evaluation alone."""
    save_token_losses: bool = False
    """Keeps every target's loss in `token_losses/`, as Parquet."""
    split: Literal["test", "validation"] = "test"
    """The split to score. Use `validation` while you are still choosing settings."""
    targets: int | None = None
    """Tokens scored at each length, rounded up to whole windows. 0 scores all the text. Unset, it
    is 8,192, or more if 32 windows need it (8 of the longest for `nonoverlapping` and `sliding`).
    Pairs are always scored whole."""
    targets_per_window: int | None = None
    """Tokens scored at the end of each window. Unset, they are a quarter of the shortest length."""
    position_windows: int | None = None
    """Windows used for the loss by position, for `causal_lm`. Unset, it is 64. With 0, which is
    a published model's default, that loss is not measured."""
    controls: bool | None = None
    """Scores the two controls that the verdict on context needs, which take up to twice as long as
    the plain pass. Unset, it is on for `causal_lm` with `fixed_targets`."""
    diagnostic_windows: int | None = None
    """Windows used for the diagnostics of attention, for `causal_lm`. Unset, there are none. 8 are
    enough for a picture."""
    examples: int | None = None
    """Problems, spans or passages at each length. Unset, it is 256 for a task, 40 for retrieval and
    the forgetting curve, 50 for LongPPL, and 500 for each of RULER's tasks."""
    stride: int | None = None
    """Tokens between the windows of `sliding`. Unset, it is half the shortest length."""
    start_token: bool | None = None
    """Opens every window with the tokenizer's start token, for `causal_lm`. Unset, it follows
    `data.start_token`."""
    mask: Literal["window", "sinks", "block"] | None = None
    """Hides distant keys in evaluation and generation, with sizes that follow the training
    length."""
    variants: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Scores the same weights again, under the name NAME, with KEY changed. KEY may set the method,
    its options, a mask, `model.dtype` or `model.matmul_precision`."""
    memory_mib: int | None = None
    """The memory that a batch may take. Unset, it is 96 on a CPU and a quarter of an accelerator's.
    One window is always tried."""


@dataclasses.dataclass(frozen=True)
class Wandb:
    """Where curves are logged."""

    mode: Literal["offline", "online", "disabled"] = "offline"
    """If you do not set this key, `WANDB_MODE` in the environment decides."""
    project: str = "posemb"
    """If you do not set this key, `WANDB_PROJECT` in the environment decides."""
    entity: str | None = None
    """The user or team that owns the project."""
    group: str | None = None
    """The runs' group. A sweep uses its folder's name."""


@dataclasses.dataclass(frozen=True)
class Settings:
    seed: int = 0
    """Decides the initial weights and the order of the batches. It never changes the splits or the
    evaluated targets."""
    model: Model = dataclasses.field(default_factory=Model)
    data: Data = dataclasses.field(default_factory=Data)
    train: Train = Train()
    eval: Eval = dataclasses.field(default_factory=Eval)
    wandb: Wandb = Wandb()


# Keys that leave the trained weights as they are, but for rounding. A resumed run may change them.
FREE_PREFIXES = ("eval.", "wandb.")
FREE_KEYS = {
    *FREE_DATA_KEYS,
    "model.remat",
    "model.attention_backend",
    "train.micro_batches",
    "train.log_every",
    "train.validate_every",
    "train.validation_targets",
    "train.validation_lengths",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.parallelism",
    "train.fsdp",
}


def shapes_training(key: str) -> bool:
    return key not in FREE_KEYS and not key.startswith(FREE_PREFIXES)
