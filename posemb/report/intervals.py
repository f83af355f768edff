"""95% intervals for a ratio of sums, which vary over both documents and seeds.

Each source gives a bootstrap standard error. With so few of either, percentiles would be far too
narrow, so each error is corrected for its count and scaled by Student's t. The two margins add in
quadrature, which keeps the coverage whichever source is the larger.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

CONFIDENCE, RESAMPLES = 0.95, 2000
MOST_UNITS = 1000  # more are summed in groups, which leaves the spread of their mean as it is
# An event that n trials never show may still have a rate of this over n.
UNSEEN_RATE = -math.log((1 - CONFIDENCE) / 2)


class Estimate(NamedTuple):
    value: float
    low: float  # infinite if one document is all there is
    high: float

    def excludes(self, value: float) -> bool:
        return not self.low <= value <= self.high


@dataclasses.dataclass(frozen=True)
class Sample:
    """A figure that is totals over weights, such as nats over targets, averaged over seeds."""

    seeds: tuple[int, ...]
    totals: Float[np.ndarray, "seeds units"]
    weights: Float[np.ndarray, " units"]
    is_rate: bool = False  # a share of successes

    @property
    def by_seed(self) -> Float[np.ndarray, " seeds"]:
        return self.totals.sum(1) / self.weights.sum()

    @property
    def value(self) -> float:
        return float(self.by_seed.mean())

    @property
    def effective_units(self) -> float:
        """Kish's count: one long book among short ones is less than several books."""
        return float(self.weights.sum() ** 2 / (self.weights**2).sum())

    def resampled(self) -> Float[np.ndarray, " resamples"]:
        """Samples of the same units get the same draws, which pairs them."""
        sums = np.stack([self.totals.mean(0), self.weights], 1)[self.weights > 0]
        starts = np.unique(np.arange(MOST_UNITS) * len(sums) // MOST_UNITS)
        totals, weights = (_draws(len(starts)) @ np.add.reduceat(sums, starts)).T
        return totals / weights


@functools.lru_cache(maxsize=8)
def _draws(units: int) -> Float[np.ndarray, "resamples units"]:
    chances = np.full(units, 1 / units)
    return np.random.default_rng(0).multinomial(units, chances, RESAMPLES).astype(float)


def _margin(variance: float, freedom: float) -> float:
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(variance)


def _over_units(draws: Float[np.ndarray, " resamples"], units: float) -> float:
    if units < 1.1:
        return math.inf
    return _margin(float(draws.var()) * units / (units - 1), units - 1)


def _over_seeds(values: Float[np.ndarray, " seeds"]) -> float:
    """For a mean, the corrected bootstrap has this closed form."""
    count = len(values)
    return _margin(float(values.var(ddof=1)) / count, count - 1) if count > 1 else 0.0


def _around(value: float, sample: Sample, *margins: float) -> Estimate:
    margin = math.hypot(*margins)
    if sample.is_rate:  # at 0% or 100% every resample is the same
        margin = max(margin, UNSEEN_RATE / sample.effective_units)
    return Estimate(value, value - margin, value + margin)


def estimate(sample: Sample) -> Estimate:
    units = _over_units(sample.resampled(), sample.effective_units)
    value, low, high = _around(sample.value, sample, units, _over_seeds(sample.by_seed))
    return Estimate(value, max(low, 0), min(high, 1) if sample.is_rate else high)


def difference(a: Sample, b: Sample) -> Estimate:
    """`a` minus `b`, paired by unit, and by seed if both have the same seeds."""
    value = a.value - b.value
    if not np.array_equal(a.weights > 0, b.weights > 0):
        return Estimate(value, -math.inf, math.inf)
    units = _over_units(a.resampled() - b.resampled(), min(a.effective_units, b.effective_units))
    if a.seeds == b.seeds:
        seeds = [_over_seeds(a.by_seed - b.by_seed)]
    elif min(len(a.seeds), len(b.seeds)) == 1:
        # The lone seed is taken to vary as the others do.
        several = max(a, b, key=lambda sample: len(sample.seeds)).by_seed
        seeds = [_over_seeds(several) * math.sqrt(len(several) + 1)]
    else:
        seeds = [_over_seeds(a.by_seed), _over_seeds(b.by_seed)]
    value, low, high = _around(value, a, units, *seeds)
    return Estimate(value, max(low, -1), min(high, 1)) if a.is_rate else Estimate(value, low, high)
