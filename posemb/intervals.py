"""95% intervals for a ratio of sums, which vary over both documents and seeds.

With so few of either, each source's standard error is corrected for its count and scaled by
Student's t. If a few documents carry much of an effect, a bootstrap of t lengthens the interval on
their side. The two margins add in quadrature, which keeps the coverage whichever is the larger.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import stdtrit  # Student's t; scipy.stats takes a second to import

# The seeds behind one run: those of the runs that it was fine-tuned from, then its own.
Lineage = tuple[int | str, ...]
ByUnit = Float[np.ndarray, " units"]

TAIL, RESAMPLES = 0.025, 2000
MOST_UNITS = 1000  # more documents are summed in groups, which keeps their mean's variance
# Resamples of a few units often have next to no spread, so the bootstrap's t is limited to this
# many times Student's.
MOST_STRETCH = 4
# An event that never occurs in n trials may still have a rate of up to UNSEEN_RATE / n.
UNSEEN_RATE = -math.log(TAIL)
BISECTIONS = 18  # which place the ends of a ratio near 1 to about 1e-5
NO_INTERVAL = "no interval"


class Estimate(NamedTuple):
    value: float
    low: float  # both ends are infinite if there is only one document
    high: float

    @property
    def bounded(self) -> bool:
        return math.isfinite(self.high)

    def excludes(self, value: float) -> bool:
        return not self.low <= value <= self.high


@dataclasses.dataclass(frozen=True)
class Sample:
    """A ratio of sums over units (documents or examples), such as nats per target, by seed."""

    seeds: tuple[Lineage, ...]
    totals: Float[np.ndarray, "seeds units"]
    weights: Float[np.ndarray, "*seeds units"]  # one row, if every seed has the same
    is_rate: bool = False  # a share of successes
    signed: bool = False  # whether it may be negative

    @functools.cached_property
    def by_seed(self) -> Float[np.ndarray, " seeds"]:
        return self.totals.sum(1) / self.weights.sum(-1)

    @property
    def value(self) -> float:
        return float(self.by_seed.mean())

    @property
    def effective_units(self) -> float:
        """Kish's effective sample size, which is small if one document has most of the weight."""
        return float(np.min(self.weights.sum(-1) ** 2 / (self.weights**2).sum(-1)))

    @property
    def counted(self) -> Bool[np.ndarray, " units"]:
        return np.count_nonzero(np.vstack([self.totals, self.weights]), axis=0) > 0

    @functools.cached_property
    def shares(self) -> ByUnit:
        return np.atleast_2d(self.weights / self.weights.sum(-1, keepdims=True)).mean(0)

    @functools.cached_property
    def residuals(self) -> ByUnit:
        """How far each unit moves the value, to first order. They sum to zero."""
        excess = self.totals - self.by_seed[:, None] * self.weights
        return (excess / self.weights.sum(-1, keepdims=True)).mean(0)

    @functools.cached_property
    def seed_margin(self) -> float:
        return _over_seeds(self.by_seed, self.seeds)


@functools.lru_cache(maxsize=8)
def _draws(units: int) -> Float[np.ndarray, "resamples units"]:
    chances = np.full(units, 1 / units)
    return np.random.default_rng(0).multinomial(units, chances, RESAMPLES).astype(float)


def _margin(variance: float, freedom: float) -> float:
    return float(stdtrit(freedom, 1 - TAIL)) * math.sqrt(variance)


def _over_units(residuals: ByUnit, samples: Sequence[Sample]) -> tuple[float, float]:
    """The margins below and above a weighted sum of these samples, whose residuals are given."""
    count = min(sample.effective_units for sample in samples)
    if count < 1.1:
        return math.inf, math.inf
    variance = float(residuals @ residuals)
    student = _margin(variance * count / (count - 1), count - 1)
    if samples[0].is_rate or not variance:
        return student, student
    counted = np.any([sample.counted for sample in samples], 0)
    starts = np.unique(np.arange(MOST_UNITS) * counted.sum() // MOST_UNITS)
    shares = np.mean([sample.shares for sample in samples], 0)
    u, w = (np.add.reduceat(x[counted], starts) for x in (residuals, shares))
    moved, weight, uu, uw, ww = (_draws(len(starts)) @ np.stack([u, w, u * u, u * w, w * w], 1)).T
    shift = moved / np.maximum(weight, 1e-12)
    spread = np.sqrt(np.maximum(uu - 2 * shift * uw + shift**2 * ww, 1e-12 * variance))
    below, above = np.quantile(moved / spread, [1 - TAIL, TAIL]) * [1, -1] * math.sqrt(variance)
    most = MOST_STRETCH * student
    return min(max(below, student), most), min(max(above, student), most)


def _sources(seeds: Sequence[Lineage]) -> set[tuple[int | str, ...]]:
    """One tuple for each stage of training, holding the seed that each run had there."""
    return set(zip(*seeds, strict=True))


def _over_seeds(values: Float[np.ndarray, " seeds"], seeds: Sequence[Lineage]) -> float:
    """The margin due to seeds.

    A parent's seed and a fine-tuning's are separate sources, and runs that share one are a single
    draw of it. Sources that group the runs alike cannot be told apart, and count as one.
    """
    groupings = set()
    for source in _sources(seeds):
        numbers = {seed: number for number, seed in enumerate(dict.fromkeys(source))}
        groupings.add(tuple(numbers[seed] for seed in source))
    margins = []
    for groups in sorted(groupings):
        if len(sizes := np.bincount(groups)) > 1:
            means = np.bincount(groups, values) / sizes
            count = sizes.sum() ** 2 / (sizes**2).sum()  # Kish's effective sample size
            margins.append(_margin(float(means.var(ddof=1) / count), len(sizes) - 1))
    return math.hypot(*margins)


def _around(
    value: float, residuals: ByUnit, samples: Sequence[Sample], *of_seeds: float
) -> Estimate:
    least = UNSEEN_RATE / samples[0].effective_units if samples[0].is_rate else 0  # at 0% or 100%
    below, above = (max(math.hypot(m, *of_seeds), least) for m in _over_units(residuals, samples))
    return Estimate(value, value - below, value + above)


def estimate(sample: Sample) -> Estimate:
    value, low, high = _around(sample.value, sample.residuals, [sample], sample.seed_margin)
    low = low if sample.signed else max(low, 0)
    return Estimate(value, low, min(high, 1) if sample.is_rate else high)


def difference(a: Sample, b: Sample) -> Estimate:
    """`a` minus `b`, paired by unit, and by seed if both have the same seeds at some stage."""
    value = a.value - b.value
    # A single row of weights counts targets, so both samples must have targets in the same units.
    same_targets = a.weights.ndim > 1 or np.array_equal(a.weights > 0, b.weights > 0)
    if len(a.counted) != len(b.counted) or not same_targets:
        return Estimate(value, -math.inf, math.inf)
    if len(a.seeds) == len(b.seeds) and _sources(a.seeds) & _sources(b.seeds):
        both = [ours + theirs for ours, theirs in zip(a.seeds, b.seeds, strict=True)]
        seeds = [_over_seeds(a.by_seed - b.by_seed, both)]
    elif min(len(a.seeds), len(b.seeds)) == 1:
        # One seed shows no variance, so it is assumed to vary like the other side's seeds.
        several = max(a, b, key=lambda sample: len(sample.seeds))
        seeds = [several.seed_margin * math.sqrt(len(several.seeds) + 1)]
    else:
        seeds = [a.seed_margin, b.seed_margin]
    value, low, high = _around(value, a.residuals - b.residuals, [a, b], *seeds)
    return Estimate(value, max(low, -1), min(high, 1)) if a.is_rate else Estimate(value, low, high)


def ratio_of_differences(a: Sample, b: Sample, c: Sample, d: Sample) -> Estimate:
    """(a - b) / (c - d). All four have the same seeds and units, and c is clearly above d.

    The interval is Fieller's: every r for which that of (a - b) - r (c - d) holds zero. So it
    excludes zero exactly when the interval of a - b does.
    """
    samples = [a, b, c, d]
    by_seed, residuals = [s.by_seed for s in samples], [s.residuals for s in samples]

    def contrast(angle: float) -> Estimate:  # r is its tangent, so that the search has ends
        factors = np.array([math.cos(angle), -math.cos(angle), -math.sin(angle), math.sin(angle)])
        values = factors @ by_seed
        return _around(values.mean(), factors @ residuals, samples, _over_seeds(values, a.seeds))

    def end(outside: float) -> float:
        inside = math.atan(ratio)
        for _ in range(BISECTIONS):
            middle = (inside + outside) / 2
            if contrast(middle).excludes(0):
                outside = middle
            else:
                inside = middle
        return math.tan(outside)

    ratio = (a.value - b.value) / (c.value - d.value)
    return Estimate(ratio, end(-math.pi / 2), end(math.pi / 2))
