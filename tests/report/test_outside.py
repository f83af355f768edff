"""A model that was trained outside posemb, in one report with trained runs."""

import pytest

from tests.report.simulated import Report, lose_control, write_outside, write_run, write_seeds

UNKNOWN = "mask, token budget, model size, training data"


def gains(length, condition):
    return -0.01 * (length - 8) * (condition == "plain")


@pytest.mark.parametrize(("baseline", "rival"), [("rope", "mine"), ("mine", "rope")])
def test_what_is_unknown_is_neither_equal_nor_unequal_nor_a_number(tmp_path, baseline, rival):
    report = Report([*write_seeds(tmp_path, "rope"), write_outside(tmp_path, "mine")], baseline)
    assert (report.score(rival, 8)["unequal"], report.score(rival, 8)["unknown"]) == ("", UNKNOWN)
    assert report.warns("outside posemb: mine")
    mine = report.score("mine", 8)
    assert (mine["mask"], mine["parameters"], mine["tokens"]) == ("unknown", None, None)
    assert "| mine | 1 | unknown | 8 | unknown |" in report.markdown


def test_trained_runs_still_show_how_they_differ_and_a_stated_length_is_compared(tmp_path):
    runs = [write_run(tmp_path, "rope", 0), write_run(tmp_path, "b", 0, steps=20)]
    report = Report([*runs, write_outside(tmp_path, "mine", train_length=16)])
    assert {row["model"]: row["unequal"] for row in report.scores} == {
        "rope [steps=10]": "",
        "b [steps=20]": "token budget",
        "mine": "training length",
    }


def test_it_is_held_to_the_same_rule_as_any_model(tmp_path):
    runs = [write_run(tmp_path, "rope", 0, gains), write_outside(tmp_path, "mine", gains)]
    runs += [write_outside(tmp_path, "fooled", lambda length, _: gains(length, "plain"))]
    uses = {row["model"]: row["uses_context_to"] for row in Report(runs).verdicts}
    assert uses == {"rope": 32, "mine": 32, "fooled": 8}


@pytest.mark.parametrize("status", ["out_of_memory", "unsupported"])
def test_a_gain_whose_swap_failed_gives_no_verdict(tmp_path, status):
    run = lose_control(write_run(tmp_path, "rope", 0, gains), "swapped", status)
    assert Report([run]).verdict() == ((32, 32), "no controls")
