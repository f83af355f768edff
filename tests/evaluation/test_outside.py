"""`posemb.evaluate_model`, evaluators with examples of their own, and per-token losses."""

import jax
import numpy as np
import pytest
from pyarrow import parquet

import posemb
from posemb.runs.results import EVALUATOR_METRICS, RESULTS

FIGURES = ("protocol", "length", "targets", "tokens", "loss", "bits_per_byte", "exact_match")
ASKING = """import posemb
class Asking(posemb.Evaluator):
    has_answers = True
    def examples(self, length):
        return [posemb.Problem("the cat "[:n], " a" * n) for n in (2, 5, 8)]
"""


@pytest.fixture
def settings(tiny):
    return {k: v for k, v in tiny.items() if k.startswith(("data.", "eval.", "train.length"))}


def same(rows, expected):
    for row, wanted in zip(rows, expected, strict=True):
        assert [row[name] for name in FIGURES] == pytest.approx([wanted[n] for n in FIGURES])


@pytest.mark.slow
def test_a_function_and_a_model_in_memory_get_the_run_s_own_figures(run, settings, tmp_path):
    (tmp_path / "asking.py").write_text(ASKING)
    protocols = ("fixed_targets", "nonoverlapping", "sliding", f"{tmp_path}/asking.py:Asking")
    changes = {"eval.protocols": protocols, "eval.lengths": (8, 12), "eval.targets": 40}
    expected, (model, tokenizer) = posemb.evaluate(run, changes), posemb.load(run)
    assert expected[-1]["tokens"] == 2 * (2 + 5 + 8)
    for function in (model, jax.jit(lambda tokens: model(tokens))):
        same(posemb.evaluate_model(function, tokenizer, settings | changes), expected)


def uniform(tokens):
    assert isinstance(tokens, np.ndarray)
    return np.zeros((*tokens.shape, 256))


def test_a_uniform_guess_has_the_vocabulary_s_perplexity_up_to_its_longest_length(settings):
    short, long = posemb.evaluate_model(uniform, "bytes", settings, name="guess", max_length=16)
    assert (short["perplexity"], short["bits_per_byte"]) == pytest.approx((256, 8))
    assert (short["method"], long["status"]) == ("guess", "unsupported")


@pytest.mark.parametrize(
    ("function", "change", "message"),
    [
        (lambda t: 9 * np.eye(256)[np.roll(t, -1, 1)], {}, "change when later tokens do"),
        (lambda t: uniform(t)[:, -1], {}, r"logits of shape \(2, 8, 256\)"),
        (lambda t: {"logits": uniform(t)}, {}, "an array that NumPy can read"),
        (uniform, {"model.window": 4}, "no effect"),
        (uniform, {"eval.mask": "window"}, "no effect"),
    ],
)
def test_what_cannot_be_scored_honestly_is_refused(settings, tmp_path, function, change, message):
    with pytest.raises(posemb.UsageError, match=message):
        posemb.evaluate_model(function, "bytes", settings | change, workdir=tmp_path / "mine")
    assert not (tmp_path / "mine").exists()


def test_its_folder_and_a_run_s_do_not_mix(run, tiny, settings, tmp_path):
    with pytest.raises(posemb.UsageError, match="holds rope #"):
        posemb.evaluate_model(uniform, "bytes", settings, workdir=run)
    mine = tmp_path / "mine"
    posemb.evaluate_model(uniform, "bytes", settings | {"wandb.mode": "disabled"}, workdir=mine)
    for attempt in (posemb.load, posemb.evaluate, lambda folder: posemb.train(tiny, folder)):
        with pytest.raises(posemb.UsageError, match="no weights"):
            attempt(mine)


def test_token_losses_add_up_to_their_row_also_when_asked_for_afterwards(run, tiny):
    before = RESULTS.read(run)
    assert posemb.train(tiny | {"eval.save_token_losses": True}, run) == before
    for row in before:
        (path,) = run.glob(f"token_losses/fixed_targets-{row['length']}-*.parquet")
        found = parquet.read_table(path).to_pydict()
        places = {8: {0}, 32: set(range(-7, 1))}[row["length"]]
        assert (len(found["loss"]), set(found["place"])) == (row["tokens"], places)
        assert np.mean(found["loss"]) == pytest.approx(row["loss"])
        assert set(bytes(found["target"])) <= set(
            "the cat dog sat ran on under mug café\n".encode()
        )


PAIRING = """import posemb
class Pairing(posemb.Evaluator):
    def examples(self, length):
        return [posemb.Problem("a", "a"), posemb.Problem("b", "b")]
    def paired(self, length):
        return [posemb.Problem("b", "a"), posemb.Problem("b", "b")][:COUNT]
    def metrics(self, model, examples, scores, paired):
        return {"gap": (scores.correct.sum(1) - paired.correct.sum(1), 1)}
"""


def test_paired_inputs_are_scored_beside_their_examples(settings, tmp_path):
    def evaluate(count):
        (tmp_path / "pairing.py").write_text(PAIRING.replace("COUNT", str(count)))
        changes = {"eval.protocols": f"{tmp_path}/pairing.py:Pairing", "eval.lengths": 8}
        posemb.evaluate_model(
            lambda t: np.eye(256)[t], "bytes", settings | changes, workdir=tmp_path / "echo"
        )

    with pytest.raises(posemb.UsageError, match="one input for each example"):
        evaluate(1)
    evaluate(2)
    assert [unit["total"] for unit in EVALUATOR_METRICS.read(tmp_path / "echo")] == [1, 0]
