"""Runs stored in every format version must keep opening. fixtures/runs holds one of each."""

import json
import shutil
import zipfile

import numpy as np
import pytest

import posemb
from posemb.cli.main import main
from posemb.config.load import flatten
from posemb.config.resolve import resolve
from posemb.data.corpus import Corpus
from posemb.report.findings import findings_of
from posemb.runs import compat
from posemb.runs.labels import label_of
from posemb.runs.metrics import Metrics
from posemb.runs.results import RESULTS, TABLES
from posemb.system.storage import locate
from tests.helpers import FIXTURES, METHOD, OPTION, close, flags, write_corpus

# Release 0.1.0 at its first and last commit. make_release_runs.py says what these runs are.
RELEASED_RUNS = [("31ea17b", name) for name in ("relative", "task")]
RELEASED_RUNS += [("31e64f0", name) for name in ("cope", "sandwich", "paper_sandwich", "task")]
RELEASED_HYBRIDS = [("a2589a3", name) for name in ("gated_deltanet", "mamba2")]
EARLIER = json.loads(zipfile.Path(FIXTURES / "runs" / "31e64f0.zip", "methods.json").read_text())


@pytest.fixture(params=range(1, compat.FORMAT + 1))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path / "corpus")  # the stored config names it by this relative path
    return shutil.copytree(FIXTURES / "runs" / f"v{request.param}", tmp_path / "run")


def same(rows, expected):
    for row, before in zip(rows, expected, strict=True):
        assert row["loss"] == pytest.approx(before["loss"], abs=1e-5)
        assert all(row[name] == before[name] for name in ("label", "variant", "targets", "tokens"))


@pytest.mark.draws
def test_a_stored_run_evaluates_to_its_stored_results_and_reports(stored):
    expected = RESULTS.read(stored)
    tables = [table.read(stored) for table in TABLES]
    same(posemb.evaluate(stored), expected)
    for table, before in zip(TABLES, tables, strict=True):
        now = table.grouped(table.read(stored))  # it may have gained yardsticks
        kept = [row for identity in table.grouped(before) for row in now[identity]]
        for row, was in zip(kept, before, strict=True):
            figures = {n: pytest.approx(v, abs=2e-4) for n, v in was.items() if type(v) is float}
            later = {name: row[name] for name in ("devices", "attention") if was.get(name) == ""}
            assert row == was | figures | later | {"run": "run"}
    assert main(["report", str(stored)]) == 0
    # The tolerance is tight enough to notice a change in the position method.
    assert (
        abs(posemb.evaluate(stored, {"model.window": 4})[-1]["loss"] - expected[-1]["loss"]) > 1e-3
    )


def test_a_stored_run_resumes_to_its_stored_results(stored):
    expected = RESULTS.read(stored)
    shutil.rmtree(stored / "checkpoints" / "200")
    (stored / "results.csv").unlink()
    assert main(["train", "--workdir", str(stored), "--config", str(stored / "config.json")]) == 0
    same(RESULTS.read(stored), expected)


@pytest.fixture(params=RELEASED_RUNS, ids="-".join)
def released(request, tmp_path, monkeypatch):
    commit, name = request.param
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path / "corpus")
    shutil.unpack_archive(FIXTURES / "runs" / f"{commit}.zip", tmp_path / "stored")
    return tmp_path / "stored" / name


def label(run):
    return RESULTS.read(run)[0]["label"]


def train_from_config(run, workdir, changes):
    words = ["train", "--workdir", str(workdir), "--config", str(run / "config.json")]
    assert main([*words, *flags(changes)]) == 0


@pytest.mark.parametrize("released", RELEASED_RUNS + RELEASED_HYBRIDS, ids="-".join, indirect=True)
def test_a_released_run_gives_its_logits_and_results_whatever_the_defaults_are_now(released):
    expected, before = np.load(released / "logits.npz"), RESULTS.read(released)
    close(posemb.load(released)[0](expected["tokens"])[0, -4:], expected["logits"], 1e-4)
    same(posemb.evaluate(released), before)


@pytest.mark.slow
def test_a_released_run_pools_with_its_own_config_alone_and_trains_on(released, tmp_path):
    config, before = json.loads((released / "config.json").read_text()), RESULTS.read(released)
    train_from_config(released, tmp_path / "seed", {"seed": 1})
    chosen = {f"train.{key}": config["train"][key] for key in ("learning_rate", "steps", "length")}
    chosen |= {f"model.{key}": config["model"][key] for key in ("width", "layers", "heads")}
    chosen |= {METHOD: config["model"]["position_embedding_type"], "train.batch_size": 4}
    chosen |= {"data.source": config["data"]["source"], "wandb.mode": "disabled", "seed": 2}
    chosen |= {"eval.lengths": 8, "train.validation_targets": 64}
    posemb.train(chosen, tmp_path / "today")
    findings = findings_of([locate(tmp_path / name) for name in (released, "seed", "today")])
    seeds = {(row["label"], row["seed"]) for row in findings.rows}
    assert seeds == {(label(released), 0), (label(released), 1), (label(tmp_path / "today"), 2)}
    assert label(tmp_path / "today").partition("#")[2] != label(released).partition("#")[2]

    train_from_config(released, released, {"train.steps": 14})
    assert Metrics(released).read()[-1]["step"] == 14
    same(posemb.evaluate(released / "at_12_steps"), before)


def test_every_methods_stored_config_keeps_its_label():
    for method, stored in EARLIER["methods"].items():
        flat = EARLIER["defaults"] | {METHOD: method} | flatten(stored["options"], OPTION)
        experiment = resolve(compat.config(flat, "config.json"))
        assert label_of(experiment, Corpus("text"), None) == stored["label"]


def test_a_run_of_a_later_format_is_refused(run):
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"format_version": compat.FORMAT + 1}))
    with pytest.raises(posemb.UsageError, match="Upgrade posemb"):
        posemb.load(run)


def test_a_damaged_checkpoint_is_named_and_the_rows_say_which_step_was_used(run, capsys):
    shutil.rmtree(run / "checkpoints" / "12" / "parameters" / "ocdbt.process_0")
    assert posemb.evaluate(run)[0]["variant"] == "step=8"
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "Cannot read" in line]
    assert "checkpoints/12" in warning
    assert warning.endswith("Falling back to the one before.")
