"""Which run and model a row belongs to, whatever the names in it."""

import os

import matplotlib
import numpy as np
import pytest
from scipy import stats

import posemb
from posemb import UsageError
from posemb.cli.main import main
from posemb.report.findings import findings_of
from posemb.report.plots import figures, pictures
from posemb.report.terminal import print_findings
from posemb.runs.results import RESULTS
from tests.report.simulated import Report, parent, write_run, write_seeds

LUCK = (-0.2, 0.05, 0.3)  # of three parents


def children(root, method, design, shift=0.0):
    """One for each pair of a parent's seed and its own."""
    return [
        write_run(
            root, method, own, lambda *_, s=seed: LUCK[s] + shift, parent=parent(seed, method)
        )
        for seed, own in design
    ]


def test_children_of_several_seeds_are_pooled_and_the_same_child_twice_is_refused(tmp_path):
    runs = children(tmp_path, "rope", [(0, 0), (1, 0), (2, 0)])
    report = Report(runs)
    rope = report.score("rope", 8)
    assert rope["seeds"] == 3
    assert rope["score"] == pytest.approx(np.mean([RESULTS.read(r)[0]["loss"] for r in runs]))
    assert report.warns("3 parent(s), 1 fine-tuning seed(s)")
    with pytest.raises(UsageError, match="count twice"):
        Report([*runs, *children(tmp_path, "rope", [(1, 0)])])


def test_more_children_of_the_same_parents_do_not_narrow_an_interval(tmp_path):
    flat = write_seeds(tmp_path, "flat")
    design = [(seed, 4 * seed + own) for seed in range(3) for own in range(4)]
    report = Report(flat + children(tmp_path, "rope", design), "flat")
    over_parents = np.ptp(stats.ttest_1samp(LUCK, 0).confidence_interval()) / 2
    value, _, high = report.interval("rope [parent=parent]", 8, "difference")
    assert over_parents < high - value < 1.1 * over_parents
    assert report.warns("12 runs are not independent")


def test_children_with_a_parent_and_a_seed_each_are_independent_and_paired(tmp_path):
    design = [(seed, seed) for seed in range(3)]
    report = Report(children(tmp_path, "rope", design) + children(tmp_path, "b", design, 0.1))
    assert report.score("b", 8)["reading"] == "worse"
    assert not report.cautions


@pytest.mark.parametrize(("origin", "reading"), [("b", "worse, on one seed"), ("rope", "worse")])
def test_seeds_of_one_parent_each_do_not_rule_out_the_parents_luck(tmp_path, origin, reading):
    runs = write_seeds(tmp_path, "rope", parent=parent(0, "rope"))
    runs += write_seeds(tmp_path, "b", lambda *_: 0.1, parent=parent(0, origin))
    report = Report(runs)
    assert report.score("b", 8)["reading"] == reading
    assert len(report.warns("1 parent(s), 3 fine-tuning seed(s)")) == 2


@pytest.mark.parametrize("paths", ["aaa", "abc"])
def test_grandchildren_are_told_apart_though_their_parents_have_one_seed(tmp_path, paths):
    parents = [parent(0, f"weights {n}", grandparent=path) for n, path in enumerate(paths)]
    report = Report([write_run(tmp_path, "rope", 0, parent=one) for one in parents])
    assert report.score("rope", 8)["seeds"] == 3
    assert report.warns("not independent")


def test_a_diverged_child_counts_beside_siblings_that_have_its_seed(tmp_path):
    runs = [write_run(tmp_path, "rope", 0, parent=parent(n), targets="again") for n in (0, 1)]
    runs += [write_run(tmp_path, "rope", 0, parent=parent(2), status="non_finite")]
    assert Report(runs).verdicts[0]["stable_status"] == "non finite in 1 of 3 seeds"


@pytest.mark.parametrize(
    ("variant", "tokens"),
    [
        ("eval_source=a step=2.txt", 1000),
        ("step=4 eval_source=a step=2", 400),
        ("at step=2 x: window=4", 1000),
        ("step=4 split=validation start_token", 400),
    ],
)
def test_only_an_unfinished_runs_step_is_read_as_one(tmp_path, variant, tokens):
    assert Report([write_run(tmp_path, "rope", 0, variant=variant)]).scores[0]["tokens"] == tokens


def test_words_inside_a_name_choose_no_baseline_and_hide_no_variant(tmp_path):
    runs = [write_run(tmp_path, "a", 0, variant="window=4"), write_run(tmp_path, "b → c", 0)]
    assert Report(runs).scores[0]["baseline"] == "b → c"
    alone = Report([write_run(tmp_path, "a", 0, variant="my_eval_source=4")])
    assert alone.models == ["a → my_eval_source=4"]


def test_a_setting_is_shown_if_runs_differ_in_it_and_their_labels_do_not_say(tmp_path):
    def run(method, label, rate, **options):
        recipe = {"train.rate": rate, "d.position_embedding_type": method}
        recipe |= {f"d.position_options.{k}": v for k, v in options.items()}
        given = ["train.rate", "model.position_options.base", "model.position_options.span"]
        return write_run(tmp_path, label, 0, recipe=recipe, given=given)

    runs = [run("a", "a", 1, base=1, span=[8]), run("a", "a base=2", 1, base=2, span=[16])]
    report = Report([*runs, run("b", "b", 2, base=3, span=[32])])
    columns = ("model", "train.rate", "model.position_options.base")
    assert {tuple(row[column] for column in columns) for row in report.scores} == {
        ("a [rate=1 span=[8]]", 1, 1),
        ("a base=2 [rate=1 span=[16]]", 1, 2),
        ("b [rate=2]", 2, None),
    }


def test_a_model_goes_by_its_name_or_by_what_its_user_set_and_never_by_a_hash(tiny, tmp_path):
    def trained(folder, **changes):
        posemb.train(tiny | {"train.steps": 1} | changes, tmp_path / folder)
        return tmp_path / folder

    runs = [trained("a"), trained("b", **{"model.width": 32})]
    assert set(Report(runs).models) == {"rope [width=16]", "rope [width=32]"}
    posemb.train(tiny | {"train.steps": 1, "name": "oracle"}, runs[0])
    report = Report(runs, "oracle")
    assert {(row["model"], row["model.width"]) for row in report.scores} == {
        ("oracle", 16),
        ("rope [width=32]", 32),
    }


def test_models_that_nothing_else_tells_apart_go_by_their_folders(tmp_path):
    runs = [write_run(tmp_path, "rope", 0, recipe={"decoder.code": code}) for code in "ab"]
    assert set(Report(runs).models) == {"rope (in 0)", "rope (in 1)"}


def test_names_that_are_not_utf8_or_look_like_patterns_are_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pictures, "_of_comparisons", lambda *_: [])  # one figure is enough
    odd = os.fsdecode(b"caf\xe9[0]*")
    (runs := tmp_path / odd).mkdir()
    write_run(runs, "rope", 0)
    write_run(runs, "b", 0, parent=parent(0) | {"label": odd, "name": odd}).rename(runs / odd)
    out = tmp_path / f"{odd}out"
    monkeypatch.setattr(
        "posemb.cli.commands.report.show_report", lambda found, _: print_findings(found)
    )
    assert main(["report", str(runs), "--out", str(out), "--baseline", odd]) == 0
    shown = r"caf\xe9[0]*"
    assert f"\nb [parent={shown}] " in capsys.readouterr().out
    assert f"Differences from b [parent={shown}]" in (out / "report.html").read_text()
    assert f"<h1>{shown}out</h1>" in (out / "report.html").read_text()
    assert {row["run"] for row in RESULTS.read(out)} == {"0", shown}


def test_names_stay_text_whatever_a_matplotlibrc_says(tmp_path):
    findings = findings_of([write_run(tmp_path, r"_a$\x$ 100%", 0)])
    drawn = pictures.pictures(findings.tables)
    with matplotlib.rc_context({"text.usetex": True, "axes.formatter.use_mathtext": True}):
        assert pictures.pictures(findings.tables) == drawn
    (legend,) = figures.figure([findings.comparisons[0].panel]).subfigs[0].legends
    assert legend.texts[0].get_text() == r"_a$\x$ 100%"
