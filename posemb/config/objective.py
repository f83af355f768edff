"""Settles the objective, and the keys that only some objectives have."""

from typing import Any

from posemb.config.keys import Flat
from posemb.config.settings import Settings
from posemb.data import records, tasks, tfds
from posemb.data.objectives import ARCHITECTURES, Objective
from posemb.data.sources import Source
from posemb.data.splits import HeldOut
from posemb.data.tokenizers.base import ByteTokenizer, Tokenizer
from posemb.errors import require, require_choice
from posemb.text import format_of

ON_TEXT = {"decoder": "causal_lm", "encoder": "masked_lm", "encoder_decoder": "continuation"}
TEXT = ("causal_lm", "prefix_lm", "masked_lm", "continuation", "span_corruption")
RETRIEVAL = ("passkey", "multi_key")
# The protocols that each objective allows.
PROTOCOLS = {
    "causal_lm": ("fixed_targets", "nonoverlapping", "sliding", *RETRIEVAL),
    "prefix_lm": ("fixed_targets",),
    "masked_lm": ("fixed_targets",),
    "continuation": ("source_length", "shuffled_source", "target_length"),
    "span_corruption": ("source_length", "shuffled_source"),
    "pairs": ("source_length", "shuffled_source", "target_length"),
    "task": ("by_length",),
}


def _own_keys(flat: Flat) -> dict[str, tuple[tuple[str, ...], Any]]:
    """For each key: the objectives that use it, and its default there."""
    return {
        "model.enhanced_mask_decoder": (("masked_lm",), False),
        "data.mask_rate": (("masked_lm", "span_corruption"), 0.15),
        "data.mean_span": (("span_corruption",), 3.0),
        "data.symbols": (("task",), 16),
        "data.eval_source": ((*TEXT, "pairs"), None),
        "data.test_documents": ((*TEXT, "pairs"), None),
        "data.validation_documents": ((*TEXT, "pairs"), None),
        "data.text_key": (TEXT, None),
        "data.eval_text_key": (TEXT, None),
        "data.max_tokens": (TEXT, None),
        "data.packing": (("causal_lm", "masked_lm"), "concatenate"),
        "data.target_source": (("pairs",), None),
        "data.eval_target_source": (("pairs",), None),
        "data.source_key": (("pairs",), None),
        "data.target_key": (("pairs",), None),
        "train.source_length": (("continuation", "pairs"), flat["train.length"]),
        "eval.targets": (TEXT, 8192),
        "eval.targets_per_window": (TEXT[:-1], None),
        "eval.position_windows": (("causal_lm",), 64),
        "eval.controls": (("causal_lm",), None),
        "eval.diagnostic_windows": (("causal_lm",), 0),
        "eval.start_token": (("causal_lm",), False),
        "eval.examples": (("task",), 256),
    }


def with_objective(flat: Flat) -> Flat:
    architecture, source = flat["model.architecture"], flat["data.source"]
    is_task = source.startswith(tasks.PREFIX)
    is_pairs = any(
        flat[f"data.{key}"] for key in ("target_source", "source_key", "target_key")
    ) or (format_of(source) in records.TABLES and not flat["data.text_key"])
    name = flat["data.objective"] or (
        "task" if is_task else "pairs" if is_pairs else ON_TEXT[architecture]
    )
    require(
        is_task == (name == "task"),
        f"data.objective={name} cannot read data.source={source}. Unset it.",
    )
    require(
        architecture in ARCHITECTURES[name],
        f"The objective {name} needs model.architecture={' or '.join(ARCHITECTURES[name])}.",
    )
    flat = flat | {"data.objective": name}
    own = _own_keys(flat)
    if set(flat["eval.protocols"] or ()) & set(RETRIEVAL):
        own["eval.examples"] = (("causal_lm",), None)
    if is_task and not _task_kind(flat).uses_letters:
        own["data.symbols"] = ((), None)
    for key, (users, default) in own.items():
        require(
            name in users or flat[key] is None,
            f"{key} does nothing for {source if is_task else name}. Unset it.",
        )
        if name in users and flat[key] is None:
            flat[key] = default
    allowed = [
        p for p in PROTOCOLS[name] if p != "shuffled_source" or architecture == "encoder_decoder"
    ]
    if flat["eval.protocols"] is None:
        flat["eval.protocols"] = tuple(allowed[:1] if name == "causal_lm" else allowed)
    for protocol in flat["eval.protocols"]:
        require(
            protocol in allowed,
            f"eval.protocols for {name} can hold {', '.join(allowed)}, not {protocol}.",
        )
    _check_values(flat)
    return flat


def _task_kind(flat: Flat) -> tasks.Kind:
    name = flat["data.source"].removeprefix(tasks.PREFIX)
    require_choice("The task", name, tasks.KINDS)
    kind = tasks.KINDS[name]
    require(
        kind.classes or flat["model.architecture"] != "encoder",
        f"An encoder can only classify, and the answer to {name} is a sequence. "
        "Choose another architecture.",
    )
    require(
        min([flat["train.length"], *flat["eval.lengths"]]) >= kind.shortest,
        f"{name} needs train.length and eval.lengths of at least {kind.shortest}.",
    )
    return kind


def _check_values(flat: Flat) -> None:
    rate, span, symbols = flat["data.mask_rate"], flat["data.mean_span"], flat["data.symbols"]
    require(rate is None or 0 < rate < 1, f"data.mask_rate must be between 0 and 1, not {rate}.")
    require(span is None or span >= 1, f"data.mean_span must be at least 1, not {span}.")
    require(
        symbols is None or 2 <= symbols <= 26, f"data.symbols must be from 2 to 26, not {symbols}."
    )
    require(
        flat["data.eval_source"] or not flat["data.eval_target_source"],
        "data.eval_target_source needs data.eval_source beside it.",
    )
    keyed = not flat["data.target_source"] or (
        flat["data.eval_source"] and not flat["data.eval_target_source"]
    )
    require(
        keyed or not (flat["data.source_key"] or flat["data.target_key"]),
        "Parallel files have no keys. Unset data.source_key and data.target_key.",
    )
    require(
        "shuffled_source" not in flat["eval.protocols"]
        or "source_length" in flat["eval.protocols"],
        "shuffled_source is a control for source_length. List both in eval.protocols.",
    )
    if flat["data.objective"] == "span_corruption":
        require(
            3 <= flat["train.length"] <= min(flat["eval.lengths"], default=3),
            "span_corruption needs a train.length of at least 3, and no eval.lengths below it.",
        )


def objective_of(settings: Settings, tokenizer: Tokenizer | None = None) -> Objective:
    """Without a tokenizer, its lengths are right and its token ids are those of bytes."""
    data, train, tokenizer = settings.data, settings.train, tokenizer or ByteTokenizer()
    assert data.objective is not None
    is_task = data.objective == "task"
    task = (
        tasks.Task(data.source.removeprefix(tasks.PREFIX), data.symbols or 0) if is_task else None
    )
    sizes = (train.length, train.source_length or 0, data.mask_rate or 0, data.mean_span or 0)
    tokens = (tokenizer.vocabulary_size, tokenizer.specials)
    return Objective(data.objective, settings.model.architecture, *sizes, task, *tokens)


def source_of(settings: Settings, for_evaluation: bool = False) -> Source | tasks.Task:
    """What `data.source` names, or `data.eval_source`."""
    data = settings.data
    if task := objective_of(settings).task:
        return task
    location, targets, split = data.source, data.target_source, data.split or "train"
    keys: tuple[str, ...] = (data.text_key or "text",)
    if for_evaluation:
        assert data.eval_source is not None
        location, targets = data.eval_source, data.eval_target_source
        split, keys = data.eval_split or "test", (data.eval_text_key or keys[0],)
    if data.objective == "pairs":
        keys = (data.source_key or "source", data.target_key or "target")
    fields = records.Fields(keys, data.encoding or "utf-8")
    data_dir = data.data_dir if location.startswith(tfds.PREFIX) else None
    return Source(location, fields, targets, split, data_dir)


def held_out_of(settings: Settings) -> HeldOut:
    return HeldOut(settings.data.test_documents, settings.data.validation_documents)
