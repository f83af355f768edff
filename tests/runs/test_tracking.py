"""The real wandb client, offline."""

import json
import struct
import sys

import pytest

import posemb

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
