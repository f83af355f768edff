"""Each example does what its docstring says."""

import csv
import json
import runpy
import shutil

import numpy as np
import pytest

import posemb
from posemb.cli.main import main
from posemb.config.load import read_config
from posemb.runs.checkpoints import Checkpoints
from posemb.runs.metrics import Metrics
from posemb.runs.results import DOCUMENTS, EVALUATOR_METRICS, RESULTS
from posemb.tracking import tracker
from tests.helpers import ROOT, SMALL, close, flags, make, normal, perturbed, softmax

EXAMPLES = ROOT / "examples"
pytestmark = pytest.mark.slow


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize("name", ["kerple", "deberta"])
@pytest.mark.parametrize("file", ["nnx_model.py", "linen_model.py"])
def test_a_model_of_one_s_own_learns_and_decodes(file, name, capsys):
    runpy.run_path(EXAMPLES / file)["main"](name)
    assert capsys.readouterr().out == "the quick brown fox jumps over \n"


@pytest.mark.draws
def test_a_plain_function_stands_in_a_report_beside_a_run(run, tiny, tmp_path):
    settings = {k: v for k, v in tiny.items() if k.startswith(("data.", "eval.", "train.length"))}
    mine = tmp_path / "counting"
    runpy.run_path(EXAMPLES / "outside_model.py")["main"](mine, settings | {"eval.controls": True})
    assert [r["targets"] for r in RESULTS.read(mine)] == [r["targets"] for r in RESULTS.read(run)]
    controls = {(r["condition"], r["status"]) for r in DOCUMENTS.read(mine) if r["length"] == 32}
    scored = {(condition, "ok") for condition in ("plain", "swapped", "cache")}
    assert controls == scored | {("windowed", "unsupported")}
    assert main(["report", str(mine), str(run), "--out", str(tmp_path / "report")]) == 0
    (row,) = [r for r in table(tmp_path / "report/scores.csv") if r["method"] == "counting"][-1:]
    assert row["baseline"].startswith("rope")
    assert float(row["difference_low"]) < float(row["difference"]) < float(row["difference_high"])


@pytest.mark.draws
def test_a_task_an_evaluator_and_an_optimiser_each_from_one_file(tmp_path, monkeypatch):
    logged, files = [], shutil.copytree(EXAMPLES, tmp_path / "mine")
    monkeypatch.setattr(tracker.History, "log", lambda self, line: logged.append(line))
    monkeypatch.chdir(files)
    config = SMALL | {
        "data.source": "task:dyck.py:Dyck",
        "data.task_options.depth": 2,
        "train.optimizer": "lion.py:lion",
        "train.optimizer_options.b2": 0.98,
        "eval.protocols": "by_length,worst.py:Worst",
        "eval.protocol_options.Worst.easy": 2,
        "eval.lengths": "8,12",
        "eval.examples": 32,
        "train.steps": 150,
        "train.validation_targets": 64,
    }
    run = tmp_path / "run"
    assert main(["train", "--workdir", str(run), *flags(config)]) == 0
    rows, lines = RESULTS.read(run), Metrics(run).read()
    assert lines[-1]["loss"] < lines[0]["loss"] / 3
    assert [row["loss"] for row in rows[:2]] == [row["loss"] for row in rows[2:]]
    worst = [r["total"] for r in EVALUATOR_METRICS.read(run) if r["metric"] == "worst_loss"]
    assert np.mean(worst[:32]) > rows[0]["loss"]
    assert [v["Worst/worst_loss"] for axis, _, v in logged if axis == "length"] == pytest.approx(
        [np.mean(worst[:32]), np.mean(worst[32:])]
    )
    assert main(["report", str(run), "--out", str(tmp_path / "report")]) == 0
    (score, _) = [r for r in table(tmp_path / "report/scores.csv") if r["metric"] == "worst_loss"]
    assert float(score["score_low"]) < np.mean(worst[:32]) < float(score["score_high"])

    assert posemb.evaluate(run, config) == rows
    assert posemb.evaluate(run, {"eval.protocols": "by_length"}) == rows[:2]
    for key in ("data.task_options.depth", "train.optimizer_options.b2"):
        with pytest.raises(posemb.UsageError, match="was fixed"):
            posemb.evaluate(run, {key: 3})

    roles = {"task": "dyck.py", "optimizer": "lion.py", "evaluator.Worst": "worst.py"}
    assert json.loads((run / "provenance.json").read_text())["method_sha256"].keys() == roles.keys()
    for role, name in roles.items():
        assert (run / f"{role}.py.txt").read_bytes() == (files / name).read_bytes()
    (files / "lion.py").write_text((files / "lion.py").read_text() + "# edited\n")
    with pytest.raises(posemb.UsageError, match="optimizer's code has changed"):
        posemb.train(config, run)
    (files / "worst.py").unlink()
    posemb.load(run)  # it needs neither the optimiser nor the evaluator
    with pytest.raises(posemb.UsageError, match="--use-stored-method"):
        posemb.evaluate(run)
    (files / "dyck.py").unlink()
    assert posemb.evaluate(run, use_stored_method=True) == rows


@pytest.mark.draws
def test_extrapolation_against_tokens_seen(run, tiny, tmp_path):
    workdir, lengths = tmp_path / "kept", {"train.validation_lengths": (8, 32)}
    posemb.train(read_config(EXAMPLES / "over_training.py"), workdir, tiny | lengths)
    assert Checkpoints(workdir).steps() == [4, 8, 12]
    validated = [line for line in Metrics(workdir).read() if "validation_loss" in line]
    assert all(line["validation_loss/8"] != line["validation_loss/32"] for line in validated)
    assert (workdir / "training.png").exists()
    assert main(["eval", "--workdir", str(workdir), "--step", "all"]) == 0
    losses = {row["variant"]: row["loss"] for row in RESULTS.read(workdir) if row["length"] == 32}
    assert losses["step=4"] > losses["step=8"] > losses[""] == RESULTS.read(run)[-1]["loss"]
    shutil.rmtree(run / "checkpoints/12")
    assert posemb.evaluate(run)[-1]["loss"] == losses["step=8"]
    with pytest.raises(posemb.UsageError, match="It keeps 4, 8, 12"):
        posemb.evaluate(workdir, step=5)
    with pytest.raises(posemb.UsageError, match="would delete some"):
        posemb.train(tiny, workdir)


def test_inkling_is_the_guide_s_example_and_equals_its_formula():
    code = (EXAMPLES / "inkling.py").read_text().split("\n\n", 1)[1]
    assert code in (ROOT / "docs/guides/write-a-method.md").read_text()
    method = perturbed(make(runpy.run_path(EXAMPLES / "inkling.py")["Inkling"], extent=90))
    (q, k, v), x = normal(3, 1, 200, 4, 8), normal(1, 200, 32)
    mixtures = np.einsum("tw,whp->htp", x[0].astype(float), method.projection[0])
    logits = np.einsum("ihd,jhd->hij", q[0].astype(float), k[0]) * method.dims.scale
    table = np.asarray(method.table[0])
    for i, j in np.ndindex(200, 200):
        if j > i:
            logits[:, i, j] = -np.inf
        elif i - j < 90:
            logits[:, i, j] += mixtures[:, i] @ table[i - j]
    expected = np.einsum("hij,jhd->ihd", softmax(logits), v[0])
    close(posemb.attend(method, q, k, v, x, backend="tiles")[0], expected, 1e-4)
