"""Spliced rows, against a search of every passage."""

import collections
import itertools
import math
import re

import numpy as np
import pytest

import posemb
from posemb.data.batches import TrainingBatches
from posemb.data.corpus import Corpus
from posemb.data.objectives import Objective
from posemb.report.findings import findings_of
from tests.data.helpers import documents_of
from tests.report import simulated

LENGTH, REACH = 16, 600
TEXTS = [
    bytes(np.random.default_rng(n).zipf(1.3, 9000).clip(max=250).astype(np.uint8)) for n in (0, 1)
]


def batches(splice, count, texts=TEXTS):
    reach = splice and REACH
    corpus = Corpus("", splits={"train": documents_of(*texts)}, splice=splice, splice_reach=reach)
    return TrainingBatches(corpus, Objective("causal_lm", "decoder", LENGTH), count, 0)


def rows(splice, count=500):
    batch = batches(splice, count)(0)
    assert np.array_equal(batch.tokens[:, 1:], batch.targets[:, :-1])
    return [bytes(row.tolist()) for row in np.c_[batch.tokens, batch.targets[:, -1]]]


def test_the_first_half_is_the_earlier_passage_with_the_most_rare_pairs_of_the_second():
    counts = collections.Counter(pair for text in TEXTS for pair in itertools.pairwise(text))

    def worth(passage, half):
        shared = (
            pair for pair in itertools.pairwise(passage) if pair in set(itertools.pairwise(half))
        )
        return sum(max(math.log(counts.total() / counts[pair]) - 8, 0) for pair in shared)

    changed = 0
    for plain, spliced in zip(rows(None), rows(1.0), strict=True):
        half, text = plain[8:], next((text for text in TEXTS if plain in text), b"")
        middle = text.find(plain) + 8
        earlier = text[max(middle - REACH, 0) : middle]
        best = max((worth(earlier[n : n + 8], half) for n in range(len(earlier) - 7)), default=0)
        if best:
            assert spliced[8:] == half
            assert spliced[:8] in earlier
            assert worth(spliced[:8], half) == pytest.approx(best, abs=0.01)
        else:
            assert spliced == plain
        changed += spliced != plain
    assert changed > 15


def test_only_the_given_share_of_rows_is_spliced():
    plain = rows(None, 1000)
    every, some = (np.not_equal(plain, rows(share, 1000)).sum() for share in (1.0, 0.25))
    assert some / every == pytest.approx(0.25, abs=0.08)
    (stated,) = re.findall(r"([\d.]+)%", batches(1.0, 1000).describe(1))
    assert float(stated) / 100 == pytest.approx(every / 1000, abs=0.03)


@pytest.mark.parametrize("texts", [[b"ab" * 5000], [TEXTS[0][n : n + 12] for n in range(900)]])
def test_text_in_which_no_row_would_change_is_refused(texts):
    with pytest.raises(posemb.UsageError, match=r"data\.splice"):
        batches(0.5, 4, texts)


@pytest.mark.parametrize(
    "keys",
    [
        {"data.splice_reach": 100},
        {"data.splice": 0.5, "data.splice_reach": 10},
        {"data.splice": 0.5, "train.length": 3},
        {"data.splice": 0.5, "model.architecture": "encoder"},
        {"data.splice": 2},
    ],
)
def test_splicing_that_cannot_work_is_refused(keys):
    with pytest.raises(posemb.UsageError, match=r"data\.splice"):
        posemb.build(keys)


def test_a_report_says_which_models_were_trained_on_spliced_rows(tmp_path):
    first = {"data.splice": 0.5, "data.source": "a", "data.sources": None, "corpus": ""}
    parent = {"name": "first", "label": "alibi", "revision": "1", "stages": [first]}
    runs = [
        simulated.write_run(tmp_path, "fox", 0, recipe={"data.splice": 0.5}),
        simulated.write_run(tmp_path, "alibi", 0, parent=parent),
        simulated.write_run(tmp_path, "rope", 0),
    ]
    (caution,) = (line for line in findings_of(runs).cautions if "spliced" in line)
    assert "fox" in caution
    assert "alibi" in caution
    assert "rope" not in caution
