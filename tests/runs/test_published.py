"""A checkpoint that transformers wrote, through every command that takes one."""

import json
import shutil

import numpy as np
import pytest
import tokenizers

import posemb
from posemb.cli.main import main
from posemb.data.tokenizers.base import ByteTokenizer
from posemb.data.tokenizers.loading import load_tokenizer
from posemb.data.tokenizers.subwords import JSON_FILE
from posemb.models.parameters import parameters
from posemb.runs.loading import open_model
from posemb.runs.results import RESULTS
from tests.helpers import METHOD, OPTION, SMALL, checked_job, close, flags, snapshot, softmax
from tests.pretrained.checkpoints import copy_of, edit_weights, expected
from tests.pretrained.round_trips import SETTINGS, checkpoint

TEXT = "the cat sat on the mat and then ran under a rug\n"


def with_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer.from_str(ByteTokenizer().to_json())
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def llama(tmp_path):
    return with_tokenizer(copy_of("llama", tmp_path / "llama"))


@pytest.fixture
def on_text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    config = {"data.eval_source": tmp_path / "text.txt", "eval.protocols": "nonoverlapping"}
    return config | {"eval.lengths": len(TEXT) - 1, "eval.targets": 0, "wandb.mode": "disabled"}


def loss_of(model, inputs):
    chances = softmax(np.float64(model(np.array([inputs]))[0]))
    return -np.log(chances[np.arange(len(inputs)), list(TEXT.encode())[1:]]).mean()


@pytest.mark.slow
def test_eval_makes_a_folder_that_later_commands_open(llama, on_text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["eval", "--model", str(llama), *flags(on_text)]) == 0
    workdir = tmp_path / "runs" / "llama"
    (row,), (model, _), wanted = RESULTS.read(workdir), posemb.load(workdir), expected("llama")
    close(model(wanted["tokens"]), wanted["logits"], 1e-4)
    ids = list(TEXT.encode())
    assert row["loss"] == pytest.approx(loss_of(model, ids[:-1]), abs=1e-5)
    assert (row["train_length"], row["start_token"], row["label"][:7]) == (16, "none", "llama #")
    (started,) = posemb.evaluate(workdir, on_text | {"eval.start_token": True})
    assert started["loss"] == pytest.approx(loss_of(model, [256, *ids[1:-1]]), abs=1e-5)
    assert (started["start_token"], len(RESULTS.read(workdir))) == ("every_window", 2)
    assert main(["report", str(workdir)]) == 0
    edit_weights(
        llama, lambda tensors: tensors.update({"model.norm.weight": -tensors["model.norm.weight"]})
    )
    before = snapshot(workdir)
    for model in (None, llama):
        with pytest.raises(posemb.UsageError, match="Choose another workdir"):
            posemb.evaluate(workdir, on_text, model=model)
    assert snapshot(workdir) == before


def test_mistakes_with_a_published_model_write_nothing(llama, run, on_text, tmp_path, capsys):
    new = ["--workdir", str(tmp_path / "new")]
    for words, message in [
        ([], "Give a run as --workdir"),
        (["--workdir", str(llama)], "config"),
        (["--model", str(run), *new], "is a run"),
        (["--model", str(llama), "--workdir", str(run)], "began from fresh weights"),
        (["--model", str(llama), *new, "--config.model.layers=1"], "was fixed when"),
        (["--model", str(llama), *new, f"--config.{METHOD}=kerple"], "position.gain"),
    ]:
        assert main(["eval", *words, *flags(on_text)]) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_generate_prints_what_recomputing_would_write(run, capsys):
    model, tokenizer = posemb.load(run, {"eval.mask": "sinks"})
    ids = np.pad(tokenizer.encode("the c"), (0, 12))
    for place in range(5, 17):
        ids[place] = model(ids[None])[0, place - 1].argmax()
    words = ["generate", "--workdir", str(run), "--prompt", "the c", "--max-new-tokens", "12"]
    assert main([*words, "--config.eval.mask=sinks"]) == 0
    assert capsys.readouterr().out == tokenizer.decode(ids[5:]) + "\n"
    for mistake in (
        ["--top-k", "3"],
        ["--seed", "1"],
        ["--config.eval.lengths=8"],
        ["--prompt", ""],
    ):
        assert main([*words, *mistake]) == 2


@pytest.mark.slow
def test_a_published_model_is_fine_tuned_and_exported_with_its_scaling(
    llama, tiny, tmp_path, capsys
):
    config = {key: value for key, value in tiny.items() if not key.startswith("model.")}
    config |= {"train.init_from": llama, "train.length": 32, METHOD: "yarn", OPTION + "factor": 2}
    posemb.train(config | {"train.learning_rate": 1e-7}, tmp_path / "child")
    child, tokenizer = posemb.load(tmp_path / "child")
    close(parameters(child), parameters(posemb.load(llama)[0]), 1e-5)
    words = ["export", "--workdir", str(tmp_path / "child"), "--out", str(tmp_path / "out")]
    assert main([*words, "--config.eval.mask=sinks"]) == 2
    assert main(words) == 0
    assert "a model of the llama family" in capsys.readouterr().err
    scaling = json.loads((tmp_path / "out" / "config.json").read_text())["rope_scaling"]
    assert (scaling["factor"], scaling["original_max_position_embeddings"]) == (2, 16)
    ids = tokenizer.encode(TEXT)[None]
    close(posemb.load(tmp_path / "out")[0](ids), child(ids), 1e-5)


@pytest.mark.slow
def test_gpt2_and_t5_write_what_transformers_does(capsys):
    for name, prompt, written in [
        (
            "distilbert/distilgpt2",
            "The capital of France is",
            " the capital of the French Republic. The capital of",
        ),
        (
            "google-t5/t5-small",
            "translate English to German: The house is wonderful.",
            "Das Haus ist wunderbar.",
        ),
    ]:
        assert (
            main(
                ["generate", "--model", f"hf:{name}", "--prompt", prompt, "--max-new-tokens", "10"]
            )
            == 0
        )
        assert capsys.readouterr().out == written + "\n"


@pytest.fixture
def chat(tmp_path):
    return checkpoint("chat_json", "llama", tmp_path / "chat")


def with_late_tokens(folder):
    """The embedding has 272 rows, so only the last two tokens lack one."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([*(f"<{n}>" for n in range(12)), "<pad>"])
    tokenizer.add_tokens(["zebra"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_a_token_past_the_embedding_matters_only_where_it_is_used(chat, on_text, tmp_path):
    (plain,) = posemb.evaluate(tmp_path / "plain", on_text, model=chat)
    (padded,) = posemb.evaluate(tmp_path / "padded", on_text, model=with_late_tokens(chat))
    assert padded["loss"] == plain["loss"]
    with pytest.raises(posemb.UsageError, match="'<pad>', whose id 272 is past the model's 272"):
        posemb.load(chat)[1].encode("a<pad>", special_tokens=True)
    (tmp_path / "text.txt").write_text("a zebra " + TEXT)
    with pytest.raises(posemb.UsageError, match="'zebra', whose id 273"):
        posemb.evaluate(tmp_path / "padded", on_text)


@pytest.mark.slow
def test_a_fine_tuned_model_keeps_what_its_parent_said(chat, tiny, tmp_path):
    def exported(name, *words):
        assert main(["export", *map(str, words), "--out", str(tmp_path / name)]) == 0
        return [json.loads((tmp_path / name / f).read_text()) for f in (*SETTINGS, JSON_FILE)]

    wanted = exported("before", "--model", with_late_tokens(chat))
    config = {key: value for key, value in tiny.items() if not key.startswith("model.")}
    posemb.train(config | {"train.init_from": chat, "train.length": 16}, tmp_path / "child")
    shutil.rmtree(chat)
    assert exported("after", "--workdir", tmp_path / "child") == wanted
    assert open_model(tmp_path / "child").end_tokens == (257, 259)
    assert not load_tokenizer(str(tmp_path / "child" / "tokenizer")).metadata.generation
    # A child that the first release made has no such record, and still gets its start token.
    path = tmp_path / "child" / "tokenizer" / "spec.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"metadata": {}}))
    assert exported("older", "--workdir", tmp_path / "child")[-1] == wanted[-1]


@pytest.mark.slow
def test_the_export_of_a_model_of_answers_names_the_token_that_ends_one(tmp_path):
    config = SMALL | {"data.source": "task:copy", "train.steps": 1, "wandb.mode": "disabled"}
    checked_job(config, tmp_path / "run", None).validation_loss()
    assert main(["export", "--workdir", str(tmp_path / "run"), "--out", str(tmp_path / "out")]) == 0
    written = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (written["bos_token_id"], written["eos_token_id"]) == (258, 257)


def test_a_prompt_that_is_not_utf_8_is_refused(chat):
    assert main(["generate", "--model", str(chat), "--prompt", "caf\udce9"]) == 2
