import json
import shutil

import pytest

import posemb
from posemb.config.resolve import resolve
from posemb.experiment.request import Request
from posemb.models.parameters import parameters
from posemb.runs.folder import RunFolder
from posemb.runs.results import DOCUMENTS
from tests.helpers import METHOD, OPTION, close, snapshot, write_corpus


@pytest.fixture
def child(run, tiny):
    own = {key: value for key, value in tiny.items() if not key.startswith("model.")}
    return own | {"train.init_from": str(run), "train.length": 32, "train.steps": 2}


@pytest.mark.slow
def test_a_child_starts_from_its_parent_records_it_and_outlives_it(run, child, tmp_path):
    workdir, before = tmp_path / "child", snapshot(run)
    config = child | {METHOD: "yarn", OPTION + "factor": 4, "train.learning_rate": 1e-7}
    rows = posemb.train(config, workdir)
    assert snapshot(run) == before
    close(*(parameters(posemb.load(folder)[0]) for folder in (workdir, run)), 1e-6)
    saved = RunFolder(workdir).settings().flat
    assert (saved["model.width"], saved[OPTION + "original_length"], saved["train.length"]) == (
        16,
        8,
        32,
    )
    parent = json.loads((workdir / "provenance.json").read_text())["parent"]
    assert (parent["name"], parent["revision"][:7]) == (str(run), "step 12")
    assert "fine-tuned" in rows[0]["label"]
    shutil.move(run, tmp_path / "moved")
    for same in (config, saved, config | {"train.init_from": tmp_path / "moved"}):
        assert posemb.train(same, workdir) == rows
    with pytest.raises(posemb.UsageError, match=r"began from rope #.*not from fresh weights"):
        posemb.train(saved | {"train.init_from": None}, workdir)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({METHOD: "kerple"}, "decoder.position.gain is not in the checkpoint"),
        ({"model.heads": 4}, "model.heads is 2 in train.init_from"),
        ({"data.tokenizer": "bpe"}, "data.tokenizer is 'bytes' in train.init_from"),
        ({"train.steps": 0}, "use `posemb eval`"),
    ],
)
def test_what_does_not_fit_the_parent_is_refused_by_name(child, tmp_path, change, message):
    with pytest.raises(posemb.UsageError, match=message):
        posemb.train(child | change, tmp_path / "child")
    assert not (tmp_path / "child").exists()


def test_a_wider_test_split_leaves_out_what_the_parent_was_trained_on(run, child, tmp_path):
    posemb.train(child | {"data.test_documents": 4}, tmp_path / "child")
    scored = [{row["document"] for row in DOCUMENTS.read(f)} for f in (run, tmp_path / "child")]
    assert scored[0] == scored[1]


def test_a_default_config_leaves_to_the_parent_only_what_was_not_assigned(run, tmp_path):
    config = posemb.default_config()
    config.train.init_from = str(run)
    folder = RunFolder(tmp_path / "child")
    assert Request.of(config, None, folder).experiment.settings.model.width == 16
    config.model.width = 128  # its default
    with pytest.raises(posemb.UsageError, match=r"model\.width is 16"):
        Request.of(config, None, folder)


def test_a_preset_lies_beneath_assigned_keys_and_overrides():
    config = posemb.default_config()
    config.model.preset = "llama2-tiny"
    config.model.norm = "layer"  # its default, and not Llama's
    experiment = resolve(config, {"model.width": 64, METHOD: "alibi"})
    model = experiment.settings.model
    assert (model.norm, model.activation, model.feed_forward_width) == ("layer", "swiglu", 172)
    assert resolve(experiment.settings.flat).settings == experiment.settings
    for given in (({METHOD: "logn"}, {}), ({}, {METHOD: "logn"})):
        wrapped = resolve({"model.preset": "mixtral-tiny"} | given[0], given[1])
        assert wrapped.settings.flat[OPTION + "inner_options.base"] == 1e6


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {METHOD: "nope"},
        {"model.seq_len_interpolation_factor": 4},
        {METHOD: "pose", "train.length": 8},
    ],
    ids=["dropping rope", "interpolation", "pose"],
)
def test_fine_tuning_to_a_longer_context_improves_on_the_parent(run, child, tmp_path, change):
    before = posemb.evaluate(run)[-1]
    brief = {"train.steps": 20, "train.learning_rate": 3e-3}
    after = posemb.train(child | change | brief, tmp_path / "child")[-1]
    assert after["targets"] == before["targets"]
    assert after["loss"] < before["loss"] - 0.1


@pytest.mark.slow
def test_a_child_is_not_evaluated_on_what_its_parent_was_trained_on(run, child, corpus, tmp_path):
    config = child | {"data.source": str(write_corpus(tmp_path / "other", seed=1))}
    leak = {"data.eval_source": str(corpus)}
    with pytest.raises(posemb.UsageError, match="is also training text"):
        posemb.train(config | leak, tmp_path / "child")
    posemb.train(config, tmp_path / "child")
    shutil.rmtree(run)
    posemb.train(config, tmp_path / "child")  # resuming keeps the record
    with pytest.raises(posemb.UsageError, match="is also training text"):
        posemb.evaluate(tmp_path / "child", leak)


def test_a_parent_alone_gives_its_data_and_a_tenth_of_its_rate(run, tiny, tmp_path):
    brief = {key: value for key, value in tiny.items() if key.startswith(("eval.", "wandb."))}
    brief |= {"train.init_from": run, "train.steps": 1, "train.validation_targets": 64}
    posemb.train(brief, tmp_path / "child")
    parent, child = (json.loads((f / "config.json").read_text()) for f in (run, tmp_path / "child"))
    assert child["data"] == parent["data"]
    assert (parent["train"]["learning_rate"], child["train"]["learning_rate"]) == (3e-3, 3e-4)
