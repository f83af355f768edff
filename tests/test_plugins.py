"""A plug-in's mistake is named, with its file, before any training."""

import dataclasses
import json

import pytest

import posemb
from posemb.cli.main import main
from posemb.config.resolve import resolve
from posemb.data.corpus import Corpus
from posemb.evaluation.plan import Protocol
from posemb.runs.labels import label_of
from tests.helpers import ROOT, checked_job, flags, snapshot

HEAD = "import random, numpy as np, optax, posemb\n"
TASK = "class Mine(posemb.Task):\n    def sample(self, rng, length):\n        "
METRICS = "class Mine(posemb.Evaluator):\n    def metrics(self, model, examples, scores):\n        "
EXAMPLES = "class Mine(posemb.Evaluator):\n    def examples(self, length):\n        "
PROMPT = "rng.integers(9, size=length)"
KEYS = {"task": "data.source", "evaluator": "eval.protocols", "optimizer": "train.optimizer"}


def config_with(tiny, folder, kind, code):
    (folder / "mine.py").write_text(HEAD + code + "\n")
    if kind == "task":
        of_text = ("eval.targets", "eval.position_windows", "eval.controls")
        tiny = {key: value for key, value in tiny.items() if key not in of_text}
    return tiny | {KEYS[kind]: f"{'task:' * (kind == 'task')}{folder}/mine.py:Mine"}


@pytest.mark.parametrize(
    ("kind", "code", "message"),
    [
        ("task", "class Mine(posemb.Task): pass", "needs a method sample"),
        ("task", "class Mine: pass", "no subclass of posemb.Task"),
        ("task", TASK + "return 1 / 0", "line 4: ZeroDivisionError"),
        ("task", TASK + "return 'a', 'b'", "must give posemb.Problem"),
        ("task", TASK + "return posemb.Problem([300], 'b')", "from 0 to 255"),
        ("task", TASK + "return posemb.Problem('a' * 99, 'b')", "prompt of 99 tokens"),
        ("task", TASK + "return posemb.Problem(random.randbytes(8), 'b')", "only from `rng`"),
        ("task", TASK + "return posemb.Problem('a', 'b' * rng.integers(1, 9))", "longest_answer"),
        ("task", TASK + f"return posemb.Problem({PROMPT}, scored=[0, 1])", "one entry for each"),
        ("evaluator", EXAMPLES + "return 3", "list of posemb.Problem"),
        ("evaluator", EXAMPLES + "return [posemb.Problem('a' * 9, 'b')]", "prompt of 9 tokens"),
        ("evaluator", METRICS + "return scores.los", "line 4: AttributeError"),
        ("evaluator", METRICS + "return {'a': (scores.loss, 1)}", "one sum for each of the 64"),
        ("evaluator", METRICS + "return {'loss': (scores.loss.sum(1), 1)}", "the name 'loss'"),
        ("evaluator", METRICS + "return {'exact_match': (scores.mask.sum(1), 4)}", "as 0 or 1"),
        ("optimizer", "def Mine(): pass", "must take learning_rate"),
        ("optimizer", "def Mine(learning_rate, size): pass", "optimizer_options.size"),
        ("optimizer", "def Mine(learning_rate): pass", "must return an optax"),
        ("optimizer", "def Mine(learning_rate): return optax.sgd(0.1)", "keeps no state"),
        ("optimizer", "def Mine(learning_rate): return optax.sgdd()", "line 2: AttributeError"),
    ],
)
def test_a_mistake_is_named_before_training(tiny, tmp_path, kind, code, message):
    with pytest.raises(posemb.UsageError, match=message) as error:
        posemb.train(config_with(tiny, tmp_path, kind, code), tmp_path / "run")
    assert str(tmp_path / "mine.py") in str(error.value)
    assert not (tmp_path / "run/config.json").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train.optimizer": "adam"}, "Did you mean 'adamw'"),
        ({"train.optimizer": "sgd", "train.beta2": 0.9}, "train.beta2 would do nothing"),
        ({"train.optimizer_options.weight_decay": 0}, "key of its own"),
        ({"train.optimizer": "sgd", "train.optimizer_options.momentun": 0}, "'momentum'"),
        ({"data.task_options.depth": 2}, "need a task"),
        ({"eval.protocol_options.Worst.easy": 2}, "must name one of eval.protocols"),
        ({"train.keep_checkpoints": 0}, "train.keep_checkpoints"),
        ({"data.validation_split": "dev"}, "does nothing without"),
    ],
)
def test_no_option_is_ignored(change, message):
    with pytest.raises(posemb.UsageError, match=message):
        resolve(change)


def test_a_label_follows_an_optimiser_s_code_and_options_and_not_its_place(tmp_path):
    def label(changes):
        return label_of(resolve(changes), Corpus("text"), None)

    code, b2 = (ROOT / "examples/lion.py").read_text(), "train.optimizer_options.b2"
    for name, content in (("same", code), ("edited", code + "#")):
        (tmp_path / f"{name}.py").write_text(content)
    first, same, edited = (
        {"train.optimizer": f"{path}.py:lion"}
        for path in (ROOT / "examples/lion", tmp_path / "same", tmp_path / "edited")
    )
    assert label(first) == label(same) == label(same | {b2: "0.99"})
    assert len({label(one) for one in ({}, same, edited, same | {b2: 0.9})}) == 4


def test_a_task_may_score_the_marked_tokens_of_one_sequence(tiny, tmp_path):
    code = TASK + "x = rng.integers(300, size=length); "
    code += "return posemb.Problem(x, scored=np.arange(length) == length - 2)\n"
    config = config_with(tiny, tmp_path, "task", code + "    shortest, vocabulary = 3, 300")
    job = checked_job(config, tmp_path / "run", None)
    batch = job.batches(0)
    assert job.model.config.vocabulary > 300
    assert (batch.scored == [False] * 6 + [True, False]).all()
    assert (batch.targets[:, -2] == batch.tokens[:, -1]).all()
    assert job.experiment.objective.continues
    assert job.plan.protocols["by_length"].series.at(32).widths.tokens == 32


def test_a_mistaken_evaluator_leaves_a_run_as_it_was_and_fails_a_dry_run(run, tiny, tmp_path):
    config = config_with(tiny, tmp_path, "evaluator", METRICS + "return 1") | {"train.steps": 20}
    before = snapshot(run)
    for words in ([], ["--dry-run"]):
        assert main(["train", "--workdir", str(run), *words, *flags(config)]) == 2
    assert snapshot(run) == before


def test_the_order_of_an_evaluator_s_options_does_not_matter(tiny, tmp_path):
    code = "class Mine(posemb.Evaluator):\n    def __init__(self, a=0, b=0): pass"
    config = config_with(tiny, tmp_path, "evaluator", code)

    def targets(**options):
        changes = {"eval.protocol_options.Mine": options}
        return (
            checked_job(config, tmp_path / "run", changes).plan.protocols["Mine"].series.fingerprint
        )

    assert targets(a=1, b=2) == targets(b=2, a=1) != targets(a=2, b=1)


def test_a_start_token_never_overwrites_a_prompt(tiny, tmp_path):
    code = EXAMPLES + "return [posemb.Problem('a', 'b')]"
    job = checked_job(config_with(tiny, tmp_path, "evaluator", code), tmp_path / "run", None)
    objective = dataclasses.replace(job.plan.setup.objective, start_token=True)
    setup = dataclasses.replace(job.plan.setup, objective=objective)
    batch = Protocol.of(job.plan.protocols["Mine"].plugin, {}, setup).series.at(8).batch(0, 1)
    assert (batch.tokens.tolist(), batch.targets[batch.scored].tolist()) == ([[256, 97]], [98])


def test_a_stored_variant_runs_no_file_of_the_run_s_folder(run):
    (run / "m.py").write_text("raise SystemExit")
    config = json.loads((run / "config.json").read_text())
    config["eval"]["variants"] = {"x": {"model": {"position_embedding_type": f"{run}/m.py:M"}}}
    (run / "config.json").write_text(json.dumps(config))
    assert {row["variant"] for row in posemb.evaluate(run)} == {""}
