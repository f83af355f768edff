"""Two separate questions: does a model survive longer inputs, and does it gain from them?"""

import dataclasses
import itertools
from collections.abc import Callable

from posemb.intervals import NO_INTERVAL, Estimate, Sample, difference, estimate
from posemb.report.curves import Curve
from posemb.report.samples import Samples
from posemb.evaluation.conditions import PLAIN, SWAPPED, WINDOWED

TOLERANCE = 0.01  # of the loss at the training length
LEAST_GAIN = 0.001  # nats per target, so that rounding cannot pass for a gain
# Protocols that score the same targets at every length.
SAME_TARGETS = ("fixed_targets", "source_length")
CONTROLS = (WINDOWED, SWAPPED)


@dataclasses.dataclass(frozen=True)
class Gains:
    """Nats per target that one length saves. None if it was not measured."""

    over_training: Estimate | None  # against the same targets at the training length
    over_window: Estimate | None
    over_swapped: Estimate | None
    repeat_targets: int
    repeat_loss: Estimate | None
    repeat_over_window: Estimate | None
    controls: tuple[str, ...]  # the controls that the model supports

    @property
    def tests(self) -> list[Estimate]:
        """The gains over the training length and each control, or [] if any is missing."""
        over = {WINDOWED: self.over_window, SWAPPED: self.over_swapped}
        needed = [self.over_training, *map(over.get, self.controls)]
        return [gain for gain in needed if gain] if self.controls and all(needed) else []


@dataclasses.dataclass(frozen=True)
class Reach:
    """How far a verdict holds, in lengths that were evaluated."""

    shown: int  # the longest at which the whole confidence interval supports it
    possible: int  # the longest that the evidence does not rule out


@dataclasses.dataclass(frozen=True)
class Verdict:
    curve: Curve
    gains: dict[int, Gains]  # by length, past the training length
    stable: Reach | str  # or why there is no verdict
    uses_context: Reach | str

    @property
    def controls(self) -> list[str]:
        """The controls that `uses_context` was tested against."""
        tested = [gains for gains in self.gains.values() if gains.tests]
        if not tested or not isinstance(self.uses_context, Reach):
            return []
        return [name for name in CONTROLS if all(name in gains.controls for gains in tested)]

    @property
    def lacks_a_control(self) -> bool:
        return 0 < len(self.controls) < len(CONTROLS)


def verdict(curve: Curve, samples: Samples, tolerance: float) -> Verdict:
    trained = curve.train_length

    def why_not(length: int) -> str:
        if length not in curve.by_seed:
            return curve.why_not(length)
        return NO_INTERVAL if samples.of(curve, length, "loss") else "no documents.csv"

    base = samples.of(curve, trained, "loss")
    if base is None:
        why = why_not(trained) if trained in curve.points else f"needs length {trained}"
        return Verdict(curve, {}, why, why)
    gains = {n: _gains(curve, samples, n, base) for n in curve.points if n > trained}
    # A length that gave no number by the method's own fault is a failure. Others say nothing,
    # and neither does a number with no interval.
    failed = {n for n in gains if curve.points[n] in ("unsupported", "non_finite")}
    known = {n: e for n, found in gains.items() if (e := found.over_training) and e.bounded}

    def stable(end: Callable[[Estimate], float], unknown_passes: bool) -> int:
        def passes(length: int) -> bool:
            if length not in known:
                return unknown_passes and length not in failed
            return end(known[length]) >= -tolerance * base.value

        return max(itertools.takewhile(passes, gains), default=trained)

    stable_to: Reach | str = Reach(stable(lambda e: e.low, False), stable(lambda e: e.high, True))
    if (first := min(gains)) not in failed and first not in known:
        stable_to = why_not(first)  # "stable to the training length" would be true of any model
    tested = {n: found.tests for n, found in gains.items() if found.tests and n in known}
    if not tested and (set(gains) - failed or curve.rows[0]["protocol"] != SAME_TARGETS[0]):
        controlled = any(found.tests for found in gains.values())
        return Verdict(curve, gains, stable_to, NO_INTERVAL if controlled else "no controls")
    shown = [n for n, tests in tested.items() if all(e.low > LEAST_GAIN for e in tests)]
    possible = [n for n, tests in tested.items() if all(e.high > LEAST_GAIN for e in tests)]
    possible += set(gains) - failed - set(tested)
    uses = Reach(max(shown, default=trained), max(possible, default=trained))
    return Verdict(curve, gains, stable_to, uses)


def _gains(curve: Curve, samples: Samples, length: int, base: Sample) -> Gains:
    def sample(figure: str, condition: str = PLAIN) -> Sample | None:
        return samples.of(curve, length, figure, condition)

    def saved(worse: Sample | None, better: Sample | None) -> Estimate | None:
        return difference(worse, better) if worse and better else None

    plain, repeats = sample("loss"), sample("repeats")
    return Gains(
        over_training=saved(base, plain),
        over_window=saved(sample("loss", WINDOWED), plain),
        over_swapped=saved(sample("loss", SWAPPED), plain),
        repeat_targets=int(repeats.weights.sum()) if repeats else 0,
        repeat_loss=estimate(repeats) if repeats else None,
        repeat_over_window=saved(sample("repeats", WINDOWED), repeats),
        controls=tuple(name for name in CONTROLS if not samples.lacks(curve, length, name)),
    )
