"""The real wandb client, offline."""

import json
import struct
import sys

import pytest
import yaml

import posemb
from posemb.cli.main import main
from posemb.runs.results import RESULTS
from posemb.tracking import summary
from tests.helpers import ROOT, flags

BLOCK, FILE_HEADER, CHUNK_HEADER = 32768, 7, 7
WHOLE, LAST = 1, 4


def stored_records(path):
    """wandb keeps a run as a LevelDB log of protocol buffers, and no longer ships a reader."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = path.read_bytes(), FILE_HEADER, b""
    while at + CHUNK_HEADER <= len(data):
        if -at % BLOCK < CHUNK_HEADER and at % BLOCK:
            at += -at % BLOCK
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        at += CHUNK_HEADER + size
        pending += data[at - size : at]
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_gets_the_config_the_metrics_and_the_curve_over_length(tiny, tmp_path):
    del tiny["wandb.mode"]
    rows = posemb.train(tiny, tmp_path)
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = list(stored_records(path))
    (run,) = [record.run for record in records if record.HasField("run")]
    assert as_dict(run.config.update)["model"]["position_embedding_type"] == "rope"
    axes = {r.metric.glob_name: r.metric.step_metric for r in records if r.HasField("metric")}
    assert axes.items() >= {"fixed_targets/*": "length", "train/*": "step"}.items()
    history = [as_dict(record.history.item) for record in records if record.HasField("history")]
    assert [h["step"] for h in history if "train/loss" in h] == [2, 4, 6, 8, 10, 12]
    curve = [(h["length"], h["fixed_targets/perplexity"]) for h in history if "length" in h]
    assert curve == [(row["length"], row["perplexity"]) for row in rows]


@pytest.mark.parametrize("broken", ["import", "wandb.init", "wandb.Run.log"])
def test_a_wandb_failure_never_costs_the_run(tiny, tmp_path, monkeypatch, capsys, broken):
    if broken == "import":
        monkeypatch.setitem(sys.modules, "wandb", None)
    else:
        monkeypatch.setattr(broken, lambda *a, **k: 1 / 0)
    rows = posemb.train(tiny | {"wandb.mode": "offline"}, tmp_path)
    assert [row["status"] for row in rows] == ["ok", "ok"]
    assert capsys.readouterr().err.count("wandb failed") == 1


def stored_runs(folder):
    """Each offline run under a folder: its header, its history, and its files."""
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        records = list(stored_records(path))
        header = next(record.run for record in records if record.HasField("run"))
        history = [as_dict(r.history.item) for r in records if r.HasField("history")]
        yield header, history, path.parent / "files"


@pytest.mark.slow
def test_a_resumed_run_keeps_its_id_and_uploads_as_one_history(tiny, tmp_path, monkeypatch):
    run, out = tmp_path / "run", tmp_path / "report"
    config = tiny | {"wandb.mode": "offline", "wandb.group": "mine"}
    for steps in (12, 16):
        rows = posemb.train(config | {"train.steps": steps}, run)
    kept = json.loads((run / "provenance.json").read_text())["wandb_id"]
    assert {header.run_id for header, _, _ in stored_runs(run)} == {kept}
    monkeypatch.setattr(summary, "MOST_ROWS", 1)
    assert main(["report", str(run), "--out", str(out), "--wandb"]) == 0
    found = {header.job_type: (header, *rest) for header, *rest in stored_runs(out)}
    assert {header.run_group for header, _, _ in found.values()} == {"mine"}
    history = found["upload"][1]
    assert [h["step"] for h in history if "step" in h] == list(range(2, 17, 2))
    assert [h["fixed_targets/loss"] for h in history if "length" in h] == [r["loss"] for r in rows]
    files = found["summary"][2]

    def cells(pattern):
        tables = [json.loads(path.read_text()) for path in files.glob(f"media/table/{pattern}")]
        assert [len(table["data"]) for table in tables] == [1, 1]
        return [dict(zip(t["columns"], t["data"][0], strict=True)) for t in tables]

    assert sorted(cells("results*"), key=lambda row: row["length"]) == RESULTS.read(out)
    chart = {cell["length"]: cell["perplexity"] for cell in cells("fixed_targets*")}
    assert chart == pytest.approx({row["length"]: row["perplexity"] for row in rows})
    assert len(list(files.glob("media/images/*.png"))) == len(list(out.glob("*.png"))) > 1
    (page,) = files.glob("media/html/*.html")
    assert "Verdicts" in page.read_text()
    (verdicts,) = files.glob("media/table/tables/1_verdicts*")
    assert json.loads(verdicts.read_text())["data"][0][0] == "rope extended"


@pytest.mark.slow
def test_the_shipped_agent_file_drives_a_trial_into_its_own_folder(tiny, tmp_path, monkeypatch):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    sweep = yaml.safe_load((ROOT / "configs/sweeps/wandb.yaml").read_text())
    chosen = {key: p.get("values", ["offline"])[-1] for key, p in sweep["parameters"].items()}
    arguments = create_sweep_command_args({"args": {k: {"value": v} for k, v in chosen.items()}})
    words = (
        sweep["command"][sweep["command"].index("train") : -1]
        + arguments["args"]
        + flags({key: value for key, value in tiny.items() if key != "wandb.mode"})
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    assert main(words) == 2
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    monkeypatch.setenv("WANDB_RUN_ID", "trial1")
    assert main(words) == 0
    ((header, history, _),) = stored_runs(tmp_path / "runs" / "agent" / "trial1")
    assert header.run_id == "trial1"
    assert as_dict(header.config.update)["train"]["learning_rate"] == 0.01
    assert any(sweep["metric"]["name"] in line for line in history)
