import numpy as np
import pytest

import posemb
from posemb.config.resolve import resolve
from posemb.report.keys import parse
from posemb.runs.results import EVALUATOR_METRICS, RESULTS
from tests.helpers import SMALL, checked_job

IGNORE = "eval.task_options.ignore"
FLIP_FLOP = SMALL | {
    "data.source": "task:flip_flop",
    "data.task_options.ignore": 0.0,
    "data.min_length": 32,
    "train.length": 32,
    "train.steps": 10,
    "train.learning_rate": 0.03,
    "train.validation_targets": 64,
    "eval.lengths": 32,
    "eval.examples": 20,
    "wandb.mode": "disabled",
}


def test_other_problems_are_scored_and_named_beside_the_first(tmp_path, capsys):
    workdir = tmp_path / "run"
    (dense,), (sparse,) = posemb.train(FLIP_FLOP, workdir), posemb.evaluate(workdir, {IGNORE: 1})
    assert [row["variant"] for row in RESULTS.read(workdir)] == ["", "task.ignore=1.0"]
    assert parse("nope #0", "step=4 task.ignore=1.0").step == 4
    assert dense["tokens"] > 100
    assert sparse["tokens"] == 20  # only the last instruction reads
    assert dense["targets"] != sparse["targets"]
    for row in (dense, sparse):
        units = [u for u in EVALUATOR_METRICS.read(workdir) if u["variant"] == row["variant"]]
        total, count = np.sum([(u["total"], u["count"]) for u in units], 0)
        assert 0 < row["accuracy"] < 1
        assert (total / count, count) == pytest.approx((1 - row["accuracy"], row["tokens"]))
        assert {(u["metric"], u["kind"], u["better"]) for u in units} == {
            ("error_rate", "rate", "lower")
        }
    posemb.evaluate(workdir, {IGNORE: 0.5})
    assert "other targets" not in capsys.readouterr().err  # no curve was meant to join them


def test_only_options_that_differ_from_training_count_and_validation_ignores_them(tmp_path):
    assert resolve(FLIP_FLOP, {IGNORE: "0"}).settings.eval.task_options == {}
    job = checked_job(FLIP_FLOP, tmp_path / "run", {IGNORE: "0.8"})  # the task's own default
    assert job.plan.setup.objective.task.task.ignore == 0.8
    batch = job.validation["validation_loss"].batch(0, 2)
    assert batch.tokens.shape == (2, 32)
    assert ord("i") not in batch.tokens


@pytest.mark.parametrize(
    ("source", "option", "message"),
    [
        ("builtin", {"ignore": 0.1}, "eval.task_options need a task"),
        ("task:flip_flop", {"ignored": 0.1}, "takes no option 'ignored'"),
        ("task:recall", {"vocabulary": 512}, "other tokens or classes with vocabulary changed"),
        ("task:recall", {"pairs": 17}, "needs eval.lengths of at least 68"),
    ],
)
def test_options_that_cannot_be_evaluated_are_refused(tmp_path, source, option, message):
    with pytest.raises(posemb.UsageError, match=message):
        checked_job({"data.source": source, "eval.task_options": option}, tmp_path / "run", None)
