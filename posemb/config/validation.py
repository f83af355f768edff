"""Fills in the defaults that follow from other keys, and refuses values that cannot work."""

from posemb.config.data_keys import with_data
from posemb.config.keys import VARIANTS, Flat
from posemb.config.limits import LARGEST, LONGEST, require_at_most
from posemb.config.model_keys import with_model
from posemb.config.objective import with_objective
from posemb.errors import require, require_divides, require_positive
from posemb.user_code import absolute

DEFAULT_MULTIPLES = (1, 2, 4, 8, 16)

POSITIVE = (
    *("train.length", "train.source_length", "train.batch_size", "train.micro_batches"),
    *("train.learning_rate", "train.position_learning_rate", "train.clip_norm", "train.log_every"),
    *("train.validate_every", "train.validation_targets", "train.checkpoint_every"),
    *("eval.targets_per_window", "eval.examples", "eval.memory_mib", "eval.stride"),
)
NOT_NEGATIVE = (
    *("model.sinks", "train.steps", "train.warmup_steps", "train.weight_decay"),
    *("eval.targets", "eval.position_windows", "eval.diagnostic_windows"),
)


def default_warmup(steps: int) -> int:
    return steps // 10


def completed(flat: Flat) -> Flat:
    require_positive(**{key: flat[key] for key in POSITIVE})
    for key, largest in LARGEST.items():
        require_at_most(key, flat[key], largest)
    derived = {
        "train.warmup_steps": default_warmup(flat["train.steps"]),
        "train.decay_fraction": 0.2 if flat["train.schedule"] == "wsd" else None,
        "eval.lengths": tuple(flat["train.length"] * n for n in DEFAULT_MULTIPLES),
    }
    flat = flat | {key: value for key, value in derived.items() if flat[key] is None}
    flat = with_data(with_objective(with_model(flat)))
    flat["eval.protocols"] = tuple(dict.fromkeys(map(absolute, flat["eval.protocols"])))
    flat["train.optimizer"] = absolute(flat["train.optimizer"])
    for key in ("eval.lengths", "train.validation_lengths"):
        if flat[key] is not None:
            flat[key] = lengths = tuple(sorted(set(flat[key])))
            require(
                lengths and lengths[0] > 0 and lengths[-1] <= LONGEST,
                f"{key} must list lengths from 1 to {LONGEST}, not {lengths}.",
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
    shortest, stride = flat["eval.lengths"][0], flat["eval.stride"]
    require(flat["eval.protocols"], "eval.protocols is empty. Unset it, or list a protocol.")
    require(
        stride is None or stride <= shortest,
        f"eval.stride={stride} would skip tokens at length {shortest}. Lower it.",
    )
    require(
        shortest <= max(flat["train.length"], flat["train.source_length"] or 0)
        or not any(k.startswith(VARIANTS) for k in flat),
        "A variant may cost something within the training length. "
        f"Add {flat['train.length']} to eval.lengths, to show that.",
    )
    per_window = flat["eval.targets_per_window"]
    require(
        per_window is None or per_window <= shortest,
        f"eval.targets_per_window={per_window} exceeds the shortest length, {shortest}. Lower it.",
    )
    require(
        flat["data.eval_source"] is None or flat["eval.split"] == "test",
        "data.eval_source takes the place of the test split, so it cannot go with "
        "eval.split=validation. Unset one of them.",
    )
