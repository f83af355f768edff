"""What a longer input gives a model, and the two verdicts: does it survive, and does it gain?"""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np

from posemb.evaluation.conditions import CACHE, LEAST_GAIN, SWAPPED, UNIGRAM, WINDOWED
from posemb.intervals import (
    NO_INTERVAL,
    Estimate,
    Sample,
    difference,
    estimate,
    ratio_of_differences,
)
from posemb.report.curves import Curve
from posemb.report.scores import LOSS, REPEATS

TOLERANCE = 0.01  # of the loss at the training length
LEARNED_BY = 0.01  # the share of its loss by which each seed must beat a model that knows nothing
MOST_OF_THE_GAIN = 0.9
# Protocols that score the same targets at every length.
FIXED_TARGETS, SOURCE_LENGTH = SAME_TARGETS = ("fixed_targets", "source_length")
NO_CONTROLS, NOT_LEARNED = "no controls", "not learned"


@dataclasses.dataclass(frozen=True)
class Gains:
    """What one length saves, in nats per target. None if it was not measured."""

    gain: Estimate | None  # against the same targets at the training length
    headroom: Estimate | None  # what a cache of n-grams gains from the same text
    share: Estimate | None  # the gain over the headroom, if there is any
    over_window: Estimate | None
    over_swapped: Estimate | None
    repeat_over_window: Estimate | None
    repeat_loss: Estimate | None


@dataclasses.dataclass(frozen=True)
class LengthBounds:
    """How far a verdict holds, in lengths that were evaluated."""

    shown: int  # the longest at which the whole confidence interval supports it
    possible: int  # the longest that the evidence does not rule out


@dataclasses.dataclass(frozen=True)
class Verdict:
    curve: Curve
    gains: dict[int, Gains]  # by length, past the training length
    stable: LengthBounds | str  # or why there is no verdict
    uses_context: LengthBounds | str

    @property
    def best(self) -> tuple[Estimate, int] | None:
        """The largest gain, and the shortest length that has most of it. None if nothing gains."""
        gains = {n: one.gain for n, one in self.gains.items() if one.gain}
        best = max(gains.values(), default=None)
        if best is None or best.value <= LEAST_GAIN:
            return None
        return best, min(n for n, g in gains.items() if g.value >= MOST_OF_THE_GAIN * best.value)


def saved(worse: Sample | None, better: Sample | None) -> Estimate | None:
    return difference(worse, better) if worse and better else None


def unlearned_seeds(curve: Curve, shuffled: Curve | None) -> int:
    """How many seeds do not beat unigram counts or, if it is given, their shuffled source."""
    trained = curve.train_length
    own = curve.sample(trained)
    bar = shuffled.sample(trained) if shuffled else curve.sample(trained, LOSS, UNIGRAM)
    if own is None or bar is None or own.seeds != bar.seeds:
        return 0
    return int(np.sum(bar.by_seed - own.by_seed <= LEARNED_BY * own.by_seed))


def verdict(curve: Curve, shuffled: Curve | None, tolerance: float) -> Verdict | None:
    """`shuffled` is an encoder-decoder's control. None if such a curve has no verdicts."""
    trained = curve.train_length
    if curve.protocol not in SAME_TARGETS or curve.metric != LOSS or max(curve.points) <= trained:
        return None
    if (base := curve.sample(trained)) is None:
        why = curve.why_not(trained) if trained in curve.points else f"needs length {trained}"
        return Verdict(curve, {}, why, why)
    gains = {n: _gains(curve, n, base) for n in curve.points if n > trained}
    if curve.protocol == SOURCE_LENGTH and not (shuffled and shuffled.seeds == curve.seeds):
        return Verdict(curve, gains, "needs shuffled_source", NO_CONTROLS)
    if unlearned_seeds(curve, shuffled):
        return Verdict(curve, gains, NOT_LEARNED, NOT_LEARNED)
    # A length that gave no number by the method's own fault is a failure. Others say nothing,
    # and neither does a number with no interval.
    failed = {n for n in gains if curve.points[n] in ("unsupported", "non_finite")}
    known = {n: one.gain for n, one in gains.items() if one.gain and one.gain.bounded}

    def stable(end: Callable[[Estimate], float], unknown_passes: bool) -> int:
        def passes(length: int) -> bool:
            if length not in known:
                return unknown_passes and length not in failed
            return end(known[length]) >= -tolerance * base.value

        return max(itertools.takewhile(passes, gains), default=trained)

    stable_to: LengthBounds | str
    stable_to = LengthBounds(stable(lambda e: e.low, False), stable(lambda e: e.high, True))
    if (first := min(gains)) not in failed and first not in known:
        # "Stable to the training length" would be true of any model.
        stable_to = NO_INTERVAL if first in curve.by_seed else curve.why_not(first)
    if curve.protocol != FIXED_TARGETS:
        return Verdict(curve, gains, stable_to, NO_CONTROLS)
    if not known and isinstance(stable_to, str):
        return Verdict(curve, gains, stable_to, stable_to)
    unknown = set(gains) - failed - set(known)
    return Verdict(curve, gains, stable_to, _uses_context(curve, gains, set(known), unknown))


def _uses_context(
    curve: Curve, gains: dict[int, Gains], known: set[int], unknown: set[int]
) -> LengthBounds | str:
    """A length must beat every shorter one, and the same input with its oldest text swapped."""
    shown = possible = curve.train_length
    lacks_the_swap = False
    for length in sorted(known):
        shorter = (saved(curve.sample(n), curve.sample(length)) for n in curve.points if n < length)
        tests = [test for test in (*shorter, gains[length].over_swapped) if test]
        if all(test.high > LEAST_GAIN for test in tests):
            possible = length
        if all(test.low > LEAST_GAIN for test in tests):
            shown, lacks_the_swap = length, gains[length].over_swapped is None
    return NO_CONTROLS if lacks_the_swap else LengthBounds(shown, max([possible, *unknown]))


def _gains(curve: Curve, length: int, base: Sample) -> Gains:
    plain, repeats = curve.sample(length), curve.sample(length, REPEATS)
    near, far = (curve.sample(n, LOSS, CACHE) for n in (curve.train_length, length))
    headroom, share = saved(near, far), None
    if plain and near and far and headroom and headroom.low > LEAST_GAIN:
        share = ratio_of_differences(base, plain, near, far)
    return Gains(
        saved(base, plain),
        headroom,
        share,
        over_window=saved(curve.sample(length, LOSS, WINDOWED), plain),
        over_swapped=saved(curve.sample(length, LOSS, SWAPPED), plain),
        repeat_over_window=saved(curve.sample(length, REPEATS, WINDOWED), repeats),
        repeat_loss=estimate(repeats) if repeats else None,
    )
