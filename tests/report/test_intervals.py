import math

import numpy as np
import pytest
from scipy import stats

from posemb.intervals import Sample, difference, estimate, ratio_of_differences

TRIALS = 400
EQUAL, BOOKS = np.full(6, 1000.0), np.array([3200.0, 1900, 1300, 1000, 700, 250])
# The spread of a method's loss from: its fit to each document, its seed, and both together.
NOISES = {
    "documents": (0.05, 0, 0.002),
    "seeds": (0.002, 0.05, 0.002),
    "both": (0.03, 0.03, 0.01),
    "residual": (0, 0, 0.05),
}


def apart(count):
    return tuple((seed,) for seed in range(count))


def two_methods(random, weights, seeds, noise, gap=0.0):
    """Documents are hard or easy for both alike."""
    shared, (by_document, by_seed, residual) = random.normal(3, 0.3, len(weights)), noise
    for count, shift in zip(seeds, (gap, 0), strict=True):
        loss = shared + shift + random.normal(0, by_document, len(weights))
        loss = loss + random.normal(0, by_seed, (count, 1))
        loss += random.normal(0, residual, loss.shape)
        yield Sample(apart(count), loss * weights, weights)


def misses(weights, seeds, noise, gap=0.0, truth=0.0):
    random = np.random.default_rng(0)
    found = (difference(*two_methods(random, weights, seeds, noise, gap)) for _ in range(TRIALS))
    return sum(one.excludes(truth) for one in found)


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(
    ("weights", "seeds"),
    [(EQUAL, (3, 3)), (BOOKS, (3, 3)), (BOOKS, (2, 2)), (BOOKS, (1, 3)), (np.ones(40), (5, 2))],
    ids=["equal", "books", "two seeds", "one against three", "many documents"],
)
def test_with_no_true_difference_at_most_one_interval_in_twenty_finds_one(weights, seeds, noise):
    count = misses(weights, seeds, NOISES[noise])
    assert stats.binomtest(count, TRIALS, 0.05, alternative="greater").pvalue > 0.005


@pytest.mark.parametrize("noise", [(0.05, 0), (0, 0.05), (0.03, 0.03)], ids=str)
@pytest.mark.parametrize(
    "design",
    [
        [(parent, own) for parent in range(3) for own in range(3)],
        [(0, own) for own in range(6)] + [(1, 6), (2, 7)],
    ],
    ids=["crossed", "unbalanced"],
)
def test_fine_tunings_that_share_a_parent_or_a_seed_keep_that_rate(design, noise):
    random, (parents, seeds) = np.random.default_rng(0), np.array(design).T

    def sample():
        loss = random.normal(3, noise[0], 3)[parents] + random.normal(0, noise[1], 8)[seeds]
        loss += random.normal(0, 0.002, len(design))
        return Sample(tuple(design), loss[:, None] * EQUAL, EQUAL)

    count = sum(difference(sample(), sample()).excludes(0) for _ in range(TRIALS))
    assert stats.binomtest(count, TRIALS, 0.05, alternative="greater").pvalue > 0.005


@pytest.mark.parametrize(("documents", "most"), [(6, 0.07), (12, 0.05), (40, 0.04)])
@pytest.mark.parametrize("side", [1, -1], ids=["a few gain a lot", "a few lose a lot"])
def test_a_skewed_gain_is_seldom_overstated(documents, most, side):
    """A one-sided test should wrongly pass 2.5% of the time. Student's t does far more often.

    Six documents often lack the tail altogether, so no method keeps that rate with so few.
    """
    random, weights, trials = np.random.default_rng(0), np.ones(documents), 2000
    gains = side * (random.exponential(1, (trials, documents)) - 1)
    estimates = (estimate(Sample(apart(1), one[None], weights, signed=True)) for one in gains)
    passes = sum(one.low > 0 for one in estimates)
    students = np.sum(stats.ttest_1samp(gains, 0, axis=1).confidence_interval().low > 0)
    assert passes <= most * trials
    assert side == 1 or students > 1.5 * passes


def test_a_share_covers_its_true_value():
    random = np.random.default_rng(0)

    def share():
        headroom = random.exponential(0.3, 40)
        gain = 0.25 * headroom + random.normal(0, 0.03, (3, 40)) + random.normal(0, 0.01, (3, 1))
        losses = 3 - np.array([0 * gain, gain, 0 * gain, 0 * gain + headroom])
        return ratio_of_differences(*(Sample(apart(3), loss, np.ones(40)) for loss in losses))

    assert 0 < sum(share().excludes(0.25) for _ in range(TRIALS)) <= 0.05 * TRIALS


def test_a_share_is_clear_of_zero_exactly_when_its_gain_is():
    random, clear = np.random.default_rng(0), []
    for _ in range(100):
        headroom = random.uniform(0.05, 0.2, 8)
        gain = 0.4 * headroom + random.normal(0, 0.02, (3, 1))
        losses = 3 - np.array([0 * gain, gain, 0 * gain, 0 * gain + headroom])
        samples = [Sample(apart(3), loss, np.ones(8)) for loss in losses]
        clear.append(difference(*samples[:2]).excludes(0))
        assert ratio_of_differences(*samples).excludes(0) == clear[-1]
    assert 10 < sum(clear) < 90


def test_intervals_are_not_merely_wide():
    assert misses(EQUAL, (3, 3), NOISES["documents"]) > 0.02 * TRIALS
    # A gap of 0.3 is no larger than the spread between documents, so only pairing can find it.
    assert misses(BOOKS, (3, 3), NOISES["both"], gap=0.3) > 0.9 * TRIALS


def test_a_score_covers_its_true_value():
    random = np.random.default_rng(0)
    drawn = (next(two_methods(random, BOOKS, (3, 3), NOISES["both"])) for _ in range(TRIALS))
    assert 0 < sum(estimate(sample).excludes(3) for sample in drawn) <= 0.05 * TRIALS


def test_seeds_alone_give_students_interval():
    values = np.array([3.1, 2.7, 3.4, 2.9, 3.0, 3.3])
    over_seeds = estimate(Sample(apart(6), values[:, None] * EQUAL, EQUAL))
    assert over_seeds[1:] == pytest.approx(
        tuple(stats.ttest_1samp(values, 0).confidence_interval())
    )


def test_documents_alone_give_the_wider_of_students_interval_and_a_bootstrap_of_t():
    random = np.random.default_rng(0)
    values = 3 + random.exponential(1, 20)
    resampled = stats.ttest_1samp(random.choice(values, (50_000, 20)), values.mean(), axis=1)
    student = stats.ttest_1samp(values, 0).confidence_interval()
    value, low, high = estimate(Sample(apart(1), values[None], np.ones(20)))
    assert low == pytest.approx(student.low)
    beyond = np.mean(resampled.statistic < (value - high) / stats.sem(values))
    assert beyond == pytest.approx(0.025, abs=0.01)  # three standard errors of 2,000 resamples
    assert high > student.high


def test_thousands_of_units_give_the_same_interval_in_groups():
    values = np.random.default_rng(0).normal(3, 1, 5500)
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    found = estimate(Sample(apart(1), values[None], np.ones(5500)))
    assert found.high - found.low == pytest.approx(high - low, rel=0.1)


def test_a_perfect_score_and_a_lone_document_claim_no_certainty():
    perfect = estimate(Sample(apart(1), np.ones((1, 40)), np.ones(40), is_rate=True))
    exact = stats.binomtest(40, 40).proportion_ci()
    assert perfect[1:] == pytest.approx(exact, abs=0.005)
    assert estimate(Sample(apart(1), np.ones((1, 1)), np.ones(1))).high == math.inf
