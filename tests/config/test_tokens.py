"""Every command gives a model the start token and special tokens that its own tokenizer does."""

import json

import numpy as np
import pytest
import tokenizers

import posemb
from posemb.cli.main import main
from posemb.config.resolve import resolve
from posemb.data.tokenizers.loading import load_tokenizer
from posemb.experiment.request import Request
from posemb.runs.results import RESULTS
from tests.helpers import checked_job, softmax
from tests.pretrained.round_trips import TOKENIZERS, checkpoint

TEXT = "the cat</s>sat on a mat"


@pytest.fixture
def llama(tmp_path):
    """Its tokenizer has 256 bytes, then <s>, which its template adds, and </s>."""
    return checkpoint("chat_json", "llama", tmp_path / "llama")


@pytest.fixture
def on_text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    config = {"data.eval_source": tmp_path / "text.txt", "eval.protocols": "nonoverlapping"}
    return config | {"eval.lengths": 16, "eval.targets": 16, "wandb.mode": "disabled"}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, (False, None)),
        ({"data.source": "task:copy"}, (True, None)),
        ({"data.source": "task:copy", "data.start_token": False}, (False, None)),
        ({"data.source": "task:copy", "model.architecture": "encoder_decoder"}, (False, None)),
        ({"data.tokenizer": str(TOKENIZERS / "chat_json")}, (False, True)),
    ],
)
def test_the_defaults_of_a_new_model(config, expected):
    data = resolve(config).settings.data
    assert (data.start_token, data.special_tokens) == expected


def test_bytes_have_no_special_tokens_to_read():
    with pytest.raises(posemb.UsageError, match=r"data\.special_tokens"):
        resolve({"data.special_tokens": True})


def test_a_published_model_is_scored_on_its_tokenizers_ids_and_other_ways_add_rows(
    llama, on_text, tmp_path
):
    (row,) = posemb.evaluate(tmp_path / "out", on_text, model=llama)
    theirs = tokenizers.Tokenizer.from_file(str(llama / "tokenizer.json"))
    start, _, *targets = theirs.encode(TEXT).ids[:18]
    assert (start, targets[6]) == (256, 257)
    chances = softmax(np.float64(posemb.load(llama)[0](np.array([[start, *targets[:-1]]]))[0]))
    assert row["loss"] == pytest.approx(-np.log(chances[range(16), targets]).mean(), abs=1e-5)
    for key in ("eval.start_token", "data.special_tokens"):
        posemb.evaluate(tmp_path / "out", on_text | {key: False})
    default, unopened, as_text = rows = RESULTS.read(tmp_path / "out")
    assert len({row["loss"] for row in rows}) == 3
    assert (default["variant"], unopened["variant"]) == (
        "eval_source=text.txt start_token",
        "eval_source=text.txt",
    )
    assert default["targets"] == unopened["targets"] != as_text["targets"]


def test_a_fine_tuned_model_follows_its_parent_unless_told_otherwise(llama):
    def decided(**changes):
        config = posemb.default_config()
        config.train.init_from = str(llama)
        config.data.source = "builtin"
        data = Request.of(config, changes, None).experiment.settings.data
        return data.start_token, data.special_tokens

    assert decided() == (True, True)
    assert decided(**{"data.start_token": False, "data.special_tokens": False}) == (False, False)
    edit(llama / "tokenizer.json", post_processor=None)
    edit(llama / "tokenizer_config.json", split_special_tokens=True)
    assert decided() == (False, False)


@pytest.mark.parametrize(
    ("template", "start_ids", "start"),
    [("<|turn|> $A", (258,), 258), ("<|turn|> $A </s>", (258,), 258), ("$A <s>", (), 256)],
)
def test_the_template_decides_over_names_and_spellings(template, start_ids, start, llama):
    made = tokenizers.Tokenizer.from_file(str(llama / "tokenizer.json"))
    named = [(name, made.token_to_id(name)) for name in template.split() if name != "$A"]
    made.post_processor = tokenizers.processors.TemplateProcessing(template, None, named)
    made.save(str(llama / "tokenizer.json"))
    tokenizer = load_tokenizer(str(llama))
    assert (tokenizer.start_ids, tokenizer.specials.start) == (start_ids, start)


def test_a_template_of_two_tokens_is_refused(llama):
    made = tokenizers.Tokenizer.from_file(str(llama / "tokenizer.json"))
    made.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> <s> $A", None, [("<s>", 256)]
    )
    made.save(str(llama / "tokenizer.json"))
    with pytest.raises(posemb.UsageError, match=r"tokenizer\.json"):
        posemb.load(llama)


def test_a_start_token_that_a_published_model_lacks_is_refused(llama, on_text, tmp_path):
    (llama / "special_tokens_map.json").unlink()
    edit(llama / "tokenizer.json", post_processor=None, added_tokens=[])
    with pytest.raises(posemb.UsageError, match=r"data\.start_token"):
        posemb.evaluate(tmp_path / "out", on_text | {"data.start_token": True}, model=llama)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["a</s>"], [256, 97, 257]),
        (["<s>a"], [256, 97]),
        (["a</s>", "--no-special-tokens"], [256, *b"a</s>"]),
        (["a", "--config.eval.start_token=false"], [97]),
    ],
)
def test_a_prompt_is_read_as_the_model_reads_text(words, expected, llama, monkeypatch):
    prompts = []
    monkeypatch.setattr(
        "posemb.cli.writing.stream", lambda model, ids, *a, **k: prompts.extend(ids) or iter([[[]]])
    )
    assert main(["generate", "--model", str(llama), "--prompt", *words]) == 0
    np.testing.assert_array_equal(prompts, [expected])


def test_a_function_gets_what_its_tokenizer_says(llama, on_text):
    seen = []

    def uniform(tokens):
        seen.append(tokens[0].tolist())
        return np.zeros((*tokens.shape, 272))

    del on_text["wandb.mode"]
    posemb.evaluate_model(uniform, str(llama), on_text | {"train.length": 16})
    assert seen[1][:8] == [256, *b"he cat", 257]  # the first went to the check that it is causal


def test_a_run_with_a_start_token_is_scored_alike_by_a_metric_by_hand_and_once_exported(
    tiny, tmp_path, on_text
):
    (tmp_path / "again.py").write_text(
        "import posemb\n"
        "class First(posemb.Evaluator):\n"
        "    def metrics(self, model, examples, scores):\n"
        "        return {'first': (examples.batch(0, len(examples)).tokens[:, 0], 1)}\n"
    )
    config = tiny | {"data.start_token": True, "model.preset": "llama2-tiny", "train.steps": 1}
    checked_job(config, tmp_path / "run", None).validation_loss()
    overrides = on_text | {
        "eval.protocols": f"{tmp_path}/again.py:First",
        "eval.position_windows": 0,
    }
    (row,) = posemb.evaluate(tmp_path / "run", overrides)
    assert row["metric_value"] == 256
    model, tokenizer = posemb.load(tmp_path / "run")
    assert tokenizer.start_ids == (256,)
    del overrides["wandb.mode"]
    (by_hand,) = posemb.evaluate_model(model, tokenizer, overrides | {"train.length": 8})
    assert main(["export", "--workdir", str(tmp_path / "run"), "--out", str(tmp_path / "out")]) == 0
    (exported,) = posemb.evaluate(tmp_path / "results", overrides, model=tmp_path / "out")
    assert [by_hand["loss"], exported["loss"]] == pytest.approx([row["loss"]] * 2, abs=1e-5)
