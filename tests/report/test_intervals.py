import math

import numpy as np
import pytest
from scipy import stats

from posemb.intervals import Sample, difference, estimate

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


def test_intervals_are_not_merely_wide():
    assert misses(EQUAL, (3, 3), NOISES["documents"]) > 0.02 * TRIALS
    # A gap of 0.3 is no larger than the spread between documents, so only pairing can find it.
    assert misses(BOOKS, (3, 3), NOISES["both"], gap=0.3) > 0.9 * TRIALS


def test_a_score_covers_its_true_value():
    random = np.random.default_rng(0)
    drawn = (next(two_methods(random, BOOKS, (3, 3), NOISES["both"])) for _ in range(TRIALS))
    assert 0 < sum(estimate(sample).excludes(3) for sample in drawn) <= 0.05 * TRIALS


def test_one_source_of_noise_gives_students_interval():
    values = np.array([3.1, 2.7, 3.4, 2.9, 3.0, 3.3])
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    over_documents = estimate(Sample(apart(1), values[None] * EQUAL, EQUAL))
    over_seeds = estimate(Sample(apart(6), values[:, None] * EQUAL, EQUAL))
    assert over_documents[1:] == pytest.approx(expected, abs=0.01)
    assert over_seeds[1:] == pytest.approx(expected)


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
