"""Signs that a run's training had not settled, or had not taught it its task."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# A change in the loss counts only if it exceeds both, which noise between batches seldom does.
LEAST_SHARE, LEAST_NATS = 0.05, 0.05
PARTS = 10
LEARNED = 0.8  # exact match at the training length, below which a task counts as not learned

STILL_FALLING = "the training loss was still falling fast in the last tenth of training"
TRAINING_ROSE = "the training loss ended well above its lowest value"
VALIDATION_ROSE = "the validation loss ended well above its lowest value"


class Logged(NamedTuple):
    tokens: int  # seen so far
    loss: float


def losses(records: Sequence[Mapping[str, Any]], name: str, before: int) -> list[Logged]:
    """Reads a loss from the lines of metrics.jsonl. `before` counts its parents' tokens."""
    return [Logged(before + r["tokens"], r[name]) for r in records if r.get(name) is not None]


def unlearned(results: Sequence[Mapping[str, Any]]) -> bool:
    """Whether a run failed to learn its task, judged by its latest score at the training length."""
    scores = [
        row["exact_match"]
        for row in sorted(results, key=lambda row: row["run_key"].step or math.inf)
        if (row["protocol"], row["status"], row["length"])
        == ("by_length", "ok", row["train_length"])
        and not (row["run_key"].changes or row["run_key"].task_options)
    ]
    return bool(scores) and scores[-1] < LEARNED


def symptom(training: Sequence[Logged], validation: Sequence[Logged]) -> str | None:
    def well_above(higher: float, lower: float) -> bool:
        return higher - lower > max(LEAST_SHARE * lower, LEAST_NATS)

    if len(training) >= PARTS:
        edges = [len(training) * n // PARTS for n in range(PARTS + 1)]
        parts = (training[edges[n] : edges[n + 1]] for n in range(PARTS))
        means = [statistics.fmean(point.loss for point in part) for part in parts]
        if well_above(means[-1], min(means)):
            return TRAINING_ROSE
        if well_above(min(means[:-1]), means[-1]):
            return STILL_FALLING
    if validation and well_above(validation[-1].loss, min(point.loss for point in validation)):
        return VALIDATION_ROSE
    return None
