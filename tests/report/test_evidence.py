"""Numbers, verdicts and figures that the tables do not support."""

import io
import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from posemb import UsageError
from posemb.evaluation.totals import Totals, source_gain
from posemb.report import write
from posemb.report.plots import pictures
from posemb.runs.results import DOCUMENTS, POSITIONS, RESULTS
from tests.helpers import FIXTURES
from tests.report.simulated import Report, write_run, write_task_run


def edit(run, table, change):
    table.write(run, change(table.read(run)))


@pytest.mark.parametrize(
    ("table", "change", "figure"),
    [
        (DOCUMENTS, lambda rows: [r for r in rows if r["unit"]], "tokens"),
        (DOCUMENTS, lambda rows: rows[:-1], "tokens"),
        (DOCUMENTS, lambda rows: rows + rows[:1], "tokens"),
        (DOCUMENTS, lambda rows: [rows[0] | {"nats": rows[0]["nats"] + 0.1}, *rows[1:]], "loss"),
        (RESULTS, lambda rows: [r | {"bits_per_byte": 1.0} for r in rows], "bits_per_byte"),
    ],
    ids=["a document", "of a control", "a row twice", "a sum", "a result"],
)
def test_tables_that_disagree_are_refused(tmp_path, table, change, figure):
    run = write_run(tmp_path, "rope", 0)
    edit(run, table, change)
    with pytest.raises(UsageError, match=f"documents.csv does not add up to the {figure} in"):
        Report([run])


def test_answers_must_add_up_too(tmp_path):
    run = write_task_run(tmp_path, "rope", 0, {8: 50})
    edit(run, DOCUMENTS, lambda rows: [row | {"exact": 1} for row in rows])
    with pytest.raises(UsageError, match="add up to the exact_match"):
        Report([run])


def test_rounding_and_an_interrupted_evaluation_are_no_damage(tmp_path):
    run = write_run(tmp_path, "rope", 0)
    expected = Report([run]).scores
    # The copy got as far as the documents of the lengths that the first has finished.
    copy = shutil.copytree(run, tmp_path / "copy")
    edit(run, RESULTS, lambda rows: [r | {"loss": round(r["loss"], 6)} for r in rows[:2]])
    edit(copy, RESULTS, lambda rows: rows[2:])
    assert Report([run, copy]).scores == expected


def test_the_sources_gain_has_the_reports_interval(tmp_path):
    run = write_run(tmp_path, "rope", 0, protocol="source_length")
    control = write_run(tmp_path, "rope", 0, lambda *_: 0.1, protocol="shuffled_source")
    true, shuffled = (
        Totals(np.array([u["nats"] for u in DOCUMENTS.read(r)[:6]]), np.full(6, 100), np.zeros(6))
        for r in (run, control)
    )
    spread = np.array([6.0, -1, -1, -1, -1, -2])
    shuffled.loss_sum[:] += spread
    edit(
        control,
        DOCUMENTS,
        lambda rows: [r | {"nats": r["nats"] + spread[r["unit"]]} for r in rows],
    )
    gain = tuple(source_gain(true, shuffled).values())
    assert gain == pytest.approx(Report([run, control]).interval("rope", 8, "source_gain"))
    expected = stats.ttest_rel(shuffled.loss_sum / 100, true.loss_sum / 100).confidence_interval()
    # One document gains far more than the others, so the interval reaches further up.
    assert gain[1] == pytest.approx(expected.low)
    assert gain[2] > expected.high


def test_a_gain_on_one_document_has_no_interval():
    one = np.ones(1)
    gain = source_gain(Totals(one, one, one), Totals(2 * one, one, one))
    assert gain == {"gain": 1, "gain_low": None, "gain_high": None}


@pytest.mark.parametrize("rise", [0, 5])
def test_one_window_gives_no_verdict_and_no_reading(tmp_path, rise):
    runs = [write_run(tmp_path, m, 0, lambda n, _: rise * (n > 8), units=1) for m in ("rope", "b")]
    report = Report(runs)
    assert report.verdict("rope") == ("no interval", "no interval")
    assert report.score("b", 32)["reading"] == "no interval"
    assert report.warns("no intervals")


@pytest.mark.parametrize(
    ("status", "lengths", "stable"),
    [
        ("out_of_memory", (16, 32), "out of memory"),
        ("no_examples", (16,), "no examples"),
        ("out_of_memory", (32,), (16, 32)),
        ("unsupported", (16, 32), (8, 8)),
    ],
)
def test_a_verdict_needs_evidence_past_the_training_length(tmp_path, status, lengths, stable):
    run, lost = write_run(tmp_path, "rope", 0), {"status": status, "loss": None, "tokens": 0}
    edit(run, RESULTS, lambda rows: [r | lost if r["length"] in lengths else r for r in rows])
    assert Report([run]).verdict()[0] == stable


def own_figure(kind):
    Figure(figsize=(1, 1)).savefig(file := io.BytesIO(), format=kind)
    return file.getvalue()


def test_a_runs_figure_goes_with_its_table_and_a_users_stays(tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    shutil.copy(FIXTURES / "runs/v1" / POSITIONS.name, run)
    pictures.draw_run(run)
    own = {"attention.png": own_figure("png"), "kept.png": (run / "positions.png").read_bytes()}
    for name, content in own.items():
        (run / name).write_bytes(content)
    (run / POSITIONS.name).unlink()
    pictures.draw_run(run)
    assert {path.name: path.read_bytes() for path in run.iterdir()} == own


def test_a_report_removes_its_earlier_figures_and_not_a_users(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "_of_comparisons", lambda *_: [])
    out, run = tmp_path / "out", write_run(tmp_path, "rope", 0)
    write.report([run], out)
    assert {path.suffix for path in out.glob("curves.*")} == {".png", ".pdf", ".svg"}
    own = {f"headline.{kind}": own_figure(kind) for kind in ("png", "pdf", "svg")}
    own |= {"curves_2024.png": (out / "curves.png").read_bytes()}
    for name, content in own.items():
        (out / name).write_bytes(content)
    monkeypatch.setattr(pictures, "_of_tables", lambda _: [])
    write.report([run], out)
    left = [path for path in out.iterdir() if path.suffix in (".png", ".pdf", ".svg")]
    assert {path.name: path.read_bytes() for path in left} == own
