"""`posemb report --wandb`: the real client, online, and what a stand-in server receives."""

import csv
import json
import math
import shutil

import pytest

from posemb.cli.main import main
from posemb.report.findings import findings_of
from posemb.report.plots import pictures
from posemb.runs.metrics import Metrics
from posemb.runs.results import DOCUMENTS, POSITIONS, RESULTS
from posemb.tracking import upload
from tests.helpers import FIXTURES
from tests.report.simulated import add_metric, write_run

OPTIONS = {"mode": "offline", "project": "posemb", "entity": None, "group": "study"}


def worse(length, condition):
    return 0.5 * (length > 8)


def reads_far(length, condition):
    return -0.01 * (length - 8) * (condition == "plain")


def finished(run, **options):
    (run / "config.json").write_text(json.dumps({"wandb": OPTIONS | options}))
    lines = [{"step": n, "tokens": 100 * n, "tokens_per_second": 9, "loss": 9 / n} for n in (5, 10)]
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return run


def add_variant(run, name, rise):
    for table, column, scale in ((RESULTS, "loss", 1), (DOCUMENTS, "nats", 100)):
        rows = table.read(run)
        more = [row | {"variant": name, column: row[column] + scale * rise} for row in rows]
        table.write(
            run, rows + [row | {"bits_per_byte": None} if table is RESULTS else row for row in more]
        )


def report(root, *more):
    return main(["report", str(root / "runs"), "--out", str(root / "out"), "--wandb", *more])


@pytest.fixture
def runs(tmp_path):
    (tmp_path / "runs").mkdir()
    return tmp_path / "runs"


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr(pictures, "pictures", lambda *arguments: [])


@pytest.mark.slow
def test_the_summary_has_one_chart_per_protocol_and_the_answer(server, runs, tmp_path, capsys):
    folders = [finished(write_run(runs, "rope", seed, worse)) for seed in range(2)]
    folders += [finished(write_run(runs, "fox", seed, reads_far)) for seed in range(2)]
    for run in folders[:2]:
        add_variant(run, "yarn", 0.2)
    folders.append(finished(write_run(runs, "alibi", 0, protocol="nonoverlapping")))
    assert report(tmp_path) == 0
    summary, out = server.of_kind("summary")["out summary"], tmp_path / "out"
    assert capsys.readouterr().out.endswith(f"wandb:  {server.url}/me/posemb/runs/{summary.id}\n")
    assert {run.fields["groupName"] for run in server.runs.values()} == {"study"}

    assert summary.charts.keys() == {"fixed_targets_loss_abc", "nonoverlapping_loss_abc"}
    chart = summary.charts["fixed_targets_loss_abc"]
    assert chart["fieldSettings"] == {"x": "length", "y": "perplexity"}
    preset = server.presets[chart["panelDefId"]]
    assert {layer["encoding"]["x"]["scale"]["type"] for layer in preset["layer"]} == {"log"}
    assert preset["access"] == "PRIVATE"
    points = {(p["curve"], p["length"]): p for p in summary.table("fixed_targets_loss_abc_table")}
    with (out / "scores.csv").open() as file:
        scores = [row for row in csv.DictReader(file) if row["protocol"] == "fixed_targets"]
    assert len(points) == len(scores) == 9
    for row in scores:
        point = points[f"{row['model']} (2 seeds)", int(row["length"])]
        expected = [math.exp(float(row[name])) for name in ("score_low", "score", "score_high")]
        assert [point["low"], point["perplexity"], point["high"]] == pytest.approx(expected)
    seeds = sorted(math.exp(RESULTS.read(run)[-1]["loss"]) for run in folders[2:4])
    point = points["fox (2 seeds)", 32]
    assert [point["seeds_min"], point["seeds_max"]] == pytest.approx(seeds)

    answer = "\n\n".join(findings_of(folders).answer)
    assert summary.fields["notes"] == summary.summary["answer"] == answer
    ranking = summary.table("answer/fixed_targets")
    assert [(r["rank"], r["model"], r["stable_to"], r["uses_context_to"]) for r in ranking] == [
        (1, "fox", 32, 32),
        (2, "rope", 8, 8),
        (3, "rope → yarn", 8, 8),
    ]
    assert ranking[0]["perplexity at 32"] == points["fox (2 seeds)", 32]["perplexity"]
    for name in ("headline", "learning", "curves"):
        assert summary.file(name) == (out / f"{name}.png").read_bytes()
    assert summary.file("report") == (out / "report.html").read_bytes()

    sent = server.of_kind("upload")
    assert [sent[n].summary["fixed_targets/stable_to"] for n in "0123"] == [8, 8, 32, 32]
    assert sent["0"].summary["fixed_targets/yarn/uses_context_to"] == 8


def test_a_ladder_gets_charts_against_its_key(server, runs, tmp_path, undrawn):
    for width in (32, 64):
        for method, effect in (("rope", worse), ("fox", reads_far)):
            finished(write_run(runs, method, 0, effect, recipe={"model.width": width}))
    assert report(tmp_path, "--x", "model.width") == 0
    summary = server.of_kind("summary")["out summary"]
    assert {"ladder_gain", "ladder_perplexity"} < summary.charts.keys()
    gains = {(p["curve"], p["model_width"]): p["gain"] for p in summary.table("ladder_gain_table")}
    expected = {(m, w): g for m, g in (("rope", -0.5), ("fox", 0.24)) for w in (32, 64)}
    assert gains == pytest.approx(expected, abs=0.01)


def test_a_stored_run_arrives_under_the_released_names(
    server, runs, tmp_path, undrawn, monkeypatch
):
    run = shutil.copytree(FIXTURES / "runs" / "v1", runs / "v1")
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    assert report(tmp_path) == 0
    assert {one.fields["project"] for one in server.runs.values()} == {"mine"}
    sent = server.of_kind("upload")["v1"]
    assert sent.curve("train/loss", "step") == [(r["step"], r["loss"]) for r in Metrics(run).read()]
    positions = [(row["last"], row["loss"]) for row in POSITIONS.read(run)]
    assert sent.curve("by_position/loss", "position") == positions
    for row in RESULTS.read(run):
        for metric in ("loss", "perplexity", "bits_per_byte"):
            assert (row["length"], row[metric]) in sent.curve(f"{row['protocol']}/{metric}")
            assert sent.summary[f"{row['protocol']}/{metric}/{row['length']}"] == row[metric]


def test_a_length_with_no_number_gets_none(server, runs, tmp_path, undrawn):
    run = finished(write_run(runs, "rope", 0))
    sums = {8: ([1, 2, 3, 4, 5, 6], 2), 16: ([0] * 6, 0), 32: None}
    add_metric(run, "loss", "lower", sums.get)
    assert report(tmp_path) == 0
    sent, name = server.of_kind("upload")["0"], "fixed_targets/loss (own)"
    assert sent.curve(name) == [(8, 21 / 12)]
    assert [sent.summary.get(f"{name}/{length}") for length in sums] == [21 / 12, None, None]
    assert sent.curve("fixed_targets/loss") == [(r["length"], r["loss"]) for r in RESULTS.read(run)]


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["lines", "files"])
def test_an_interrupted_upload_is_completed_and_then_left_alone(
    server, runs, tmp_path, undrawn, monkeypatch, capsys, lost
):
    run = finished(write_run(runs, "rope", 0))
    with monkeypatch.context() as broken:
        if lost == "lines":
            broken.setattr(server, "most_lines", 3)
        else:
            broken.setattr(
                server, "fault", lambda kind: server.of_kind("summary") and kind == "upload" and 503
            )
            broken.setattr(upload, "FINISH_SECONDS", 3)
        assert report(tmp_path) == 1
    assert "it sends what is missing" in capsys.readouterr().err
    (cut,) = server.of_kind("upload" if lost == "lines" else "summary").values()
    assert not cut.summary.get(upload.COMPLETE)
    assert report(tmp_path) == 0
    sent, summary = server.runs.values()
    assert [step for step, _ in sent.curve("train/tokens", "step")] == [5, 10]
    assert sent.curve("fixed_targets/loss") == [(r["length"], r["loss"]) for r in RESULTS.read(run)]
    assert len(summary.table("results")) == 3
    assert summary.charts["fixed_targets_loss_abc"]["panelDefId"] in server.presets
    before = [list(one.lines) for one in server.runs.values()]
    assert report(tmp_path) == 0
    assert [one.lines for one in server.runs.values()] == before


@pytest.mark.slow
def test_another_tolerance_changes_a_runs_verdict_and_adds_no_copy(server, runs, tmp_path, undrawn):
    finished(write_run(runs, "rope", 0, worse))
    for tolerance, stable in (("0.01", 8), ("0.5", 32)):
        assert report(tmp_path, "--tolerance", tolerance) == 0
        (sent,) = [run for run in server.runs.values() if run.fields["jobType"] == "upload"]
        assert sent.summary["fixed_targets/stable_to"] == stable
        assert len(sent.curve("fixed_targets/loss")) == 3


def test_a_server_that_takes_no_preset_gets_plain_lines(server, runs, tmp_path, undrawn, capsys):
    finished(write_run(runs, "rope", 0))
    server.fault = lambda kind: kind == "CreateCustomChart" and 403
    assert report(tmp_path) == 0
    assert "did not save posemb's chart preset" in capsys.readouterr().err
    summary = server.of_kind("summary")["out summary"]
    (chart,) = summary.charts.values()
    assert (chart["panelDefId"], chart["fieldSettings"]["x"]) == ("wandb/line/v0", "log2 length")
    assert [p["log2 length"] for p in summary.table("fixed_targets_loss_abc_table")] == [3, 4, 5]


@pytest.mark.slow
def test_runs_that_were_deleted_in_wandb_are_sent_again_once(
    server, runs, tmp_path, undrawn, monkeypatch
):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "4")  # the client retries for this long
    finished(write_run(runs, "rope", 0))
    assert report(tmp_path) == 0
    for sent in list(server.runs.values()):
        server.delete(sent)
    for _ in range(2):
        assert report(tmp_path) == 0
        assert server.runs.keys() == {f"{name}-2" for name in server.deleted}
        assert len(server.of_kind("upload")["0"].curve("fixed_targets/loss")) == 3


def test_a_run_that_fails_does_not_stop_the_others(server, runs, tmp_path, undrawn):
    for name in ("rope", "alibi"):
        finished(write_run(runs, name, 0))
    server.fault = lambda kind: kind == "files" and len(server.runs) == 1 and 400
    assert report(tmp_path) == 1
    failed, *others = server.runs.values()
    assert upload.COMPLETE not in failed.summary
    assert [upload.COMPLETE in sent.summary for sent in others] == [True, True]
