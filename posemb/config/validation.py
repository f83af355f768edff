"""Fills in the defaults that follow from other keys, and refuses values that cannot work."""

from posemb.config.data_keys import with_data
from posemb.config.keys import VARIANTS, Flat
from posemb.config.limits import LONGEST, check_sizes
from posemb.config.model_keys import with_model
from posemb.config.objective import with_objective
from posemb.errors import require, require_divides, require_positive
from posemb.plugins import absolute

DEFAULT_MULTIPLES = (1, 2, 4, 8, 16)

POSITIVE = (
    *("train.length", "train.batch_size", "train.micro_batches"),
    *(
        "train.learning_rate",
        "train.position_learning_rate",
        "train.clip_norm",
        "train.log_every",
        "train.validate_every",
    ),
    *("train.validation_targets", "train.checkpoint_every"),
    *(
        "train.source_length",
        "eval.targets_per_window",
        "eval.examples",
        "eval.memory_mib",
        "eval.stride",
    ),
)
NOT_NEGATIVE = (
    "train.steps",
    "train.warmup_steps",
    "train.weight_decay",
    "eval.targets",
    "eval.position_windows",
    "eval.diagnostic_windows",
)


def default_warmup(steps: int) -> int:
    return steps // 10


def completed(flat: Flat) -> Flat:
    require_positive(**{key: flat[key] for key in POSITIVE})
    check_sizes(flat)
    derived = {
        "train.warmup_steps": default_warmup(flat["train.steps"]),
        "train.decay_fraction": 0.2 if flat["train.schedule"] == "wsd" else None,
        "eval.lengths": tuple(flat["train.length"] * n for n in DEFAULT_MULTIPLES),
    }
    flat = flat | {key: value for key, value in derived.items() if flat[key] is None}
    flat = with_data(with_objective(with_model(flat)))
    flat["eval.lengths"] = tuple(sorted(set(flat["eval.lengths"])))
    flat["eval.protocols"] = tuple(dict.fromkeys(map(absolute, flat["eval.protocols"])))
    flat["train.optimizer"] = absolute(flat["train.optimizer"])
    if (longer := flat["train.validation_lengths"]) is not None:
        flat["train.validation_lengths"] = longer = tuple(sorted(set(longer)))
        require(
            longer and longer[0] > 0 and longer[-1] <= LONGEST,
            f"train.validation_lengths must list lengths from 1 to {LONGEST}, not {longer}.",
        )
    _check_ranges(flat)
    _check_evaluation(flat)
    return flat


def _check_ranges(flat: Flat) -> None:
    for key in NOT_NEGATIVE:
        require((flat[key] or 0) >= 0, f"{key} must be 0 or more, not {flat[key]}.")
    for key, top in (("seed", 2**32), ("train.beta1", 1), ("train.beta2", 1)):
        require(0 <= flat[key] < top, f"{key} must be from 0 to below {top}, not {flat[key]}.")
    require(
        0 <= flat["train.final_rate_fraction"] <= 1, "train.final_rate_fraction must be 0 to 1."
    )
    if (decay := flat["train.decay_fraction"]) is not None:
        require(flat["train.schedule"] == "wsd", "train.decay_fraction needs train.schedule=wsd.")
        require(0 < decay <= 1, f"train.decay_fraction must be above 0 and up to 1, not {decay}.")
    require(
        not flat["train.fsdp"] or flat["train.parallelism"] == "jit",
        "pmap keeps whole weights on each device. Unset train.fsdp or train.parallelism.",
    )
    kept = flat["train.keep_checkpoints"]
    require(
        kept == "all" or kept > 0, f"train.keep_checkpoints must be above 0 or all, not {kept}."
    )
    require_divides(flat, "train.micro_batches", "train.batch_size")
    # A published model's folder records it as a run of no steps.
    require(flat["train.steps"] or flat["train.init_from"], "train.steps must be above 0, not 0.")
    require(
        flat["train.warmup_steps"] < max(flat["train.steps"], 1),
        f"train.warmup_steps={flat['train.warmup_steps']} must be below "
        f"train.steps={flat['train.steps']}. Change either.",
    )


def _check_evaluation(flat: Flat) -> None:
    lengths, per_window = flat["eval.lengths"], flat["eval.targets_per_window"]
    require(
        lengths and lengths[0] > 0 and lengths[-1] <= LONGEST,
        f"eval.lengths must list lengths from 1 to {LONGEST}, not {lengths}.",
    )
    require(flat["eval.protocols"], "eval.protocols is empty. Unset it, or list a protocol.")
    if (stride := flat["eval.stride"]) is not None:
        require(
            stride <= lengths[0],
            f"eval.stride={stride} would skip tokens at length {lengths[0]}. Lower it.",
        )
    require(
        lengths[0] <= max(flat["train.length"], flat["train.source_length"] or 0)
        or not any(k.startswith(VARIANTS) for k in flat),
        "A variant may cost something within the training length. "
        f"Add {flat['train.length']} to eval.lengths, to show that.",
    )
    if per_window is not None:
        require(
            per_window <= lengths[0],
            f"eval.targets_per_window={per_window} exceeds the shortest length, {lengths[0]}. "
            "Lower it.",
        )
    require(
        flat["data.eval_source"] is None or flat["eval.split"] == "test",
        "data.eval_source takes the place of the test split, so it cannot go with "
        "eval.split=validation. Unset one of them.",
    )
