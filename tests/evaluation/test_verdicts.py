"""Models whose right verdict is known by construction, from their logits to verdicts.csv.

Each document draws its letters independently, by odds of its own. So every earlier letter helps a
model that counts them, and letters from another document mislead it.
"""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import posemb
from posemb.data.documents import INDEX, Documents
from posemb.evaluation import yardsticks
from posemb.evaluation.windows import TargetSpans, Text
from posemb.runs.results import DOCUMENTS
from tests.report.simulated import Report

LETTERS, FIRST, TRAINED, LENGTHS = 16, ord("a"), 16, (16, 32, 64, 128)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("letters"), np.random.default_rng(0)
    for number in range(24):
        letters = random.choice(LETTERS, 800, p=random.dirichlet(np.full(LETTERS, 0.5)))
        (folder / f"{number}.txt").write_bytes(bytes(int(FIRST + n) for n in letters))
    return folder


def logits_of(counts):
    logits = np.full((*counts.shape[:2], 256), -30, np.float32)
    logits[..., FIRST : FIRST + LETTERS] = np.log(counts + 0.5)
    return logits


def letters_of(tokens):
    return np.eye(LETTERS)[(tokens - FIRST) % LETTERS]


def counted(tokens, nearest=0, farthest=np.inf):
    distance = np.subtract.outer(*[np.arange(tokens.shape[1])] * 2)
    return ((nearest <= distance) & (distance < farthest)) @ letters_of(tokens)


def gains_throughout(tokens):
    return logits_of(counted(tokens))


def has_a_window(tokens):
    return logits_of(counted(tokens, 0, 32))


def is_hurt_by_old_text(tokens):
    """At 128 it is still better than at its training length, but worse than at 64."""
    return logits_of(counted(tokens) + 0.7 * np.roll(counted(tokens, 64), 1, -1))


def collapses(tokens):
    late = np.arange(tokens.shape[1])[:, None] >= TRAINED
    return logits_of(np.where(late, np.roll(counted(tokens), 1, -1), counted(tokens)))


def is_recurrent(tokens):
    states = letters_of(tokens)
    for step in range(1, tokens.shape[1]):
        states[:, step] += 0.995 * states[:, step - 1]
    return logits_of(states)


def is_uniform(tokens):
    return logits_of(0 * letters_of(tokens))


def scored(model, text, workdir, **settings):
    settings |= {"train.length": TRAINED, "eval.lengths": LENGTHS, "eval.targets": 12288}
    settings |= {
        "data.eval_source": str(text),
        "eval.position_windows": 0,
        "wandb.mode": "disabled",
    }
    posemb.evaluate_model(model, "bytes", settings, name="model", workdir=workdir)
    return Report([workdir])


@pytest.mark.parametrize(
    ("model", "stable", "uses_context", "swaps"),
    [
        (gains_throughout, 128, 128, {32, 64, 128}),
        (has_a_window, 128, 32, {32, 64}),
        (is_hurt_by_old_text, 128, 64, {32, 64}),
        (collapses, 16, 16, set()),
        (is_recurrent, 128, 128, {32, 64, 128}),
        (is_uniform, None, None, set()),
    ],
)
def test_each_model_gets_its_verdict(text, tmp_path, model, stable, uses_context, swaps):
    report = scored(model, text, tmp_path)
    (row,) = report.verdicts
    assert (row["stable_to"], row["uses_context_to"]) == (stable, uses_context)
    assert row["stable_status"] == ("ok" if stable else "not learned")
    if model is is_hurt_by_old_text:
        assert report.score("model", 128)["gain_low"] > 0
    rows = DOCUMENTS.read(tmp_path)
    assert {row["length"] for row in rows if row["condition"] == "swapped"} == swaps


def test_text_with_nothing_far_back_has_no_headroom_and_ours_has(text, tmp_path):
    (noise := tmp_path / "noise").mkdir()
    for number, letters in enumerate(np.random.default_rng(0).integers(LETTERS, size=(24, 800))):
        (noise / f"{number}.txt").write_bytes(bytes(int(FIRST + n) for n in letters))
    nothing = scored(is_uniform, noise, tmp_path / "a").score("model", 128)
    assert nothing["headroom_high"] < 0.001
    assert nothing["share"] is None
    # Counting is the best that can be done here, so it gains about what the cache does.
    best = scored(gains_throughout, text, tmp_path / "b").score("model", 128)
    assert best["headroom_low"] > 0.1
    assert 1 < best["share"] < 1.3


def fixed_targets(stream, sizes, longest, targets, trained):
    index = np.zeros(len(sizes), INDEX)
    index["size"], index["start"] = sizes, np.cumsum(sizes) - sizes
    index["line"] = np.arange(len(sizes))
    text = Text(Documents(np.array(stream), index, ["text"]), longest, "test", "eval.lengths")
    return TargetSpans(text, targets, trained)


@given(
    st.integers(16, 70), st.integers(2, 9), st.lists(st.integers(0, 900), min_size=1, max_size=4)
)
def test_every_length_scores_the_same_targets_with_most_of_its_context(trained, times, spare):
    sizes = trained * times + 1 + np.array(spare)
    fixed = fixed_targets(np.arange(sizes.sum()), sizes, trained * times, 500, trained)
    targets = []
    for length in (trained, 2 * trained, times * trained):
        windows = fixed.windows(length)
        batch = windows.batch(0, len(windows))
        targets.append(batch.targets[batch.scored].tolist())
        context = (batch.targets - batch.tokens[:, :1])[batch.scored]
        assert context.min() >= length * (15 / 16 if length == trained else 3 / 4)
        assert context.max() == length
        assert np.array_equal(
            *map(windows.text.holding, (batch.tokens[:, 0], batch.targets[:, -1]))
        )
    assert targets[0] == targets[1] == targets[2]
    assert len(set(targets[0])) == len(targets[0])


def test_a_long_document_gets_no_more_targets_than_the_others():
    fixed = fixed_targets(np.zeros(23_000, int), np.array([20_000, 1000, 1000, 1000]), 64, 640, 16)
    assert set(collections.Counter(fixed.windows(64).documents).values()) == {10}


@given(st.lists(st.integers(0, 2), min_size=70, max_size=120), st.sampled_from([8, 16, 32]))
def test_the_caches_frequencies_match_a_search(stream, length):
    windows = fixed_targets(stream, np.array([len(stream)]), 32, 24, 8).windows(length)
    batch, expected = windows.batch(0, len(windows)), []
    for tokens, targets, marks in zip(batch.tokens, batch.targets, batch.scored, strict=True):
        text = [*tokens, targets[-1]]
        for at in np.flatnonzero(marks) + len(text) - len(marks):
            followers = [
                [text[i] for i in range(n, at) if text[i - n : i] == text[at - n : at]]
                for n in range(4)
            ]
            expected.append([some.count(text[at]) / max(len(some), 1) for some in followers])
    np.testing.assert_allclose(yardsticks._frequencies(windows)[1], expected)
