"""Commands with wandb.mode=online: the real client, and what a stand-in server receives."""

import json
import os
import shutil
import signal
from unittest import mock

import pytest

import posemb
from posemb.cli.main import main
from posemb.errors import Stopped, UsageError
from posemb.report.findings import findings_of
from posemb.runs.folder import RunFolder
from posemb.runs.metrics import Metrics
from posemb.runs.results import RESULTS
from posemb.sweeps import demo, processes
from posemb.sweeps.run import board_of, publish
from posemb.system.storage import locate
from posemb.tracking import client
from posemb.tracking.tracker import Tracker
from tests.helpers import flags
from tests.processes import finish, launch
from tests.sweeps.helpers import BRIEF, METHODS

ONLINE = {"wandb.mode": "online"}


def tracker_of(run):
    settings, provenance = RunFolder(run).read()
    return Tracker(run, settings.replace(wandb={"mode": "online"}), provenance, True, "")


@pytest.mark.slow
def test_a_sweep_alone_fills_wandb_and_ends_with_the_link(server, tiny, tmp_path):
    config = tiny | BRIEF | ONLINE | {METHODS: "rope,alibi", "eval.lengths": "8,32"}
    said = finish(launch("sweep", "--workdir", tmp_path / "grid", *flags(config)))
    summary, trained = server.of_kind("summary")["grid summary"], server.of_kind("train")
    assert said.endswith(f"wandb:  {server.url}/me/posemb/runs/{summary.id}\n")
    assert {run.fields["groupName"] for run in server.runs.values()} == {"grid"}
    assert trained.keys() == {"rope,seed=0", "alibi,seed=0"}
    rows = RESULTS.read(tmp_path / "grid")
    (key,) = [key for key in summary.charts if key.startswith("fixed_targets")]
    points = {(p["curve"], p["length"]): p["perplexity"] for p in summary.table(f"{key}_table")}
    assert points == pytest.approx({(r["method"], r["length"]): r["perplexity"] for r in rows})
    for name, sent in trained.items():
        run = tmp_path / "grid" / name
        assert sent.curve("train/loss", "step") == [
            (line["step"], line["loss"]) for line in Metrics(run).read()
        ]
        curve = [(row["length"], row["perplexity"]) for row in RESULTS.read(run)]
        assert sent.curve("fixed_targets/perplexity") == curve
        assert [(n, sent.summary[f"fixed_targets/perplexity/{n}"]) for n in (8, 32)] == curve
        assert sent.summary["fixed_targets/stable_status"] == "not learned"
        assert sent.file("figures/curves") == (run / "curves.png").read_bytes()
        assert sent.ends == [0]
    for once in ("Data: ", "Devices: "):
        assert said.count(once) == 1
    assert said.count(" parameters, ") == 2
    assert "but not for it" not in said


def test_the_demo_ends_with_a_summary_and_its_link(server, run, tmp_path, monkeypatch, capsys):
    root = tmp_path / "demo"
    for name in demo.RUNS:
        shutil.copytree(run, root / name)
    monkeypatch.setattr("posemb.report.plots.pictures.pictures", lambda *_: [])
    monkeypatch.setattr(demo, "demo", lambda out, _: demo.report([out / "rope"], out))
    assert main(["demo", "--workdir", str(root)]) == 0
    assert not server.requests
    assert main(["demo", "--workdir", str(root), *flags(ONLINE)]) == 0
    summary = server.of_kind("summary")["demo summary"]
    assert capsys.readouterr().out.endswith(f"wandb:  {server.url}/me/posemb/runs/{summary.id}\n")


def test_an_evaluation_logs_its_own_rows_and_names_each_variant(server, run, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")  # the key takes precedence
    variants = {"eval.variants": {"wide": {"model.window": 6}, "narrow": {"model.window": 2}}}
    rows = posemb.evaluate(run, ONLINE | variants | {"eval.position_windows": 0})
    (sent,) = server.runs.values()
    logged = {name for line in sent.history for name in line if name.endswith("/loss")}
    assert len(logged) == len({row["variant"] for row in rows}) > 1
    for row in rows:
        variant = f"{row['variant']}/" * (row["variant"] != sent.config["variant"])
        assert (row["length"], row["loss"]) in sent.curve(f"fixed_targets/{variant}loss")
        assert sent.summary[f"fixed_targets/{variant}loss/{row['length']}"] == row["loss"]
        assert sent.summary[f"fixed_targets/{variant}stable_status"] == "not learned"
        assert sent.summary[f"fixed_targets/{variant}evidence"] == "lead"
        first, last = (sent.summary[f"fixed_targets/{variant}loss/{n}"] for n in (8, 32))
        assert sent.curve(f"fixed_targets/{variant}gain") == [(32, pytest.approx(first - last))]
        assert f"fixed_targets/{variant}headroom_low/32" in sent.summary


@pytest.mark.parametrize(
    ("error", "ends"),
    [
        (Stopped(signal.SIGTERM), ["preempting", 143]),
        (Stopped(signal.SIGINT), [0]),
        (KeyboardInterrupt(), [0]),
        (ValueError(), [1]),
    ],
)
def test_only_a_failure_ends_as_one(server, run, error, ends):
    def work():
        with tracker_of(run) as tracker:
            tracker.log_step({"step": 1, "loss": 2.0})
            raise error

    with pytest.raises(type(error)):
        work()
    (sent,) = server.runs.values()
    assert (sent.ends, sent.curve("train/loss", "step")) == (ends, [(1, 2.0)])


def test_a_resumed_run_goes_on_and_loses_a_score_that_no_longer_holds(server, run):
    for step, score in ((1, 3.0), (2, None)):
        with tracker_of(run) as tracker:
            tracker.log_step({"step": step, "loss": 2.0})
            tracker.send(lambda history, score=score: history.run.summary.update({"a/8": score}))
        (sent,) = server.runs.values()
        assert sent.summary.get("a/8") == score
    assert sent.curve("train/loss", "step") == [(1, 2.0), (2, 2.0)]


def test_training_goes_on_in_a_new_run_if_its_own_was_deleted(server, run):
    server.deleted_status = 400  # which the client does not retry
    server.deleted.add(json.loads((run / "provenance.json").read_text())["wandb_id"])
    for step in (1, 2):
        with tracker_of(run) as tracker:
            tracker.log_step({"step": step, "loss": 2.0})
    (sent,) = server.runs.values()
    assert sent.curve("train/loss", "step") == [(1, 2.0), (2, 2.0)]


def test_an_outage_that_passes_loses_nothing(server, run):
    with tracker_of(run) as tracker:
        tracker.log_step({"step": 1, "loss": 2.0})
        refused = server.requests["files"] + 1
        server.fault = lambda kind: kind == "files" and server.requests[kind] == refused and 503
        tracker.log_step({"step": 2, "loss": 1.0})
    (sent,) = server.runs.values()
    assert (sent.curve("train/loss", "step"), sent.ends) == ([(1, 2.0), (2, 1.0)], [0])
    assert server.requests["files"] > refused


def test_an_outage_that_lasts_does_not_hold_the_command(server, run, monkeypatch, capsys):
    monkeypatch.setattr("posemb.tracking.tracker.FINISH_SECONDS", 1)
    with tracker_of(run) as tracker:
        tracker.log_step({"step": 1, "loss": 2.0})
        server.fault = lambda kind: 503
    assert capsys.readouterr().err.count("wandb failed (Timed out") == 1
    assert [sent.ends for sent in server.runs.values()] == [[]]


def test_an_outage_from_the_start_costs_no_result(server, run, monkeypatch, capsys):
    server.fault = lambda kind: 503
    monkeypatch.setattr(client, "REQUEST_SECONDS", 1)
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "1")
    assert [row["status"] for row in posemb.evaluate(run, ONLINE)] == ["ok", "ok"]
    said = capsys.readouterr().err
    assert "login could not be checked" in said
    assert said.count("wandb failed") == 1


@pytest.mark.parametrize("key", [None, "short", "1" * 40])
@pytest.mark.parametrize("command", ["train", "sweep"])
def test_the_login_is_checked_before_the_corpus_is_read(
    server, tmp_path, monkeypatch, capsys, command, key
):
    monkeypatch.setenv("WANDB_API_KEY", key) if key else monkeypatch.delenv("WANDB_API_KEY")
    config = ONLINE | {"data.source": tmp_path / "absent"}
    config |= {"sweep.seeds": "0,1"} if command == "sweep" else {}
    assert main([command, "--workdir", str(tmp_path / "run"), *flags(config)]) == 2
    assert "wandb login --relogin" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_project_that_wandb_would_refuse_is_refused_first(server, run):
    with pytest.raises(UsageError, match=r"Set wandb\.project to another name"):
        posemb.evaluate(run, ONLINE | {"wandb.project": "a/b"})
    assert not server.requests


def test_a_worker_does_not_share_the_sweeps_uploader(server):
    """Checking the login starts one, on what may be a login node."""
    client.check_login("posemb")
    assert client.SERVICE in os.environ
    with mock.patch("subprocess.Popen") as popen:
        processes.start(None)
    assert client.SERVICE not in popen.call_args.kwargs["env"]


def test_a_sweep_sends_no_summary_unasked_and_outlives_a_refusal(server, run, tmp_path, capsys):
    def published(config):
        flat = config | {"sweep.runs": [str(run)], "sweep.grid.model.window": [2]}
        return publish(board_of(flat, locate(tmp_path / "sweep")), findings_of([locate(run)]))

    assert published({}) is None
    assert not server.requests
    server.fault = lambda kind: kind == "UpsertBucket" and 403
    assert published(ONLINE) is None
    assert "Warning: wandb failed" in capsys.readouterr().err
