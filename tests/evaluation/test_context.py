import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import posemb
from posemb.data.documents import INDEX, Documents
from posemb.evaluation.controls import Swapped, far_repeats
from posemb.evaluation.windows import TargetSpans, Text
from posemb.runs.results import ATTENTION, DOCUMENTS, RECEPTIVE_FIELD, RESULTS
from tests.evaluation.constructed import PERIOD, evaluated, write_text
from tests.helpers import METHOD, OPTION
from tests.report.simulated import Report

DISTANCE, DIAGNOSED = OPTION + "distance", {"eval.diagnostic_windows": 3, "eval.controls": True}
SUMMED = """
import posemb

class Summed(posemb.Position):
    def mix_tokens(self, q, k, v, x, at, state):
        return q, k, v.cumsum(1), state
"""


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("periodic") / "text")


def at_longest(table, run):
    return [row for row in table.read(run) if row["length"] == 128]


@pytest.mark.slow
def test_a_model_that_sees_one_token_gains_nothing(text, tmp_path):
    report = Report([evaluated(tmp_path, text, 1, {"eval.controls": True})])
    for row in report.scores[1:]:
        names = ("gain", "over_window", "over_swapped", "repeat_over_window")
        assert max(abs(row[name]) for name in names) < 1e-5


@pytest.mark.slow
def test_a_hard_window_of_the_training_length_gains_nothing(text, tmp_path):
    run = evaluated(tmp_path, text, 0, {DISTANCE: -1, "model.window": 16} | DIAGNOSED)
    for row in Report([run]).scores[1:]:  # at this size, even the shortest windows are full
        assert max(abs(row[name]) for name in ("gain", "over_window", "over_swapped")) < 1e-5
    heads = at_longest(ATTENTION, run)
    assert heads[0]["entropy"] == pytest.approx(math.log(16), abs=1e-5)
    np.testing.assert_allclose(
        [row["mass"] for row in heads], np.array([1, 1, 2, 4, 8, 0, 0, 0]) / 16, atol=1e-6
    )
    assert at_longest(RECEPTIVE_FIELD, run)[0]["reach"] == 16


def test_a_model_that_copies_from_far_back_uses_context_that_far_and_no_further(text, tmp_path):
    run = evaluated(tmp_path, text, 0, {DISTANCE: PERIOD - 1} | DIAGNOSED)
    at = {row["length"]: row for row in Report([run]).scores}
    assert min(at[64]["gain_low"], at[64]["over_swapped_low"]) > 0.5
    assert (at[128]["gain"], at[128]["over_swapped"]) == pytest.approx(
        (at[64]["gain"], 0), abs=1e-5
    )
    # At 128 it still beats its windowed self, which alone would flatter it.
    assert at[128]["over_window_low"] > 0.5
    # On a repeat the bet is right: e^1.5 against 15 other letters. Within 32 it cannot be made.
    right = math.log(1 + 15 * math.exp(-1.5))
    assert at[64]["repeat_loss"] == pytest.approx(right, abs=0.02)
    assert at[32]["repeat_loss"] > right + 1
    (row,) = [row for row in at_longest(ATTENTION, run) if row["mass"] > 1e-6]
    assert row["first"] <= PERIOD - 1 <= row["last"]
    assert (row["mass"], row["entropy"]) == pytest.approx((1, 0), abs=1e-5)
    assert row["bias"] == row["score"] == pytest.approx(60 / 32 - 30)
    assert at_longest(RECEPTIVE_FIELD, run)[0]["reach"] == PERIOD


@pytest.mark.slow
def test_a_model_that_is_misled_from_far_back_loses_only_from_there(text, tmp_path):
    at = {
        row["length"]: row for row in Report([evaluated(tmp_path, text, 1, {DISTANCE: 37})]).scores
    }
    assert abs(at[32]["gain"]) < 1e-5
    assert at[64]["gain_high"] < 0


def test_documents_add_up_to_the_results_and_controls_can_be_added_later(run, tiny):
    posemb.train(tiny | {"eval.controls": True}, run)
    units = DOCUMENTS.read(run)
    assert {(u["length"], u["condition"]) for u in units} == {
        (8, "plain"),
        (8, "unigram"),
        (8, "cache"),
        (32, "cache"),
        (32, "plain"),
        (32, "windowed"),
        (32, "swapped"),
    }
    for row in RESULTS.read(run):
        own = [u for u in units if (u["length"], u["condition"]) == (row["length"], "plain")]
        assert [u["passage"] for u in own] == [*range(1, 9)]  # the one test document is cut
        assert sum(u["tokens"] for u in own) == row["tokens"]
        assert sum(u["nats"] for u in own) / row["tokens"] == pytest.approx(row["loss"])
    masked = posemb.evaluate(run, {"eval.mask": "window", "eval.controls": False})[-1]
    windowed = sum(u["nats"] for u in units if u["condition"] == "windowed")
    assert windowed / masked["tokens"] == pytest.approx(masked["loss"])
    assert masked["mask"] == "window=8"


def test_a_window_cannot_hold_back_a_methods_state(tiny, tmp_path):
    (tmp_path / "summed.py").write_text(SUMMED)
    changes = {METHOD: f"{tmp_path}/summed.py:Summed", "eval.controls": True, "train.steps": 1}
    posemb.train(tiny | changes, tmp_path / "run")
    statuses = {row["condition"]: row["status"] for row in DOCUMENTS.read(tmp_path / "run")}
    assert (statuses["windowed"], statuses["swapped"]) == ("unsupported", "ok")


def test_controls_without_fixed_targets_are_refused(tiny, tmp_path):
    with pytest.raises(posemb.UsageError, match="needs the fixed_targets protocol"):
        posemb.train(tiny | {"eval.controls": True, "eval.protocols": "sliding"}, tmp_path)


def windows_of(stream, sizes, length, last, count):
    index = np.zeros(len(sizes), INDEX)
    index["size"], index["start"] = sizes, np.cumsum(sizes) - sizes
    index["line"] = np.arange(len(sizes))
    text = Text(Documents(np.array(stream), index, ["text"]), length, "test", "eval.lengths")
    return TargetSpans(text, count * last, 8, last).windows(length)


@pytest.mark.parametrize("sizes", [(100, 400, 70), (600,)], ids=["several", "one"])
def test_swapping_replaces_the_oldest_text_with_foreign_text_and_nothing_else(sizes):
    windows = windows_of(np.arange(sum(sizes)), sizes, 64, 4, 20)
    true, swapped = windows.batch(0, 20), Swapped(windows, 8).batch(0, 20)
    kept = 32 + 3  # so that the first target too has 32 tokens of its own
    np.testing.assert_array_equal(swapped.tokens[:, -kept:], true.tokens[:, -kept:])
    np.testing.assert_array_equal(swapped.targets, true.targets)
    for ours, foreign in zip(true.tokens, swapped.tokens[:, :-kept], strict=True):
        assert not set(foreign) & {*ours, ours[-1] + 1}
        shared = set(windows.text.holding(foreign)) & set(windows.text.holding(ours))
        assert len(sizes) == 1 or not shared


def test_a_lone_document_too_short_to_swap_within_gives_no_control():
    assert not len(Swapped(windows_of(np.arange(100), (100,), 64, 4, 5), 8))


@given(st.lists(st.integers(0, 2), min_size=40, max_size=60), st.integers(1, 4), st.integers(1, 9))
def test_far_repeats_match_a_search(stream, size, trained):
    windows = windows_of(stream, (len(stream),), 24, 6, 2)
    for start, found in zip(windows.starts, far_repeats(windows, size, trained), strict=True):
        grams = [
            tuple(stream[end - size + 1 : end + 1]) for end in range(start + size - 1, start + 25)
        ]
        for place, marked in zip(range(len(grams) - 6, len(grams)), found, strict=True):
            earlier = [i for i in range(place) if grams[i] == grams[place]]
            assert marked == bool(earlier and place - earlier[-1] > trained)
