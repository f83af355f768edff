import numpy as np
import pytest

import posemb
from posemb.data.tokenizers.base import ByteTokenizer, Specials
from posemb.report.findings import findings_of
from posemb.runs.results import EVALUATOR_METRICS
from tests.evaluation import constructed
from tests.evaluation.authors import AUTHORS, FIXTURES

CURVE = {"eval.protocols": "forgetting_curve", "eval.position_windows": 0}
OPTION, START = "eval.protocol_options.forgetting_curve.", 1
PYTHIA = "hf:EleutherAI/pythia-70m"


class Started(ByteTokenizer):
    specials = Specials(start=START)


@pytest.fixture
def noise(tmp_path):
    """Six documents of random letters, in which nothing but a copy can be predicted."""
    (folder := tmp_path / "noise").mkdir()
    for n in range(6):
        letters = np.random.default_rng(n).integers(ord("a"), ord("z") + 1, 400, np.uint8)
        (folder / f"{n}.txt").write_bytes(letters.tobytes())
    return CURVE | {"data.eval_source": str(folder), "train.length": 32, "eval.examples": 12}


def remembering(reach, seen=None):
    """Bets on what followed the last six tokens before, if that is at most `reach` tokens back."""

    def model(tokens):
        logits = np.zeros((*tokens.shape, 256))
        for row, out in zip(map(bytes, tokens.tolist()), logits, strict=True):
            for end in range(6, len(row) + 1):
                if (found := row.rfind(row[end - 6 : end], max(end - reach - 6, 0), end - 1)) >= 0:
                    out[end - 1, row[found + 6]] = 1
            if seen is not None:
                seen.append(row)
        return logits

    return model


def curves(workdir):
    found = findings_of([workdir]).comparisons
    return {one.panel.metric.name: one.baseline.curve.scores for one in found}


@pytest.mark.parametrize("tokenizer", [ByteTokenizer(), Started()])
def test_copying_ends_where_half_the_input_is_past_the_models_reach(tokenizer, noise, tmp_path):
    workdir = tmp_path / "run"
    settings = noise | {"eval.lengths": (32, 63, 64, 65, 128)}
    posemb.evaluate_model(remembering(32), tokenizer, settings, workdir=workdir)
    found = curves(workdir)
    values = {name: [one.value for one in scores.values()] for name, scores in found.items()}
    assert values["copy_accuracy"] == values["gap"] == [1, 1, 1, 0, 0]
    assert values["lm_accuracy"] == [0] * 5
    assert found["gap"][64].excludes(0)


@pytest.mark.parametrize(("option", "start"), [(True, bytes([START])), (False, b""), (None, b"")])
def test_the_inputs_are_a_span_after_itself_and_after_another_documents(
    option, start, noise, tmp_path
):
    seen, texts = [], [path.read_bytes() for path in (tmp_path / "noise").iterdir()]
    settings = noise | {"eval.lengths": (40, 100), OPTION + "start_token": option}
    rows = posemb.evaluate_model(remembering(0, seen), Started(), settings)
    inputs, ends = seen[2:], []  # two went to the check that it is causal
    for row, some in zip(rows, (inputs[:24], inputs[24:]), strict=True):
        half, size = row["length"] // 2, row["length"] // 2 - len(start)
        assert row["tokens"] == 12 * -(-size // 2)
        for unseen, copied in zip(some[:12], some[12:], strict=True):
            other, span = unseen[len(start) : half], copied[-size:]
            assert (copied, unseen) == (2 * (start + span), start + other + start + span)
            (own,) = (text for text in texts if span in text)
            assert other not in own
            assert any(other in text for text in texts)
            ends.append(span[-10:])
    assert ends[:12] == ends[12:]
    assert len(set(ends)) == 12


@pytest.mark.parametrize("start_token", [False, True])
def test_a_transformer_that_looks_at_one_distance_copies_at_one_length(
    start_token, noise, tmp_path
):
    text = tmp_path / "noise"
    for path in text.iterdir():  # its alphabet has 16 letters
        path.write_bytes(bytes(constructed.FIRST + byte % 16 for byte in path.read_bytes()))
    changes = CURVE | {"eval.lengths": (32, 64), "data.start_token": start_token}
    changes |= {"model.position_options.distance": 31, "data.test_documents": 4}
    found = curves(constructed.evaluated(tmp_path / "run", text, 0, changes))
    assert found["copy_accuracy"][64].value == 1
    assert found["gap"][64].low > 0.8
    assert found["gap"][32] == (0, 0, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eval.lengths": 2}, "needs 3 tokens"),
        ({"eval.examples": 1}, "needs two spans"),
        ({OPTION + "start_token": True}, "has no start token"),
    ],
)
def test_what_cannot_give_a_curve_is_refused(change, message, noise):
    with pytest.raises(posemb.UsageError, match=message):
        posemb.evaluate_model(remembering(8), "bytes", noise | {"eval.lengths": 32} | change)


@pytest.mark.slow
def test_pythia_gets_the_accuracies_of_the_authors_code(tmp_path):
    expected, (model, tokenizer) = AUTHORS["forgetting_curve"], posemb.load(PYTHIA)
    for name in expected["240"]:  # each story has room for one span, which ends where theirs does
        story = (FIXTURES / "stories" / name).read_text()
        (tmp_path / name).write_text(tokenizer.decode(tokenizer.encode(story)[:240]))
    settings = CURVE | {"data.eval_source": tmp_path / "*.txt", "train.length": 2048}
    settings[OPTION + "start_token"] = True  # as the authors do, though Pythia never saw one there
    workdir = tmp_path / "run"
    posemb.evaluate_model(model, tokenizer, settings | {"eval.lengths": (32, 240)}, workdir=workdir)
    units = [unit for unit in EVALUATOR_METRICS.read(workdir) if unit["metric"] != "gap"]
    assert len(units) == 8
    for unit in units:
        wanted = expected[str(unit["length"])][unit["document"]][unit["metric"] == "lm_accuracy"]
        assert unit["total"] / unit["count"] == pytest.approx(wanted)
