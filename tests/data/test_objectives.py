import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from posemb.data.examples import collate
from posemb.data.objectives import Objective
from tests.data.helpers import END, FIRST_SENTINEL, MASK, START

RANDOM = np.random.default_rng(0)


def example(objective, seed=0):
    return objective.from_text(np.arange(objective.window), np.random.default_rng(seed))


def test_continuation_reads_the_context_and_predicts_what_follows():
    made = example(Objective("continuation", "encoder_decoder", 3, 4))
    assert (made.source.tolist(), made.tokens.tolist()) == ([0, 1, 2, END], [START, 3, 4])
    assert made.targets.tolist() == [3, 4, 5]


@given(st.integers(0, 1000))
def test_a_prefix_lm_scores_only_tokens_that_the_prefix_does_not_hold(seed):
    made = example(Objective("prefix_lm", "decoder", 8), seed)
    assert made.targets[made.scored].tolist() == list(range(made.prefix, 9))


def test_masking_follows_berts_shares_and_scores_only_chosen_tokens():
    ids = RANDOM.integers(256, size=40_000)
    made = Objective("masked_lm", "encoder", len(ids), mask_rate=0.15).from_text(ids, RANDOM)
    assert made.scored.sum() == 6000
    assert (made.tokens == ids)[~made.scored].all()
    assert (made.targets == ids).all()
    shares = [np.mean((made.tokens == x)[made.scored]) for x in (MASK, ids)]
    assert shares == pytest.approx([0.8, 0.1], abs=0.02)


@given(st.integers(3, 100), st.floats(0.05, 0.5), st.floats(1, 5), st.integers(0, 100))
def test_corrupted_spans_fill_their_widths_and_restore_the_text(length, rate, mean_span, seed):
    objective = Objective("span_corruption", "encoder_decoder", length, 0, rate, mean_span)
    made = example(objective, seed)
    assert (len(made.tokens), len(made.source)) == objective.widths
    assert made.source[-1] == made.targets[-1] == END
    assert made.source.max() < objective.vocabulary
    targets = made.targets[:-1]
    spans = {
        span[0]: span[1:]
        for span in np.split(targets, np.flatnonzero(targets >= FIRST_SENTINEL))[1:]
    }
    assert all(len(span) for span in spans.values())
    restored = np.concatenate([spans.get(token, [token]) for token in made.source[:-1]])
    assert restored.tolist() == list(range(objective.window))


def test_span_lengths_are_t5s():
    # T5 cuts 568 tokens into 512 inputs and 114 targets, with no sentinel after the last span.
    objective = Objective("span_corruption", "encoder_decoder", 512, 0, 0.15, 3)
    assert (objective.window, objective.widths.tokens) == (568, 114)


def test_a_decoder_is_scored_on_the_target_alone_and_padding_is_marked_by_place():
    objective = Objective("pairs", "decoder", 3, 2)
    batch = collate([objective.from_answer(np.array([0]), np.array([7, 0]))], objective.widths)
    assert batch.tokens.tolist() == [[0, 0, 0, START, 7, 0]]
    assert batch.segments.tolist() == [[0, 0, 1, 1, 1, 1]]
    assert batch.targets[batch.scored].tolist() == [7, 0, END]
