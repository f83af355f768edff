import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import posemb
from posemb.evaluation import scoring
from posemb.evaluation.windows import Nonoverlapping, TargetSpans, Text
from posemb.models.parameters import parameters
from tests.data.helpers import documents_of
from tests.helpers import METHOD, small_model, softmax


def counting_text(sizes, longest):
    """Every token is its own place in the corpus, and a gap separates documents."""
    starts = np.cumsum([0, *(size + 1 for size in sizes)])
    documents = documents_of(*(bytes(range(a, a + n)) for a, n in zip(starts, sizes, strict=False)))
    return Text(documents, longest, "test", "eval.lengths")


def scored(windows):
    batch = windows.batch(0, len(windows) + 2)
    for row, size in zip(batch.tokens, batch.length, strict=True):
        assert (np.diff(row[:size]) == 1).all()  # inside one document
    assert (batch.targets == batch.tokens[:, -windows.last :] + 1)[batch.scored].all()
    return batch.targets[batch.scored].tolist()


sizes = st.lists(st.integers(1, 60), max_size=3).map(lambda others: [40, *others])


@given(sizes, st.integers(4, 30), st.integers(0, 100), st.integers(1, 4))
def test_fixed_targets_are_the_same_at_every_length_with_full_context(
    sizes, longest, targets, per_window
):
    protocol = TargetSpans(counting_text(sizes, longest), targets, 8, per_window)
    chosen = scored(protocol.windows(longest))
    assert len(set(chosen)) == len(chosen) == protocol.count
    for length in range(per_window, longest):
        assert scored(protocol.windows(length)) == chosen
        assert (protocol.windows(length).sizes == length).all()


@given(sizes, st.integers(1, 30), st.integers(0, 100))
def test_nonoverlapping_scores_the_same_targets_once_at_every_length(sizes, longest, targets):
    protocol = Nonoverlapping(counting_text(sizes, longest), targets)
    chosen = scored(protocol.windows(longest))
    assert len(set(chosen)) == len(chosen) == protocol.count
    assert targets or len(chosen) == sum(size - 1 for size in sizes if size > longest)
    for length in range(1, longest):
        assert scored(protocol.windows(length)) == chosen


def test_each_window_knows_its_document():
    windows = TargetSpans(counting_text([20, 3, 30, 25], 8), 0, 8, 4).windows(8)
    firsts = windows.batch(0, len(windows)).tokens[:, 0]
    assert windows.documents.tolist() == np.digitize(firsts, [21, 25, 56]).tolist()
    assert set(windows.documents) == {0, 2, 3}


def test_ten_tokens_in_windows_of_four():
    assert scored(Nonoverlapping(counting_text([10], 4), 0).windows(4)) == list(range(1, 10))


def test_the_fingerprint_follows_the_targets_and_their_text():
    found = [
        TargetSpans(counting_text(sizes, longest), targets, 8, per_window).fingerprint
        for sizes, longest, targets, per_window in [
            ([50], 8, 16, 2),
            ([50], 8, 16, 2),
            ([50], 16, 16, 2),
            ([50], 8, 8, 2),
            ([50], 8, 16, 4),
            ([2, 50], 8, 16, 2),
        ]
    ]
    assert found[0] == found[1]
    assert len(set(found)) == 5


def test_short_documents_name_the_longest_usable_length():
    with pytest.raises(posemb.UsageError, match="longest usable length is 39"):
        counting_text([40, 7], 40)


def score(model, windows):
    return scoring.Scorer(model, None)(parameters(model), windows).by_position


@pytest.mark.parametrize(
    "protocol", [lambda t: TargetSpans(t, 20, 8, 2), lambda t: Nonoverlapping(t, 0)]
)
def test_a_model_that_sees_one_token_scores_the_same_at_every_length(protocol):
    model, targets = small_model(**{"model.window": 1}), protocol(counting_text([50, 23], 16))
    losses = [score(model, targets.windows(length)).loss for length in (4, 8, 16)]
    assert losses == pytest.approx(losses[:1] * 3, abs=1e-6)


def test_a_uniform_model_has_the_vocabulary_as_its_perplexity():
    model = small_model()
    model.head.kernel[...] *= 0
    windows = Nonoverlapping(counting_text([10], 4), 0).windows(4)
    assert math.exp(score(model, windows).loss) == pytest.approx(256, rel=1e-5)


@pytest.mark.parametrize("rows", [1, 2, 4, 9])
def test_uneven_batches_and_real_zero_bytes_are_summed_not_averaged(monkeypatch, rows):
    monkeypatch.setattr(scoring, "batch_rows", lambda *_: rows)
    model, ids = small_model(), np.array([3, 5, 0, 7, 0, 0, 9, 0, 1, 2, 0, 4, 4, 8, 0, 6, 1, 0])
    nats = []
    for start in range(0, 17, 4):
        block = ids[start : start + 5]
        nats += list(
            -np.log(
                softmax(np.float64(model(block[None, :-1])[0]))[
                    np.arange(len(block) - 1), block[1:]
                ]
            )
        )
    text = Text(documents_of(bytes(ids.tolist())), 4, "test", "")
    totals = score(model, Nonoverlapping(text, 0).windows(4))
    assert totals.counts.tolist() == [5, 4, 4, 4]
    assert totals.loss == pytest.approx(np.mean(nats), abs=1e-5)


def test_a_batch_that_does_not_fit_is_halved():
    model, windows = small_model(), TargetSpans(counting_text([50], 8), 20, 8, 2).windows(8)
    scorer = scoring.Scorer(model, None)
    real = scorer.score

    def at_most_two(values, batch):
        if len(batch.tokens) > 2:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return real(values, batch)

    scorer.score = at_most_two
    assert scorer(parameters(model), windows).by_example.loss == pytest.approx(
        score(model, windows).loss
    )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="accelerators take larger steps")
@pytest.mark.parametrize(("method", "length"), [("alibi", 128), ("rope", 1024), ("xpos", 1024)])
def test_a_batch_fills_the_memory_budget_and_no_more(method, length):
    model = posemb.build({METHOD: method})
    ids = jnp.zeros((scoring.batch_rows(model.config, length, 256), length), jnp.int32)
    lowered = scoring.Scorer(model, 256).score.lower(
        parameters(model), scoring.Batch(ids, ids, ids == 0)
    )
    assert 64 < lowered.compile().memory_analysis().temp_size_in_bytes / 2**20 <= 256
