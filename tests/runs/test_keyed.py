"""A stored number is reused only if nothing that decided it has changed, and is never replaced."""

import csv
import json
import sys

import pytest

import posemb
from posemb.cli.main import main
from posemb.runs.results import DOCUMENTS, RESULTS
from tests.helpers import METHOD, OPTION, write_corpus
from tests.sweeps.helpers import BRIEF, RATES, sweep

SHARPER = """
import posemb
{}

class Sharper(posemb.methods.RoPE):
    def encode(self, q, k, x, at):
        return super().encode(q * GAIN, k, x, at)
"""
TEMPERED = """
from posemb.evaluation.evaluators.nonoverlapping import Nonoverlapping

class Tempered(Nonoverlapping):
    def __init__(self, heat: int = 1):
        pass
"""


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("posemb.report.write.report", lambda *_, **__: None)


def test_an_option_set_back_to_its_default_is_a_variant(tiny, tmp_path):
    preset = {"model.layers": 2, "model.preset": "local_rope_temperature", "train.steps": 2}
    trained = posemb.train(tiny | BRIEF | preset, tmp_path / "run")
    (ablated,) = posemb.evaluate(tmp_path / "run", {OPTION + "other": "nope"})
    assert ablated["variant"] == "other=nope"
    assert RESULTS.read(tmp_path / "run") == [*trained, ablated]


def test_a_sweep_scores_again_after_its_text_or_method_has_changed(run, tmp_path, no_report):
    text, method = write_corpus(tmp_path / "text", seed=7), tmp_path / "sharper.py"
    config = {"sweep.runs": run, f"sweep.grid.{METHOD}": f"{method}:Sharper"}
    config |= {"data.eval_source": text, "eval.lengths": 8, "eval.position_windows": 0}

    def losses():
        assert sweep(tmp_path / "sweep", config, "--index", 0) == 0
        return {row["loss"] for row in RESULTS.read(run) if row["variant"]}

    method.write_text(SHARPER.format("GAIN = 1"))
    assert [len(losses()), len(losses())] == [1, 1]
    write_corpus(text, seed=8)
    assert len(losses()) == 2
    method.write_text(SHARPER.format("GAIN = 50"))
    assert len(losses()) == 3


def test_trials_are_compared_on_the_validation_targets_of_the_latest_launch(
    tiny, tmp_path, no_report
):
    def loss(folder, targets):
        config = tiny | BRIEF | {RATES: "0.01", "train.validation_targets": targets}
        assert sweep(tmp_path / folder, config, "--index", 0) == 0
        (state,) = (tmp_path / folder).glob("states/tuning/*.json")
        return json.loads(state.read_text())["loss"]

    assert loss("widened", 16) != loss("widened", 64) == loss("fresh", 64)


def test_trials_with_other_validation_targets_are_refused(tiny, tmp_path, capsys):
    config = {key: value for key, value in tiny.items() if key != "train.validation_targets"}
    assert sweep(tmp_path, config | {"sweep.tune.train.validation_targets": "16,64"}) == 2
    assert not list(tmp_path.iterdir())


def test_a_module_that_a_method_imports_counts_as_its_code(tiny, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lab_constants", raising=False)
    (tmp_path / "sharper.py").write_text(SHARPER.format("from lab_outer import GAIN"))
    (tmp_path / "lab_outer.py").write_text("from lab_constants import GAIN")
    (tmp_path / "lab_constants.py").write_text("GAIN = 1")
    config = tiny | BRIEF | {METHOD: f"{tmp_path}/sharper.py:Sharper", "train.steps": 2}
    (first,) = posemb.train(config, tmp_path / "first")
    (tmp_path / "lab_constants.py").write_text("GAIN = 500")
    for attempt in (posemb.evaluate, lambda run: posemb.train(config, run)):
        with pytest.raises(posemb.UsageError, match="imports"):
            attempt(tmp_path / "first")
    (second,) = posemb.train(config, tmp_path / "second")
    assert second["label"] != first["label"]
    assert second["loss"] != first["loss"]  # the edited module ran, and not the imported one
    copy = tmp_path / "first" / "decoder.imports.lab_constants.py.txt"
    (tmp_path / "lab_constants.py").write_bytes(copy.read_bytes())
    assert posemb.evaluate(tmp_path / "first") == [first]


def test_every_file_says_which_option_of_an_evaluator_gave_a_number(run, tmp_path):
    (tmp_path / "tempered.py").write_text(TEMPERED)
    changes = {"eval.protocols": f"{tmp_path}/tempered.py:Tempered", "eval.position_windows": 0}
    for heat in (2, 3):
        (row, _) = posemb.evaluate(run, changes | {"eval.protocol_options.Tempered.heat": heat})
        assert row["options"] == f"heat={heat}"
    assert main(["report", str(run), "--out", str(tmp_path / "report")]) == 0
    with (tmp_path / "report" / "scores.csv").open() as scores:
        targets = {
            row["targets"] for row in csv.DictReader(scores) if row["protocol"] == "Tempered"
        }
    assert sorted(one.rpartition(" ")[2] for one in targets) == ["heat=2", "heat=3"]


def test_training_again_restores_a_deleted_table(run, tiny):
    posemb.train(config := tiny | {"eval.controls": True}, run)
    before = DOCUMENTS.read(run)
    (run / DOCUMENTS.name).unlink()
    posemb.train(config, run)
    assert DOCUMENTS.read(run) == before


@pytest.mark.parametrize("schedule", ["cosine", "wsd"])
def test_training_for_longer_keeps_the_run_behind_the_earlier_numbers(tiny, tmp_path, schedule):
    config, run = tiny | BRIEF | {"train.schedule": schedule}, tmp_path / "run"
    config |= {"train.keep_checkpoints": 1}
    before = posemb.train(config, run)
    assert posemb.train(config | {"train.steps": 25}, run)[0]["loss"] != before[0]["loss"]
    again = posemb.evaluate(run / "at_12_steps")
    assert [row | {"run": "run"} for row in again] == before
