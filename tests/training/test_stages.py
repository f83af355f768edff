import json
import re

import pytest

import posemb
from posemb.cli.main import main
from posemb.runs.metrics import Metrics
from posemb.runs.results import RESULTS
from tests.helpers import METHOD, flags
from tests.report.simulated import Report
from tests.sweeps.helpers import launches

SHORT = {"train.steps": 8}
LONG = {"train.length": 16, "train.steps": 4, METHOD: "yarn"}


@pytest.fixture
def config(tiny):
    return tiny | {"eval.lengths": (16, 32), "eval.position_windows": 0}


def losses(rows):
    return [row["loss"] for row in rows]


def test_stages_are_a_chain_of_fine_tunings_and_resume_in_each(config, tmp_path, monkeypatch):
    posemb.train(config | SHORT, tmp_path / "parent")
    by_hand = {key: value for key, value in config.items() if not key.startswith("model.")}
    by_hand |= LONG | {"train.init_from": str(tmp_path / "parent")}
    expected = posemb.train(by_hand, tmp_path / "child")

    staged, run, append = config | {"stages": [SHORT, LONG]}, tmp_path / "run", Metrics.append
    stops = [("seed=0", 6), ("run", 2)]

    def stopping(self, record):
        if stops and self.path.parent.name.endswith(stops[0][0]) and record["step"] == stops[0][1]:
            stops.pop(0)
            raise KeyboardInterrupt
        append(self, record)

    monkeypatch.setattr(Metrics, "append", stopping)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            posemb.train(staged, run)
    rows = posemb.train(staged, run)
    assert (losses(rows), rows[0]["label"]) == (losses(expected), expected[0]["label"])
    (first,) = (run / "stages").iterdir()
    assert (launches(first), launches(run)) == (2, 2)
    assert not RESULTS.read(first)
    assert Report([run]).scores[0]["tokens"] == 8 * 4 * 8 + 4 * 4 * 16
    assert losses(posemb.evaluate(run)) == losses(rows)
    with pytest.raises(posemb.UsageError, match="began from"):
        posemb.train(staged, run, {"stages.1.train.steps": 2})
    assert list((run / "stages").iterdir()) == [first]


def test_a_stages_keys_hold_until_another_sets_them(config, tmp_path):
    stages = [{"train.steps": 2}, LONG | {"train.steps": 2}, {"train.batch_size": 2}]
    posemb.train(config | {METHOD: "rope", "stages": stages}, tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert RESULTS.read(tmp_path)[0]["method"] == "yarn"
    assert (saved["train"]["length"], saved["train"]["learning_rate"]) == (16, 3e-5)
    parent = json.loads((tmp_path / "provenance.json").read_text())["parent"]
    assert (parent["stage_ends"], parent["tokens"]) == ([64], 64 + 128)


@pytest.mark.parametrize(
    ("stages", "overrides", "named"),
    [
        ([SHORT, {METHOD: "yarm"}], {}, "yarn"),
        ([SHORT, {METHOD: "kerple"}], {}, "Stage 2"),
        ([SHORT, {"model.width": 32}], {}, r"model\.width"),
        ([SHORT, {"train.lenght": 32}], {}, r"train\.length"),
        ([SHORT, {"seed": 1}], {}, "seed"),
        ([SHORT, {}], {}, "stages"),
        ([SHORT, {"stages": [SHORT]}], {}, "stages"),
        ("yarn", {}, "stages"),
        ([SHORT, LONG], {"stages.4.train.steps": 1}, "Stage 3"),
        ([SHORT, LONG], {"stages.0.train.steps": 1}, r"stages\.0"),
        ([SHORT, LONG], {"train.steps": 1}, r"stages\.1\.train\.steps"),
    ],
)
def test_a_mistake_in_any_stage_is_refused_before_the_first(
    config, tmp_path, stages, overrides, named
):
    with pytest.raises(posemb.UsageError, match=named):
        posemb.train(config | {"stages": stages}, tmp_path / "run", overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_sweep_trains_a_shared_stage_once_for_each_seed(config, tmp_path, capsys):
    (tmp_path / "staged.json").write_text(json.dumps({"stages": [SHORT, {"train.length": 16}]}))
    del config["train.steps"]
    config |= {f"sweep.grid.stages.2.{METHOD}": "yarn,nope", "sweep.seeds": "0,1"}
    root = tmp_path / "sweep"
    words = ["sweep", "--workdir", str(root), "--config", str(tmp_path / "staged.json")]
    assert main([*words, *flags(config), "--dry-run"]) == 0
    said = capsys.readouterr().out
    first, yarn, _, nope = map(float, re.findall(r"(\S+) for training", said))
    total = float(re.search(r"4 runs, (\S+) FLOPs", said)[1])
    assert total == pytest.approx(2 * (first + yarn + nope), rel=0.01)
    assert main([*words, *flags(config | {"sweep.workers": 2})]) == 0
    assert [launches(stage) for stage in (root / "stages").iterdir()] == [1, 1]
    assert main(["report", str(root), "--out", str(tmp_path / "out")]) == 0
    assert "has no results" not in capsys.readouterr().out
    rows = RESULTS.read(root)
    assert {(row["method"], row["seed"]) for row in rows} == {
        (method, seed) for method in ("yarn", "nope") for seed in (0, 1)
    }
