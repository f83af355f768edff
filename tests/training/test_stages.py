import json
import re
import shutil

import pytest

import posemb
from posemb.cli.main import main
from posemb.config.schema import Settings
from posemb.errors import DivergedError
from posemb.experiment.train import checked_stages
from posemb.runs.metrics import Metrics
from posemb.runs.results import RESULTS
from posemb.sweeps import spec
from tests.helpers import METHOD, flags, write_corpus
from tests.report.simulated import Report
from tests.sweeps.helpers import launches

RATE, SEEDS = "train.learning_rate", {"sweep.seeds": (0, 1)}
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
    moved = {"data.source": str(shutil.copytree(config["data.source"], tmp_path / "moved"))}
    assert losses(posemb.train(staged | moved, run)) == losses(rows)
    assert list((run / "stages").iterdir()) == [first]
    shutil.rmtree(run / "stages")
    assert losses(posemb.train(staged, run)) == losses(rows)
    assert not (run / "stages").exists()
    other = {"stages.1.data.source": str(write_corpus(tmp_path / "other", seed=5))}
    with pytest.raises(posemb.UsageError, match="began from"):
        posemb.train(staged, run, other | {"stages.2.data.source": config["data.source"]})


def test_a_stages_keys_hold_until_another_sets_them(config, tmp_path):
    stages = [{"train.steps": 2}, LONG | {"train.steps": 2}, {"train.batch_size": 2}]
    posemb.train(config | {METHOD: "rope", "stages": stages}, tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert RESULTS.read(tmp_path)[0]["method"] == "yarn"
    assert (saved["train"]["length"], saved["train"]["learning_rate"]) == (16, 3e-5)
    parent = json.loads((tmp_path / "provenance.json").read_text())["parent"]
    assert (parent["stage_ends"], parent["tokens"]) == ([64], 64 + 128)


def planned(config, folder, overrides=None):
    return checked_stages(config, folder, overrides).planned


@pytest.mark.parametrize("keys", [{}, {"data.source": "task:copy", "eval.targets": None}])
def test_no_stage_repeats_the_batches_of_an_earlier_one(config, tmp_path, keys):
    config = {k: v for k, v in (config | keys).items() if v and k != "eval.position_windows"}
    jobs = planned(config | {"stages": [SHORT] * 3}, tmp_path)
    assert len({job.batches(0).tokens.tobytes() for job in jobs}) == 3


def test_a_fine_tuning_from_its_parents_own_config_gets_other_batches(run, tmp_path):
    config = json.loads((run / "config.json").read_text())
    del config["format_version"]
    (parent,) = planned(config, run)
    (child,) = planned(config, tmp_path / "child", {"train.init_from": str(run)})
    assert (parent.batches(0).tokens != child.batches(0).tokens).any()


def test_a_reference_to_the_model_follows_its_override_in_every_stage(corpus, tmp_path):
    config = posemb.default_config()
    config.data.source, config.model.width, config.stages = str(corpus), 32, [SHORT, LONG]
    config.train.learning_rate = 0.128 / config.model.get_ref("width")
    jobs = planned(config, tmp_path, {"model.width": 128, "eval.lengths": 16})
    assert [job.experiment.settings.train.learning_rate for job in jobs] == [0.001, 0.001]


def test_keys_of_evaluation_and_of_a_stages_source_concern_that_stage_alone(config, tmp_path):
    a, b = (str(write_corpus(tmp_path / name, seed=n)) for n, name in enumerate("ab", 1))
    mixed = LONG | {"data.sources": {a: 1, b: 1}}
    config |= {"stages": [SHORT, mixed], "eval.variants.narrow.model.window": 4}
    assert planned(config | {"eval.only_source": "b"}, tmp_path / "run")
    _, last = planned(config, tmp_path / "run", {"stages.2.data.source": b})
    assert list(last.experiment.settings.data.weights) == [b]


def test_prepare_takes_each_stage(config, capsys):
    staged = {"stages.1.train.steps": 8, "stages.2.train.steps": 3}
    del config["train.steps"]
    assert main(["prepare", *flags(config | staged)]) == 0
    assert re.findall(r"(\d+) examples", capsys.readouterr().out) == ["32", "12"]


@pytest.mark.parametrize(
    ("base", "given", "sources"),
    [
        ({"data.source": "a"}, {"data.sources": "b=1,c=1"}, ["b", "c"]),
        ({"data.sources": {"a": 1, "b": 1}}, {"data.source": "builtin"}, ["builtin"]),
    ],
)
def test_a_sweeps_override_of_the_source_replaces_either_key(base, given, sources):
    sweep = spec.parse(spec.merged(base | SEEDS, given))
    assert list(Settings.of(sweep.base).data.weights) == sources


def test_a_sweep_refuses_an_override_that_its_first_stage_would_replace():
    for config in ({"stages": [SHORT, LONG]}, {"sweep.points": [{"stages": [SHORT, LONG]}]}):
        with pytest.raises(posemb.UsageError, match=r"stages\.1\.train\.steps"):
            spec.merged(config | SEEDS, {"train.steps": 2})


@pytest.mark.slow
def test_a_report_tells_runs_apart_by_their_earlier_stages(config, tmp_path):
    other = {"data.source": str(write_corpus(tmp_path / "other", seed=5))}
    last = LONG | {"data.source": config["data.source"], "train.learning_rate": 1e-3}
    for name, first in {"a": {RATE: 0.02}, "b": {RATE: 0.002} | other}.items():
        posemb.train(config | {"stages": [SHORT | first, last]}, tmp_path / "runs" / name)
    report = Report([tmp_path / "runs" / name for name in "ab"])
    assert {row[f"stages.1.{RATE}"] for row in report.scores} == {0.02, 0.002}
    assert "training data" in {row["unequal"] for row in report.scores}
    assert main(["report", str(tmp_path / "runs"), "--x", f"stages.1.{RATE}"]) == 0


@pytest.mark.slow
def test_a_seed_that_diverges_in_an_earlier_stage_is_counted(config, tmp_path, monkeypatch):
    config |= {"stages": [SHORT, LONG, {"train.steps": 2}]}
    posemb.train(config, tmp_path / "0")
    monkeypatch.setattr("posemb.training.loop._is_finite", lambda items: False)
    for _ in range(2):
        with pytest.raises(DivergedError, match="Stage 1"):
            posemb.train(config | {"seed": 1}, tmp_path / "1")
    scores = Report([tmp_path / "0", tmp_path / "1"]).scores
    assert {(row["seeds"], row["diverged"], row["status"]) for row in scores} == {
        (2, 1, "non_finite")
    }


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
        ([SHORT | {"data.sources": {"a": 1}}, LONG], {"data.source": "b"}, r"stages\.1\.data"),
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
