import jax
import numpy as np
import pytest

import posemb
from posemb.cli.main import main
from posemb.config.resolve import resolve
from posemb.data.batches import TrainingBatches, pair_batch
from posemb.data.corpus import Corpus
from posemb.data.documents import Pairs
from posemb.data.examples import collate
from posemb.data.objectives import Objective
from posemb.data.sampler import Encoded
from posemb.data.tokenizers.base import Specials
from posemb.evaluation.scorers import TransformerScorer
from posemb.evaluation.scoring import Scorer
from posemb.experiment.request import Request
from posemb.models.parameters import parameters
from tests.data.helpers import documents_of
from tests.data.test_batches import batches
from tests.helpers import checked_job, close, small_model

ON = {"data.start_token": True}


@pytest.mark.parametrize("name", ["causal_lm", "prefix_lm"])
def test_on_text_it_replaces_the_oldest_input_and_changes_nothing_else(name):
    plain, started = (
        batches(bytes(range(99)), objective=Objective(name, "decoder", 6, start_token=on))(3)
        for on in (False, True)
    )
    assert started.tokens[:, 0].tolist() == [256, 256]
    np.testing.assert_array_equal(started.tokens[:, 1:], plain.tokens[:, 1:])
    np.testing.assert_equal(started[1:], plain[1:])


def test_each_packed_document_gets_one_and_loses_no_token():
    objective = Objective("causal_lm", "decoder", 6, start_token=True)
    batch = batches(b"\1\2\3", b"\4", b"\5\6\7", rows=1, packed=True, objective=objective)(0)
    assert batch.tokens.tolist() == [[256, 2, 256, 256, 5, 6]]
    assert batch.targets.tolist() == [[2, 3, 4, 5, 6, 7]]
    assert batch.segments.tolist() == [[1, 1, 2, 3, 3, 3]]
    assert batch.scored.all()


def test_a_tokenizer_s_own_is_used_and_needs_no_new_embedding():
    for name in ("causal_lm", "pairs"):
        objective = Objective(name, "decoder", 4, own=Specials(0, 2), start_token=True)
        assert (objective.opening, objective.vocabulary) == (0, 256)


def test_it_comes_before_a_task_s_whole_prompt():
    def rows(on):
        objective = resolve({"data.source": "task:copy", "data.start_token": on}).objective
        batch = TrainingBatches(Corpus(""), objective, 16, 0)(0)
        assert batch.tokens.shape[1] == objective.widths.tokens
        assert batch.tokens.max() < objective.vocabulary
        inputs = [r[s > 0].tolist() for r, s in zip(batch.tokens, batch.segments, strict=True)]
        return inputs, batch.targets[batch.scored].tolist()

    (plain, targets), (started, same_targets) = rows(False), rows(True)
    assert started == [[258, *row] for row in plain]
    assert targets == same_targets


def test_it_comes_before_a_scored_sequence_and_a_pair():
    objective = Objective("pairs", "decoder", 2, 3, start_token=True)
    ids = np.array([5, 6, 7])
    example = objective.from_problem(Encoded(ids, ids[:0], None, ids == 7))
    assert (example.tokens.tolist(), example.targets[example.scored].tolist()) == ([258, 5, 6], [7])
    batch = pair_batch(Pairs(documents_of(b"\5\6"), documents_of(b"\7")), objective)
    assert batch.tokens.tolist() == [[0, 0, 258, 5, 6, 256, 7]]
    alone = collate([objective.from_answer(ids[:2], ids[2:])], objective.widths)
    np.testing.assert_equal(batch, alone)


def test_every_row_that_a_run_scores_begins_with_it(tiny, tmp_path, monkeypatch):
    seen, real = [], Scorer.__call__

    def watched(self, values, examples, *rest):
        seen.append(examples.batch(0, len(examples)))
        return real(self, values, examples, *rest)

    def diagnose(model, values, windows, *rest):
        seen.append(windows.batch(0, len(windows)))
        return "unsupported"

    monkeypatch.setattr(Scorer, "__call__", watched)
    monkeypatch.setattr("posemb.evaluation.runner.diagnose", diagnose)
    config = tiny | {
        "eval.controls": True,
        "eval.diagnostic_windows": 1,
        "train.validate_every": 99,
    }
    rows = posemb.train(config, tmp_path / "run", ON)
    assert {(row["start_token"], row["variant"]) for row in rows} == {("every_window", "")}
    assert len(seen) == 8  # validation, two lengths, positions, two controls and two diagnoses
    for batch in seen:
        assert (batch.tokens[:, 0] == 256).all()
        assert batch.tokens[:, 1:].max() < 256 > batch.targets.max()
    plain = checked_job(config, tmp_path / "plain", None).plan.protocols["fixed_targets"].series
    for batch, windows in zip(seen[1:3], map(plain.at, (8, 32)), strict=True):
        np.testing.assert_array_equal(batch.targets, windows.batch(0, len(windows)).targets)
    prompts = []
    monkeypatch.setattr(
        "posemb.cli.writing.stream", lambda model, ids, *a, **k: prompts.extend(ids) or iter([[[]]])
    )
    assert main(["generate", "--workdir", str(tmp_path / "run"), "--prompt", "ab"]) == 0
    np.testing.assert_array_equal(prompts, [[256, 97, 98]])
    child = Request.of({"train.init_from": str(tmp_path / "run")}, None, None)
    assert child.experiment.objective.start_token


def test_the_windowed_control_hides_old_text_but_not_the_start_token():
    model = small_model("nope")
    scorer = TransformerScorer(model, parameters(model), None, False).windowed(4, 11)
    rows = np.tile(np.arange(12), (3, 1))
    rows[1, 0] = rows[2, 1:8] = 99
    same, other_start, other_text = np.asarray(jax.jit(lambda x: scorer.model(x))(rows))[:, -1]
    close(other_text, same)
    assert np.abs(other_start - same).max() > 1e-2


@pytest.mark.parametrize(("own_window", "sees_start"), [(4096, True), (12, True), (11, False)])
def test_the_windowed_control_shows_the_start_token_only_if_the_model_sees_it(
    own_window, sees_start
):
    model = small_model("nope", **{"model.window": own_window})
    scorer = TransformerScorer(model, parameters(model), None, False).windowed(4, 11)
    rows = np.tile(np.arange(12), (2, 1))
    rows[1, 0] = 99
    same, other_start = np.asarray(jax.jit(lambda x: scorer.model(x))(rows))[:, -1]
    assert (np.abs(other_start - same).max() > 1e-4) == sees_start


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.architecture": "encoder"}, "is for model.architecture=decoder"),
        ({"model.architecture": "encoder_decoder"}, "is for model.architecture=decoder"),
        ({"eval.start_token": False}, "Unset eval.start_token"),
    ],
)
def test_it_is_refused_where_it_would_be_ignored(change, message):
    with pytest.raises(posemb.UsageError, match=message):
        resolve(ON | change)
