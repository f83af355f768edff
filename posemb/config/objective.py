"""Chooses the objective, checks the keys that only some objectives use, and names the data."""

from typing import Any

from posemb.config.keys import Flat
from posemb.config.schema import Settings
from posemb.config.tokens import with_tokens
from posemb.data import records, tasks, tfds
from posemb.data.objectives import ARCHITECTURES
from posemb.data.sources import Source
from posemb.data.splits import HeldOut
from posemb.errors import require
from posemb.evaluation.evaluator import default_protocols
from posemb.text import format_of

ON_TEXT = {"decoder": "causal_lm", "encoder": "masked_lm", "encoder_decoder": "continuation"}
TASK_EXAMPLES = 256
TARGETS, WINDOWS, WHOLE_WINDOWS = 8192, 32, 8
TEXT = ("causal_lm", "prefix_lm", "masked_lm", "continuation", "span_corruption")


def _own_keys(flat: Flat) -> dict[str, tuple[tuple[str, ...], Any]]:
    """Maps each key to the objectives that use it and its default under them."""
    return {
        "model.enhanced_mask_decoder": (("masked_lm",), False),
        "data.mask_rate": (("masked_lm", "span_corruption"), 0.15),
        "data.mean_span": (("span_corruption",), 3.0),
        "data.symbols": (("task",), None),
        "data.min_length": (("task",), None),
        "data.eval_source": ((*TEXT, "pairs"), None),
        "data.validation_source": ((*TEXT, "pairs"), None),
        "data.validation_target_source": (("pairs",), None),
        "data.test_documents": ((*TEXT, "pairs"), None),
        "data.validation_documents": ((*TEXT, "pairs"), None),
        "data.overlap": ((*TEXT, "pairs"), "skip"),
        "data.split_by": (TEXT, "hash"),
        "data.rows": (TEXT, "auto"),
        "data.text_key": (TEXT, None),
        "data.eval_text_key": (TEXT, None),
        "data.max_tokens": (TEXT, None),
        "data.packing": (("causal_lm", "masked_lm"), "concatenate"),
        "data.target_source": (("pairs",), None),
        "data.eval_target_source": (("pairs",), None),
        "data.source_key": (("pairs",), None),
        "data.target_key": (("pairs",), None),
        "train.source_length": (("continuation", "pairs"), flat["train.length"]),
        "eval.targets": (TEXT, _default_targets(flat)),
        "eval.targets_per_window": (TEXT[:-1], None),
        "eval.position_windows": (("causal_lm",), 64),
        "eval.controls": (("causal_lm",), None),
        "eval.diagnostic_windows": (("causal_lm",), 0),
        "eval.start_token": (("causal_lm",), None),
        "train.validation_lengths": ((*TEXT, "task"), None),
    }


def _implied(flat: Flat) -> str | None:
    """The objective that the data calls for. Plain text serves several, and calls for none."""
    source = flat["data.source"]
    if source.startswith(tasks.PREFIX):
        return "task"
    is_pairs = any(
        flat[f"data.{key}"] for key in ("target_source", "source_key", "target_key")
    ) or (format_of(source) in records.TABLES and not flat["data.text_key"])
    return "pairs" if is_pairs else None


def objective_of(flat: Flat, trained: str | None = None) -> str:
    """`trained` is the objective of the model's weights, which it keeps on plain text."""
    on_text = trained if trained in TEXT else ON_TEXT[flat["model.architecture"]]
    return flat["data.objective"] or _implied(flat) or on_text


def _default_targets(flat: Flat) -> int:
    """Enough for an interval, also where a few long windows would hold the usual number."""
    lengths = flat["eval.lengths"] or (0,)
    enough = [TARGETS, WINDOWS * (flat["eval.targets_per_window"] or min(lengths) // 4)]
    if {"nonoverlapping", "sliding"} & set(flat["eval.protocols"] or ()):
        enough.append(WHOLE_WINDOWS * max(lengths))
    return max(enough)


def with_objective(flat: Flat) -> Flat:
    architecture, source = flat["model.architecture"], flat["data.source"]
    name, is_task = objective_of(flat), source.startswith(tasks.PREFIX)
    require(
        is_task == (name == "task"),
        f"data.objective={name} cannot read data.source={source}. Unset it.",
    )
    require(
        architecture in ARCHITECTURES[name],
        f"The objective {name} needs model.architecture={' or '.join(ARCHITECTURES[name])}.",
    )
    flat = flat | {"data.objective": name}
    for key, (users, default) in _own_keys(flat).items():
        require(
            name in users or flat[key] is None,
            f"{key} does nothing for {source if is_task else name}. Unset it.",
        )
        if name in users and flat[key] is None:
            flat[key] = default
    if flat["eval.protocols"] is None:
        flat["eval.protocols"] = default_protocols(name, architecture)
    if is_task and flat["eval.examples"] is None:
        flat["eval.examples"] = TASK_EXAMPLES
    _check_values(flat)
    return with_tokens(flat)


def _check_values(flat: Flat) -> None:
    rate, span, symbols = flat["data.mask_rate"], flat["data.mean_span"], flat["data.symbols"]
    require(rate is None or 0 < rate < 1, f"data.mask_rate must be between 0 and 1, not {rate}.")
    require(span is None or span >= 1, f"data.mean_span must be at least 1, not {span}.")
    require(symbols is None or symbols >= 2, f"data.symbols must be 2 or more, not {symbols}.")
    keyed = not flat["data.target_source"] or any(
        flat[f"data.{use}_source"] and not flat[f"data.{use}_target_source"]
        for use in ("eval", "validation")
    )
    require(
        keyed or not (flat["data.source_key"] or flat["data.target_key"]),
        "Parallel files have no keys. Unset data.source_key and data.target_key.",
    )
    if flat["data.objective"] == "span_corruption":
        require(
            3 <= flat["train.length"] <= min(flat["eval.lengths"], default=3),
            "span_corruption needs a train.length of at least 3, and no eval.lengths below it.",
        )


def source_of(settings: Settings, purpose: str = "train") -> Source:
    """Builds the Source for `data.source`, or for `data.PURPOSE_source` if not for training."""
    data = settings.data
    location, targets, split = data.source, data.target_source, data.split or "train"
    keys: tuple[str, ...] = (data.text_key or "text",)
    if purpose == "eval":
        location, targets = str(data.eval_source), data.eval_target_source
        split, keys = data.eval_split or "test", (data.eval_text_key or keys[0],)
    elif purpose == "validation":
        location, targets = str(data.validation_source), data.validation_target_source
        split = data.validation_split or "validation"
    if data.objective == "pairs":
        keys = (data.source_key or "source", data.target_key or "target")
    fields = records.Fields(keys, data.encoding or "utf-8")
    data_dir = data.data_dir if location.startswith(tfds.PREFIX) else None
    return Source(location, fields, targets, split, data_dir, data.rows)


def held_out_of(settings: Settings) -> HeldOut:
    data = settings.data
    validation = 0 if data.validation_source else data.validation_documents
    return HeldOut(data.test_documents, validation, data.split_by)
