import math
import shutil

import numpy as np
import pytest

import posemb
from posemb.cli.main import main
from posemb.data.documents import INDEX, Documents
from posemb.data.tokenizers.base import ByteTokenizer
from posemb.data.tokenizers.loading import load_tokenizer
from posemb.evaluation.evaluators.longppl import LongPPL, inside, openings, spans_of
from posemb.evaluation.scoring import Scorer
from posemb.evaluation.windows import Text
from posemb.runs.results import DOCUMENTS
from tests.evaluation.authors import AUTHORS, ON_STORIES, model_named
from tests.helpers import flags
from tests.pretrained.checkpoints import FIXTURES, edit_weights

LENIENT = {"short_context": 24, "block": 16, "min_gain": 0.05, "max_loss": 6.5}


def asking(evaluator, lengths, **options):
    options = {"evaluator": str(evaluator), "evaluator_length": 1000} | options
    named = {f"eval.protocol_options.longppl.{name}": value for name, value in options.items()}
    return named | {"eval.protocols": "longppl", "eval.lengths": lengths, "eval.examples": 2}


def uniform(tokens):
    return np.zeros((*tokens.shape, 256))


@pytest.fixture
def judged(tmp_path):
    """Scores a uniform guess at bytes, with a cache of its own and the tiny Llama as evaluator."""

    def rows(changes=None, **options):
        options = {"evaluator": llama, "lengths": 200} | LENIENT | options
        settings = {"data.eval_source": ON_STORIES["data.eval_source"], "train.length": 16}
        settings |= {"data.cache_dir": tmp_path / "cache", "eval.position_windows": 0}
        return posemb.evaluate_model(
            uniform, "bytes", settings | asking(**options) | (changes or {})
        )

    llama = model_named("llama", tmp_path)
    return rows


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=[pytest.mark.slow] * ("/" in c["tested"])) for c in AUTHORS["longppl"]],
    ids=lambda case: f"{case['tested']} by {case['evaluator']}",
)
def test_key_tokens_and_longppl_equal_those_of_the_authors_code(case, tmp_path):
    tested, evaluator = (model_named(case[role], tmp_path) for role in ("tested", "evaluator"))
    changes = ON_STORIES | asking(evaluator, tuple(map(int, case["expected"])), **case["options"])
    changes |= {"eval.start_token": False, "eval.protocol_options.longppl.open_blocks": False}
    rows = posemb.evaluate(tmp_path / "run", changes, model=tested)
    units = DOCUMENTS.read(tmp_path / "run")
    assert len(units) == 4
    for unit in units:
        count, longppl = case["expected"][str(unit["length"])][unit["document"]]
        assert unit["tokens"] == count
        assert math.exp(unit["nats"] / count) == pytest.approx(longppl, rel=2e-4)
    for row in rows:
        counts, values = np.array(list(case["expected"][str(row["length"])].values())).T
        assert row["tokens"] == counts.sum()
        assert row["loss"] == pytest.approx(np.average(np.log(values), weights=counts), abs=2e-4)


@pytest.mark.parametrize("open_blocks", [True, False])
def test_the_evaluator_model_gets_its_start_token_in_every_block(open_blocks, judged, monkeypatch):
    firsts, real = [], Scorer.__call__

    def watched(self, values, examples, *rest):
        firsts.append(set(examples.batch(0, len(examples)).tokens[:, 0].tolist()))
        return real(self, values, examples, *rest)

    monkeypatch.setattr(Scorer, "__call__", watched)
    judged({"eval.examples": 1}, open_blocks=open_blocks)
    whole, blocks = firsts
    assert (blocks == whole) == open_blocks


def test_the_evaluator_model_runs_again_only_if_its_losses_could_differ(
    judged, tmp_path, monkeypatch
):
    calls = []

    def losses(self, ids, width):
        calls.append(ids)
        return np.ones((2, len(ids) - self.first_key)) * [[1], [2]]

    def runs(*changes, **options):
        calls.clear()
        (row,) = judged(*changes, **options)
        return len(calls), row["targets"]

    monkeypatch.setattr(LongPPL, "_losses", losses)
    found = [runs(), runs(min_gain=0.5), runs(max_loss=3.0)]
    assert runs() == (0, found[0][1])
    assert runs(evaluator=shutil.copytree(tmp_path / "llama", tmp_path / "moved"))[0] == 0
    found += [runs(short_context=16, block=24), runs(evaluator_dtype="bfloat16"), runs(lengths=180)]
    edit_weights(tmp_path / "llama", lambda w: w["lm_head.weight"].__imul__(2))
    found.append(runs())
    model_named("llama", tmp_path, rms_norm_eps=0.5)
    found.append(runs())
    (tmp_path / "other.txt").write_text("Some other text. " * 20)
    found.append(runs({"data.eval_source": tmp_path / "other.txt"}))
    counts, targets = zip(*found, strict=True)
    assert counts == (2, 0, 0, 2, 2, 2, 2, 2, 1)
    assert len(set(targets)) == len(targets)


def test_no_key_tokens_give_a_status_and_a_remedy(judged, capsys):
    short, long = judged(lengths=(32, 200))
    assert (short["status"], short["tokens"], short["perplexity"]) == ("no_examples", 0, None)
    assert long["perplexity"] == pytest.approx(256)
    assert judged(min_gain=50.0)[0]["status"] == "no_examples"
    said = capsys.readouterr().err
    assert "at 32 has no key tokens. Lower eval.protocol_options.longppl.short_context" in said
    assert f"at 200 has {long['tokens']} key tokens, in 2 of 2 passages" in said
    assert "at 200 has no key tokens. Choose an evaluator" in said


def test_a_run_can_judge_and_a_dry_run_does_not_make_it(run, tiny, tmp_path, monkeypatch):
    changes = asking(run, 32, short_context=2, block=2, min_gain=1e-6, max_loss=9.0)
    with monkeypatch.context() as patched:
        patched.setattr(LongPPL, "_losses", lambda *_: pytest.fail("The evaluator model ran."))
        config = {k: v for k, v in tiny.items() if k != "eval.controls"} | changes
        assert not main(["train", "--dry-run", "--workdir", str(tmp_path / "new"), *flags(config)])
    (row,) = posemb.evaluate(run, changes | {"eval.examples": 4})
    assert 0 < row["tokens"] < 4 * 29


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"evaluator_length": None}, "past its length of 16"),
        ({"short_context": 4096}, "Lower eval.protocol_options.longppl.short_context"),
        ({"skip": 5000}, "allow a skip from 0 to"),
        ({"block": 0}, "block must be above 0"),
        ({"evaluator": "nowhere"}, "nowhere, cannot be opened"),
    ],
)
def test_what_cannot_be_judged_is_refused(judged, options, message):
    with pytest.raises(posemb.UsageError, match=message):
        judged(**options)


@pytest.mark.parametrize(
    ("wanted", "skip", "expected"),
    [(1, 0, [35]), (3, 0, [0, 35, 60]), (9, 0, [0, 10, 20, 35, 45, 60]), (3, 4, [4, 14, 39])],
)
def test_each_document_gives_a_passage_before_any_gives_two(wanted, skip, expected):
    index = np.zeros(3, INDEX)
    index["start"], index["size"] = (0, 35, 60), (35, 23, 10)
    text = Text(Documents(np.zeros(70), index, []), 9, "test", "")
    assert openings(text, wanted, skip).tolist() == expected


def test_tokens_are_placed_by_whole_characters():
    cut = np.frombuffer("“a é”".encode(), np.uint8)[1:-1]
    spans = spans_of(ByteTokenizer(), cut, "a é", "ours")
    assert spans.tolist() == [[-1, 0]] * 2 + [[0, 1], [1, 2]] + [[2, 3]] * 2 + [[3, 4]] * 2
    assert inside(spans, np.array([[1, 2], [2, 3]])).nonzero()[0].tolist() == [3, 4, 5]

    def placed(name, text):
        tokenizer = load_tokenizer(str(next((FIXTURES / "tokenizers" / name).glob("tokenizer.*"))))
        return spans_of(tokenizer, tokenizer.encode(text), text, name)

    pieces = placed("sentencepiece_bpe", "the cat sat")  # it puts a space before the text
    assert (pieces[0, 0], pieces[-1, 1]) == (-1, 11)
    assert (pieces[1:, 0] == pieces[:-1, 1]).all()
    with pytest.raises(posemb.UsageError, match="tokenizer of words does not spell exactly"):
        placed("words", "the cat sat")
