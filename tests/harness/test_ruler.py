"""RULER, against lm-evaluation-harness run on transformers' model and tokenizer."""

import hashlib
import json
import random
import re

import numpy as np
import pytest

import posemb
from posemb import UsageError
from posemb.data.cache import Cache
from posemb.data.tokenizers.loading import load_tokenizer
from posemb.evaluation.evaluators.ruler import Ruler
from posemb.evaluation.prompting import Prompting
from posemb.evaluation.ruler_tasks import SYNTHETIC, questions
from posemb.evaluation.ruler_tasks import TASKS as ALL_TASKS
from posemb.experiment.evaluate import check_evaluation
from posemb.runs.folder import RunFolder
from posemb.runs.results import EVALUATOR_METRICS, RESULTS
from tests.harness.cases import TEXT, checkpoint

pytestmark = pytest.mark.slow
TASKS = "eval.protocol_options.ruler.tasks"
MEAN = "mean_of_2_tasks"
RULER = {"eval.protocols": "ruler", "wandb.mode": "disabled"}


@pytest.fixture
def made(retriever, tmp_path):
    tokenizer = load_tokenizer(retriever)

    def make(name, length, examples=1):
        cache = Cache(tmp_path)
        return questions(name, length, examples, lambda text: len(tokenizer.encode(text)), cache)

    return make


@pytest.mark.parametrize("name", SYNTHETIC)
def test_the_questions_are_the_harness_own_whatever_came_before(name, expected, made):
    made(name, 1100)
    state, found = random.getstate(), made(name, 1024, 3)
    assert random.getstate() == state
    digest = hashlib.sha256("".join(one.prompt for one in found).encode()).hexdigest()
    assert digest == expected["ruler"]["prompts"][name]
    assert [(one.score(one.answer), one.score("")) for one in found] == [(1, 0)] * 3


def test_a_published_model_writes_and_scores_as_in_the_harness(
    retriever, expected, tmp_path, monkeypatch, optimised
):
    names, texts, write = ("niah_single_1", "ruler_fwe"), [], Prompting.write

    def keeping(*arguments):
        texts.append(write(*arguments))
        return texts[-1]

    monkeypatch.setattr(Prompting, "write", keeping)
    sizes = {"eval.lengths": (400,), "eval.examples": 4, "eval.memory_mib": 1024}
    sizes["eval.protocol_options.ruler.fit_length"] = False
    posemb.evaluate(tmp_path, RULER | sizes | {TASKS: names}, model=retriever)
    assert texts == [[one["text"] for one in expected["ruler"][name]] for name in names]
    scores = {name: [one["score"] for one in expected["ruler"][name]] for name in names}
    scores[MEAN] = [*scores[names[0]], *scores[names[1]]]
    assert 0 < np.mean(scores[MEAN]) < 1
    units = [unit for unit in EVALUATOR_METRICS.read(tmp_path) if unit["count"]]
    assert {n: [u["total"] for u in units if u["metric"] == n] for n in scores} == scores
    assert {unit["better"] for unit in units} == {"higher"}
    (row,) = RESULTS.read(tmp_path)
    assert (row["protocol"], row["length"], row["metric"]) == ("ruler", 400, MEAN)
    assert row["metric_value"] == pytest.approx(np.mean(scores[MEAN]))


def test_prompts_and_answers_fit_the_length_and_nearly_fill_it(retriever, tmp_path):
    def width(**options):
        asked = RULER | {TASKS: "ruler_fwe", "eval.lengths": (512,), "eval.examples": 8}
        asked |= {f"eval.protocol_options.ruler.{name}": value for name, value in options.items()}
        _, plan = check_evaluation(RunFolder(tmp_path), asked, retriever)
        return plan.protocols["ruler"].series.at(512).widths.tokens

    assert 0.9 * 512 < width() <= 512 < width(fit_length=False)


def test_only_the_mean_of_all_tasks_is_called_ruler():
    assert (Ruler(ALL_TASKS).rates[0], Ruler().rates[0]) == ("ruler", "mean_of_6_tasks")


def test_a_length_past_a_table_gets_a_status(tmp_path):
    asked = RULER | {TASKS: "niah_single_1", "eval.lengths": (1024,), "eval.examples": 2}
    (row,) = posemb.evaluate(tmp_path / "results", asked, model=checkpoint("gpt2", tmp_path / "m"))
    assert (row["status"], row["metric_value"]) == ("unsupported", None)


@pytest.mark.parametrize("name", SYNTHETIC)
def test_a_length_that_would_hang_a_generator_or_lose_the_answer_is_refused(name, made):
    longest = {"niah_multikey_3": 280, "ruler_vt": 800, "ruler_cwe": 400}.get(name, 200)
    for length in (16, longest):
        with pytest.raises(UsageError, match=f"{name} does not fit in {length} tokens"):
            made(name, length)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({TASKS: "ruler_vt"}, "worked example does not fit"),
        ({TASKS: "niah_single"}, "Did you mean 'niah_single_"),
        ({"eval.examples": 501}, "has 500 examples"),
    ],
)
def test_a_bad_request_is_refused(run, overrides, message):
    with pytest.raises(UsageError, match=message):
        posemb.evaluate(run, RULER | {"eval.lengths": (4096,)} | overrides)


def test_the_essays_say_what_to_fetch(made, empty_caches):
    with pytest.raises(UsageError, match=r"(?s)downloader punkt_tab.*paul_graham_essays"):
        made("niah_single_2", 4096)


def test_squad_says_what_to_fetch_and_is_then_read_from_there(made, tmp_path):
    with pytest.raises(UsageError, match=r"curl .* https://.*dev-v2\.0\.json") as refusal:
        made("ruler_qa_squad", 400)
    path = tmp_path / "ruler" / "dev-v2.0.json"
    assert re.search("-o '(.*)'", str(refusal.value))[1] == str(path)
    asked = {"question": "When?", "is_impossible": False, "answers": [{"text": "seven"}]}
    paragraphs = [{"context": f"{TEXT} ({n})", "qas": [asked]} for n in range(30)]
    path.parent.mkdir()
    path.write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    (question,) = made("ruler_qa_squad", 400)
    assert question.prompt.endswith("Question: When? Answer:")
    assert (question.score("At Seven."), question.score("At six.")) == (1, 0)
