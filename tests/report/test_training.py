"""The loss at each length against tokens seen."""

import csv
import shutil

import numpy as np
import pytest

from posemb.report import training, write
from posemb.report.findings import findings_of
from posemb.report.plots import pictures
from posemb.report.plots.training import figure
from posemb.runs.results import RESULTS
from tests.report.simulated import add_checkpoint, log_validations, write_run, write_seeds


def rows_of(runs):
    return findings_of(runs).tables[training.TRAINING.name]


def points(rows):
    return {(r["length"], r["tokens"]): r["loss"] or r["status"] for r in rows}


def test_a_point_needs_every_seed(tmp_path):
    runs = write_seeds(tmp_path, "rope")[:2]
    log_validations(runs[0], {2: {8: 4.0, 32: 5.0}, 4: {8: 3.0, 32: 6.0}, 6: {8: 1.0}})
    log_validations(runs[1], {2: {8: 5.0, 32: 7.0}, 4: {8: 4.0, 32: None}})
    rows = rows_of(runs)
    assert points(rows) == {
        (8, 200): 4.5,
        (8, 400): 3.5,
        (8, 600): "seeds_missing",
        (32, 200): 6.0,
        (32, 400): "no_number",
    }
    assert (rows[0]["seeds"], rows[0]["loss_min"], rows[0]["loss_max"]) == (2, 4, 5)
    (axes,) = figure(rows).axes
    short, crosses, *_ = axes.lines
    np.testing.assert_equal(short.get_xydata(), [[200, 4.5], [400, 3.5], [600, np.nan]])
    assert list(crosses.get_xdata()) == [600]


@pytest.mark.parametrize(("logged", "early"), [({2: {8: 6.0}}, 5.0), ({}, "non_finite")])
def test_a_diverged_seed_ends_the_curve(tmp_path, logged, early):
    runs = [log_validations(write_run(tmp_path, "rope", 0), {2: {8: 4.0}, 4: {8: 3.0}})]
    runs += [log_validations(write_run(tmp_path, "rope", 1, status="non_finite"), logged)]
    assert points(rows_of(runs)) == {(8, 200): early, (8, 400): "non_finite"}
    add_checkpoint(runs[0], 4, 1)
    assert {r["status"] for r in rows_of(runs) if r["protocol"] == "fixed_targets"} == {
        "non_finite"
    }


@pytest.mark.parametrize("text", ["", "split=validation eval_source=a step=2"])
def test_checkpoints_end_with_the_finished_run_and_never_mix_with_validation(tmp_path, text):
    runs = [add_checkpoint(run, 4, 1, text) for run in write_seeds(tmp_path, "rope", variant=text)]
    last = np.mean([RESULTS.read(run)[0]["loss"] for run in runs])
    for run in runs:
        log_validations(run, {4: {8: 7.0}})
    rows = [r for r in rows_of([*runs, write_run(tmp_path, "b", 0)]) if r["length"] == 8]
    assert {(r["protocol"], r["tokens"]): r["loss"] for r in rows} == pytest.approx(
        {("validation", 400): 7, ("fixed_targets", 400): last + 1, ("fixed_targets", 1000): last}
    )
    assert (len(rows), len(figure(rows).axes)) == (3, 2)


def test_a_copy_of_a_runs_log_is_not_another_seed(tmp_path):
    run = log_validations(write_run(tmp_path, "rope", 0), {2: {8: 4.0}})
    other = log_validations(write_run(tmp_path, "rope", 1), {2: {8: 6.0}})
    copy, rows = shutil.copytree(run, tmp_path / "copy"), RESULTS.read(run)
    RESULTS.write(run, rows[:2])
    RESULTS.write(copy, rows[2:])
    assert points(rows_of([run, copy, other])) == {(8, 200): 5.0}


def test_a_run_and_a_report_have_the_figure_only_if_there_is_such_a_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures.figures, "figure", lambda *_: None)  # one figure is enough
    monkeypatch.setattr(pictures.training, "learning", lambda *_: None)
    run, out = log_validations(write_run(tmp_path, "rope", 0), {2: {32: 4.0}}), tmp_path / "out"

    def drawn():
        pictures.draw_run(run)
        write.report([run], out)
        return sorted(path.suffix for path in tmp_path.glob("*/training.*"))

    assert drawn() == [".csv", ".pdf", ".png", ".png", ".svg"]
    assert ">Training</summary>" in (out / "report.html").read_text()
    with (out / "training.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert (row["model"], row["length"], row["tokens"], row["loss"]) == ("rope", "32", "200", "4.0")
    log_validations(run, {2: {}})
    assert drawn() == []
