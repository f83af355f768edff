"""What a checkpoint may misstate or lack: its length, objective, tokenizer and test text."""

import json
import shutil

import pytest
import tokenizers

import posemb
from posemb.cli.main import main
from posemb.data.tokenizers.base import ByteTokenizer
from posemb.experiment.evaluate import check_evaluation
from posemb.experiment.request import Request
from posemb.runs.folder import RunFolder
from tests.helpers import METHOD, OPTION, snapshot
from tests.pretrained.checkpoints import copy_of
from tests.pretrained.round_trips import TOKENIZERS


def model(case, folder, sentinels=0, **edits):
    tokenizer = tokenizers.Tokenizer.from_str(ByteTokenizer().to_json())
    tokenizer.add_special_tokens(["</s>", *(f"<extra_id_{n}>" for n in range(sentinels))])
    tokenizer.save(str(copy_of(case, folder, **edits) / "tokenizer.json"))
    return folder


@pytest.fixture
def quick(corpus):
    sizes = {"eval.lengths": (32,), "eval.targets": 16}
    return sizes | {"data.eval_source": str(corpus), "wandb.mode": "disabled"}


def corpus_of(quick):
    return {"data.source": quick["data.eval_source"]}


@pytest.fixture
def planned(tmp_path):
    """The plan of an evaluation, which is made before any weight is read."""
    return lambda model, keys: check_evaluation(RunFolder(tmp_path / "new"), keys, model)[1]


def test_a_corrected_length_scores_as_a_stated_one_and_stays_with_its_folder(quick, tmp_path):
    true = model("llama", tmp_path / "true")
    overstated = model("llama", tmp_path / "overstated", max_position_embeddings=24)
    keys = quick | {METHOD: "yarn", "eval.controls": False}
    (wanted,) = posemb.evaluate(tmp_path / "a", keys, model=true)
    (stated,) = posemb.evaluate(tmp_path / "b", keys, model=overstated)
    (fixed,) = posemb.evaluate(tmp_path / "c", keys | {"train.length": 16}, model=overstated)
    assert fixed["loss"] == wanted["loss"] != stated["loss"]
    assert fixed["label"] != stated["label"]
    assert posemb.evaluate(tmp_path / "c", keys) == [fixed]
    before = snapshot(tmp_path / "c")
    for changes, spec in (({}, overstated), ({"train.length": 24}, None)):
        with pytest.raises(posemb.UsageError, match=r"train\.length"):
            posemb.evaluate(tmp_path / "c", keys | changes, model=spec)
    assert snapshot(tmp_path / "c") == before
    tuning = Request.of(
        {"train.init_from": tmp_path / "c", METHOD: "yarn"} | corpus_of(quick), {}, None
    )
    assert tuning.experiment.settings.flat[OPTION + "original_length"] == 16


def test_the_text_must_be_named_unless_none_is_read(planned, tmp_path):
    llama = model("llama", tmp_path / "llama")
    with pytest.raises(posemb.UsageError, match=r"data\.eval_source"):
        planned(llama, {})
    assert planned(llama, {"eval.protocols": "passkey", "eval.lengths": (512,)}).protocols


@pytest.mark.parametrize(("protocol", "windows"), [("fixed_targets", 32), ("nonoverlapping", 8)])
def test_a_long_model_gets_enough_windows_for_an_interval(protocol, windows, planned, tmp_path):
    (tmp_path / "book.txt").write_text(" ".join(map(str, range(60_000))))
    llama = model("llama", tmp_path / "llama", max_position_embeddings=8192)
    plan = planned(llama, {"data.eval_source": tmp_path / "book.txt", "eval.protocols": protocol})
    assert len(plan.protocols[protocol].series.at(32768)) == windows


def test_t5_is_scored_and_tuned_on_its_own_objective(quick, planned, tmp_path):
    t5 = model("t5", tmp_path / "t5", sentinels=4, n_positions=32)
    assert planned(t5, quick).setup.objective.name == "span_corruption"
    assert planned(t5, quick | {"data.mask_rate": 0.2}).setup.objective.mask_rate == 0.2
    other = {"data.objective": "continuation"}
    for keys, objective in [
        ({}, "span_corruption"),
        (other, "continuation"),
        ({"data.source": "pairs.tsv"}, "pairs"),
    ]:
        tuning = Request.of({"train.init_from": t5} | corpus_of(quick) | keys, {}, None).experiment
        assert (tuning.objective.name, tuning.objective.length) == (objective, 32)


def test_a_folder_keeps_the_objective_that_it_records(quick, monkeypatch, tmp_path):
    t5, folder = model("t5", tmp_path / "t5", sentinels=4, n_positions=32), tmp_path / "results"
    keys = quick | {"eval.protocols": "source_length"}
    with monkeypatch.context() as patch:
        patch.setattr("posemb.pretrained.Checkpoint.objective", "continuation")
        rows = posemb.evaluate(folder, keys, model=t5)
    assert posemb.evaluate(folder, keys) == rows
    with pytest.raises(posemb.UsageError, match=r"data\.objective"):
        posemb.evaluate(folder, keys, model=t5)


@pytest.mark.parametrize(("case", "sentinels"), [("t5", 0), ("t5_gated", 4)])
def test_an_objective_that_cannot_be_told_must_be_named(case, sentinels, quick, planned, tmp_path):
    t5 = model(case, tmp_path / "t5", sentinels, n_positions=32)
    with pytest.raises(posemb.UsageError, match=r"data\.objective"):
        planned(t5, quick)
    assert planned(t5, quick | {"data.objective": "continuation"}).protocols


def test_a_t5_without_sentinels_generates(tmp_path):
    words = ["--model", str(model("t5", tmp_path)), "--prompt", "the cat", "--max-new-tokens", "2"]
    assert main(["generate", *words]) == 0


def test_a_checkpoint_without_a_tokenizer_takes_the_one_named(quick, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    whole, bare = model("llama", tmp_path / "whole"), copy_of("llama", tmp_path / "bare")
    keys, named = quick | {"eval.controls": False}, {"data.tokenizer": "./whole"}
    other = {"data.tokenizer": TOKENIZERS / "chat_json"}
    (wanted,) = posemb.evaluate("a", keys | named, model=whole)
    (row,) = posemb.evaluate("b", keys | named, model=bare)
    assert row["loss"] == wanted["loss"]
    assert posemb.load(bare, named)[1].digest == posemb.load(whole)[1].digest
    tuning = Request.of({"train.init_from": bare} | named | corpus_of(quick), {}, None)
    assert tuning.parent.tokenizer.digest == posemb.load(whole)[1].digest
    for folder, changes, spec in (("c", {}, bare), ("c", other, whole), ("b", other, None)):
        with pytest.raises(posemb.UsageError, match=r"data\.tokenizer"):
            posemb.evaluate(folder, keys | changes, model=spec)
    shutil.rmtree(whole)
    assert posemb.evaluate("b", keys) == [row]


def test_a_t5_starts_from_its_own_token_under_a_named_tokenizer(quick, planned, tmp_path):
    named = model("llama", tmp_path / "other") / "tokenizer.json"
    t5 = copy_of("t5", tmp_path / "t5")
    plan = planned(t5, quick | {"data.tokenizer": named, "data.objective": "continuation"})
    start = json.loads((t5 / "config.json").read_text())["decoder_start_token_id"]
    assert plan.setup.objective.start == start
