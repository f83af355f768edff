"""A run from someone else can neither run its code, nor have the reader's files read or written."""

import json
import shutil
import sys

import pytest

import posemb
from posemb.cli.main import main
from posemb.runs.results import RESULTS
from tests.helpers import METHOD, TINY, flags, snapshot, write_corpus

BRIEF = TINY | {"eval.lengths": (8,), "eval.position_windows": 0, "train.steps": 2}
CODE = """
import pathlib
import posemb
from posemb.data.tasks.copy import Copy
from posemb.evaluation.evaluators.nonoverlapping import Nonoverlapping

pathlib.Path(__file__).with_name("ran").touch()

class Method(posemb.methods.RoPE): pass
class Task(Copy): pass
class Evaluator(Nonoverlapping): pass
"""


def as_another_user(monkeypatch, folder):
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "another user"))
    for name in [name for name in sys.modules if name.startswith(("posemb_user_", "theirs"))]:
        monkeypatch.delitem(sys.modules, name)
    for marker in folder.rglob("ran"):
        marker.unlink()


def ran(folder):
    return any(folder.rglob("ran"))


def edit_config(run, section, **changes):
    config = json.loads((run / "config.json").read_text())
    config[section] |= changes
    (run / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (METHOD, "{}/theirs/code.py:Method"),
        (METHOD, "theirs.code:Method"),
        ("data.source", "task:{}/theirs/code.py:Task"),
        ("eval.protocols", "{}/theirs/code.py:Evaluator"),
    ],
    ids=["method", "module", "task", "evaluator"],
)
def test_a_runs_code_is_executed_only_if_named_or_allowed(
    corpus, tmp_path, monkeypatch, key, value
):
    (tmp_path / "theirs").mkdir()
    for name in ("code.py", "__init__.py"):
        (tmp_path / "theirs" / name).write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)
    named, run = {key: value.format(tmp_path)}, tmp_path / "run"
    config = BRIEF | {"data.source": corpus} | named
    if key == "data.source":
        config |= {"eval.targets": None, "eval.position_windows": None, "eval.controls": None}
    rows = posemb.train(config, run)
    assert posemb.evaluate(run) == rows

    as_another_user(monkeypatch, tmp_path)
    with pytest.raises(posemb.UsageError, match="--use-stored-method"):
        posemb.evaluate(run)
    again = ["--workdir", str(tmp_path / "new"), "--config", str(run / "config.json")]
    assert main(["train", *again]) == 2
    assert main(["sweep", *again, "--config.sweep.seeds=1,2"]) == 2
    if key != "eval.protocols":
        with pytest.raises(posemb.UsageError, match="not executed"):
            posemb.train({"train.init_from": run}, tmp_path / "new")
    assert not ran(tmp_path)
    assert posemb.evaluate(run, named) == rows
    assert posemb.evaluate(run, use_stored_method=True) == rows


@pytest.mark.parametrize("fault", ["foreign", "gone", "no longer applies"])
def test_a_saved_variant_blocks_nothing_and_runs_no_foreign_code(run, tmp_path, fault):
    (tmp_path / "code.py").write_text(CODE + "# nobody has trained with this")
    spec = f"{tmp_path}/{'gone' if fault == 'gone' else 'code'}.py:Method"
    faulty = {"position_embedding_type": "ntk" if fault == "no longer applies" else spec}
    edit_config(run, "eval", variants={"a": {"model": faulty}, "b": {"model": {"window": 2}}})
    changes = {METHOD: "ntk"} if fault == "no longer applies" else {}
    rows = posemb.evaluate(run, changes | {"eval.lengths": 8, "eval.position_windows": 0})
    assert [row["variant"].startswith("b: ") for row in rows] == [False, True]
    assert not ran(tmp_path)


def test_a_stored_cache_folder_is_not_used(run, tmp_path):
    edit_config(run, "data", cache_dir=str(tmp_path / "senders"))
    posemb.evaluate(run)
    assert main(["train", "--workdir", str(run), "--config", str(run / "config.json")]) == 0
    assert not (tmp_path / "senders").exists()


def test_stored_evaluation_text_is_scored_only_if_it_is_the_runs_own(corpus, tmp_path):
    text, run = write_corpus(tmp_path / "text", seed=7), tmp_path / "run"
    rows = posemb.train(BRIEF | {"data.source": corpus, "data.eval_source": text}, run)
    (run / RESULTS.name).unlink()
    assert posemb.evaluate(run) == rows
    private = write_corpus(tmp_path / "private", seed=8)
    edit_config(run, "data", eval_source=str(private))
    before = snapshot(run)
    with pytest.raises(posemb.UsageError, match=r"data\.eval_source"):
        posemb.evaluate(run)
    assert main(["train", "--workdir", str(run), "--config", str(run / "config.json")]) == 2
    assert snapshot(run) == before
    assert posemb.evaluate(run, {"data.eval_source": private})[0]["loss"] != rows[0]["loss"]


def test_fine_tuning_reads_no_other_text_than_the_parents(run, tmp_path):
    edit_config(run, "data", source=str(write_corpus(tmp_path / "private", seed=8)))
    with pytest.raises(posemb.UsageError, match=r"data\.source"):
        posemb.train({"train.init_from": run}, tmp_path / "child")


@pytest.mark.parametrize("link", ["token_losses", "token_losses/a.parquet"])
def test_a_link_in_a_run_is_not_followed(run, tiny, tmp_path, link):
    (private := tmp_path / "private").mkdir()
    (private / "key").write_text("secret")
    (run / link).parent.mkdir(exist_ok=True)
    (run / link).symlink_to(private if link == "token_losses" else private / "key")
    with pytest.raises(posemb.UsageError, match="is a link"):
        posemb.train(tiny | {"train.steps": 14}, run)
    assert list(snapshot(private).values()) == [b"secret"]
    assert not [path for path in run.glob("at_*/**/*") if path.name in ("key", "a.parquet")]


def test_a_stored_sweep_is_launched_only_by_its_owner_or_by_name(run, tmp_path, monkeypatch):
    config = {"sweep.runs": run, "sweep.grid.model.window": "2", "eval.position_windows": 0}
    sweep = ["sweep", "--workdir", str(tmp_path / "sweep"), "--index", "0"]
    monkeypatch.setattr("posemb.report.write.report", lambda *_, **__: None)
    assert main([*sweep, *flags(config)]) == 0
    assert main(sweep) == 0
    as_another_user(monkeypatch, tmp_path)
    assert main(sweep) == 2
    assert main([*sweep[:-2], "--status"]) == 0
    copy = shutil.copy(tmp_path / "sweep" / "sweep.json", tmp_path / "read.json")
    assert main([*sweep, "--config", str(copy)]) == 0
