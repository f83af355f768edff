import json
import shutil

import jax
import numpy as np
import pytest

import posemb
from posemb import UsageError
from posemb.cli.main import main
from posemb.runs.results import RESULTS
from posemb.search import fitness
from posemb.search.longrope import search, starting_points
from tests.helpers import METHOD, OPTION, close, make, tokens, write_corpus
from tests.pretrained.round_trips import checkpoint

SMALL = {"windows": 3, "population": 8, "rounds": 2}
WRAPPED = {METHOD: "logn", OPTION + "inner": "longrope"}
VALIDATION = {"eval.split": "validation", "eval.protocols": "nonoverlapping", "eval.targets": 96}
VALIDATION |= {"eval.lengths": (32,), "eval.position_windows": 0}


@pytest.fixture
def published(tmp_path):
    """Its weights are random and large, so that the factors matter."""
    return checkpoint("chat_json", "llama", tmp_path / "llama")


@pytest.fixture
def scored(monkeypatch):
    """Puts a formula in the model's place, and lists the factors that it is asked for."""
    asked = []

    def loss(self, factors):
        asked.append(factors)
        return float(np.abs(np.array(factors) - 2).sum())

    monkeypatch.setattr(fitness.Fitness, "__call__", loss)
    return asked


def test_the_starting_points_are_the_other_extensions():
    """At Llama 2's pair 38, YaRN's code keeps 0.350962 of the frequency, by a ramp of 9/13."""
    options = {"base": 1e4, "rotary_percentage": 1.0, "original_length": 4096}
    points = starting_points(make("rope", head_width=128).dims, options, 16.0)
    assert {name: (one[0], one[38], one[-1]) for name, one in points.items()} == {
        "linear": (1600, 1600, 1600),
        "ntk": (100, round(100 * 16 ** (38 / 63)), 1600),
        "yarn": (100, round(100 / 0.350962), 1600),
        "yarn's ramp": (100, round(100 + 1500 * 9 / 13), 1600),
    }


@pytest.mark.parametrize("wrapper", [{}, pytest.param(WRAPPED, marks=pytest.mark.slow)])
def test_one_program_finds_factors_whose_loss_evaluation_repeats(
    published, corpus, tmp_path, monkeypatch, wrapper
):
    data = {"data.source": str(corpus), "eval.start_token": bool(wrapper)}
    compiled, losses, call = [], [], fitness.Fitness.__call__

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(len(losses))

    def watched(self, factors):
        compiled[:] = compiled if losses else []
        losses.append(call(self, factors))
        return losses[-1]

    monkeypatch.setattr(fitness.Fitness, "__call__", watched)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        found = search(published, tmp_path / "out", 32, data | wrapper, **SMALL)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert compiled == [0]
    assert len(set(losses)) == 16
    *starts, best = found.losses.values()
    assert starts[:3] == losses[:3]
    assert best == min(losses) <= min(starts)
    asked = found.config | data | VALIDATION | {"wandb.mode": "disabled", "eval.controls": False}
    (row,) = posemb.evaluate(tmp_path / "results", asked, model=published)
    assert row["loss"] == pytest.approx(best, abs=1e-5)


def test_the_command_writes_what_eval_and_export_take(run, tmp_path, capsys):
    result, sizes = tmp_path / "out" / "longrope.json", [f"--{k}={v}" for k, v in SMALL.items()]
    assert (
        main(["search", f"--workdir={run}", "--length=32", f"--out={result.parent}", *sizes]) == 0
    )
    said = capsys.readouterr()
    assert "candidate 16/16  best loss" in said.err
    assert "searched" in said.out
    config = json.loads(result.read_text())
    assert main(["eval", f"--workdir={run}", f"--config={result}"]) == 0
    assert RESULTS.read(run)[-1]["variant"].startswith("longrope factor=4.0")
    exported = tmp_path / "exported"
    assert main(["export", f"--workdir={run}", f"--config={result}", f"--out={exported}"]) == 0
    scaling = json.loads((exported / "config.json").read_text())["rope_scaling"]
    assert (scaling["factor"], scaling["long_factor"]) == (4, config[OPTION + "long_factor"])
    close(posemb.load(exported)[0](tokens(1, 32)), posemb.load(run, config)[0](tokens(1, 32)))


def test_a_killed_search_goes_on_to_the_same_result(run, tmp_path, scored, monkeypatch):
    whole = search(run, tmp_path / "whole", 32, **SMALL)
    unbroken, loss = scored[:], fitness.Fitness.__call__

    def copying(self, factors):
        """What `kill -9` would leave, during the eleventh candidate."""
        if len(scored) == 10:
            shutil.copytree(tmp_path / "going", tmp_path / "killed")
        return loss(self, factors)

    scored.clear()
    monkeypatch.setattr("posemb.search.longrope.SAVE_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(fitness.Fitness, "__call__", copying)
        search(run, tmp_path / "going", 32, **SMALL)
    scored.clear()
    assert search(run, tmp_path / "killed", 32, **SMALL) == whole
    assert scored == unbroken[10:]
    search(run, tmp_path / "killed", 32, **SMALL | {"rounds": 3})
    assert len(scored) == 6 + 4
    for length, options in ((24, SMALL), (32, SMALL | {"windows": 2})):
        with pytest.raises(UsageError, match="another model, text or length"):
            search(run, tmp_path / "killed", length, **options)


def test_the_test_text_is_never_searched(run, published, corpus, tmp_path, scored):
    def searching(model, **data):
        overrides = {f"data.{key}": str(path) for key, path in data.items()}
        return search(model, tmp_path / "out", 32, overrides, **SMALL)

    other, refused = write_corpus(tmp_path / "other", 2, seed=1), []
    for path in corpus.iterdir():
        try:
            searching(run, validation_source=path)
        except UsageError as error:
            refused.append("test split" if "test split" in str(error) else str(error)[-27:])
    # Four documents were trained on, one is for the test, and the last is for validation.
    assert sorted(refused) == ["test split", *["training text. Take it out."] * 4]
    with pytest.raises(UsageError, match=r"overlaps data\.eval_source"):
        searching(published, validation_source=other, eval_source=other / "1.txt")
    with pytest.raises(UsageError, match="has no validation text"):
        searching(published, eval_source=other)


@pytest.mark.parametrize(
    ("length", "overrides", "options", "message"),
    [
        (8, {}, {}, "past the model's own, 8"),
        (4096, {}, {}, "No validation document is long enough"),
        (32, {METHOD: "yarn"}, {}, "The search is for longrope"),
        (32, {OPTION + "factor": 2}, {}, "The search sets"),
        (32, {"eval.split": "test"}, {}, "has no effect"),
        (32, {"eval.start_token": True}, {}, "has no start token"),
        (32, {}, {"population": 10}, "multiple of 4"),
        (32, {}, {"windows": 0}, "above 0"),
    ],
)
def test_a_bad_request_leaves_no_folder(run, tmp_path, length, overrides, options, message):
    with pytest.raises(UsageError, match=message):
        search(run, tmp_path / "out", length, overrides, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("method", "key"), [("alibi", f"{METHOD} is alibi"), ("interleave", OPTION + "inner")]
)
def test_the_search_never_replaces_the_trained_method_unasked(tiny, tmp_path, method, key):
    brief = {METHOD: method, "model.layers": 2, "train.steps": 1, "eval.lengths": 8}
    posemb.train(tiny | brief, tmp_path / "run")
    with pytest.raises(UsageError, match=key):
        search(tmp_path / "run", tmp_path / "out", 32)
    assert not (tmp_path / "out").exists()
