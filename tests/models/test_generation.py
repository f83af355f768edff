import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posemb
from posemb.models import generation
from posemb.models.decoding import Prompts, prefill
from posemb.models.generation import NonFiniteError, generate, stream
from posemb.models.parameters import parameters, rebuilder
from posemb.models.sampling import Sampling
from tests.helpers import METHOD, OPTION, SMALL, close, small_model, tokens

PROMPTS, NEW = [[5, 6, 7], [9], [3, 1, 4, 1, 5, 9, 2]], 10
SEQ2SEQ, PREFIX = {"model.architecture": "encoder_decoder"}, {"data.objective": "prefix_lm"}


@pytest.fixture(scope="module")
def model():
    return small_model("sinusoidal")


def lists(rows):
    return [row.tolist() for row in rows]


def assert_greedy(model, prompt, new, **inputs):
    """Each token is the most likely in a full pass over this row alone, with no padding."""
    ids = np.concatenate([prompt, new[:-1]])[None]
    logits = jax.jit(lambda: model(ids, **inputs))()
    assert np.argmax(logits[0, len(prompt) - 1 :], -1).tolist() == new.tolist()


def test_unequal_prompts_continue_as_each_would_alone(model):
    rows = generate(model, PROMPTS, NEW)
    assert [len(row) for row in rows] == [NEW] * 3
    assert len(set(np.concatenate(rows))) > 5
    for prompt, new in zip(PROMPTS[:2], rows, strict=False):
        assert_greedy(model, prompt, new)


@pytest.mark.slow
def test_an_encoder_decoder_reads_each_rows_own_source():
    model, sources = small_model("sinusoidal", **SEQ2SEQ), [tokens(4), tokens(20, seed=1)]
    rows = generate(model, [[0], [0]], 6, sources=sources)
    assert rows[0].tolist() != rows[1].tolist()
    for source, new in zip(sources, rows, strict=True):
        assert_greedy(model, [0], new, source=source[None])


@pytest.mark.slow
@pytest.mark.parametrize(("prefixes", "prefix"), [(None, 7), ([1, 1, 3], 3)])
def test_a_prefix_lm_takes_the_whole_prompt_as_its_prefix_unless_told(prefixes, prefix):
    model = small_model("alibi", **PREFIX, **{"model.layers": 2})
    new = generate(model, PROMPTS, NEW, prefixes=prefixes)[2]
    assert_greedy(model, PROMPTS[2], new, prefix=prefix)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("rope", {OPTION + "dynamic_linear": True}),
        ("rope", {"model.window": 3, "model.sinks": 1, "model.experts": 3}),
    ],
)
def test_the_loop_past_the_training_length(name, config):
    model = small_model(name, **config)
    assert_greedy(model, PROMPTS[0], generate(model, PROMPTS, 30)[0])


@pytest.mark.slow
def test_a_position_table_serves_to_its_last_row():
    model = small_model("learned_absolute")
    assert_greedy(model, PROMPTS[0], generate(model, PROMPTS[:2], 6)[0])
    assert_greedy(model, tokens(8), generate(model, [tokens(8)], 1)[0])


def test_longrope_switches_only_once_it_has_read_past_its_original_length():
    model = small_model("longrope", **{OPTION + "long_factor": (2.0, 3.0, 4.0, 5.0)})
    ids = jnp.asarray(tokens(1, 8))
    first, whole = jax.jit(
        lambda: (prefill(model, Prompts(ids, jnp.ones_like(ids)), 1)[0], model(ids)[:, -1])
    )()
    close(first, whole)


def test_a_row_ends_with_its_first_stop_token(model):
    free = lists(generate(model, PROMPTS, NEW))
    for stop in ({free[0][0]}, {free[1][5]}, {row[2] for row in free}):
        ends = [min([i + 1 for i, t in enumerate(row) if t in stop], default=NEW) for row in free]
        expected = [row[:end] for row, end in zip(free, ends, strict=True)]
        assert lists(generate(model, PROMPTS, NEW, stop=stop)) == expected
        pieces = list(stream(model, PROMPTS, NEW, stop=stop))
        assert len(pieces) == -(-max(ends) // generation.STREAM_TOKENS)
        assert lists(map(np.concatenate, zip(*pieces, strict=True))) == expected


def test_sampling_follows_its_seed_and_keeps_to_the_allowed_ids(model):
    how = {"sampling": Sampling(2.0), "allowed": 20}
    rows = lists(generate(model, [[1]] * 3, NEW, seed=3, **how))
    pieces = stream(model, [[1]] * 3, NEW, seed=3, **how)
    assert lists(map(np.concatenate, zip(*pieces, strict=True))) == rows
    assert rows[0] != rows[1] != rows[2]
    assert lists(generate(model, [[1]] * 3, NEW, seed=4, **how)) != rows
    assert np.max(rows) < 20


def test_programs_are_shared_by_similar_batches_and_by_other_weights(model, monkeypatch):
    before = lists(generate(model, PROMPTS, NEW))
    for traced in ("prefill", "advance"):
        monkeypatch.setattr(generation, traced, lambda *_: pytest.fail("traced again"))
    other = rebuilder(model)(jax.tree.map(lambda x: -x, parameters(model)))
    assert lists(generate(other, PROMPTS, NEW)) != before
    assert len(generate(model, [tokens(12), [1], [2]], NEW, stop=[3], seed=1)) == 3
    with pytest.raises(pytest.fail.Exception, match="traced again"):
        generate(small_model("sinusoidal", **{OPTION + "base": 50.0}), PROMPTS, NEW)


def test_logits_that_are_not_finite_are_an_error(model):
    broken = rebuilder(model)(jax.tree.map(lambda x: x * np.nan, parameters(model)))
    with pytest.raises(NonFiniteError, match="new token 1 "):
        generate(broken, PROMPTS, NEW)


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), [0, 1, 0, 0]),
        (Sampling(1e-45), [0, 1, 0, 0]),
        (Sampling(1.0), [1, 4, 2, 3]),
        (Sampling(0.5), [1, 16, 4, 9]),
        (Sampling(1.0, top_k=2), [0, 4, 0, 3]),
        (Sampling(1.0, top_k=9, top_p=1.0), [1, 4, 2, 3]),
        (Sampling(1.0, top_p=0.75), [0, 4, 2, 3]),
        (Sampling(1.0, top_p=0.01), [0, 1, 0, 0]),
        (Sampling(0.5, top_p=0.75), [0, 16, 0, 9]),
        (Sampling(1.0, top_k=3, top_p=0.75), [0, 4, 0, 3]),
    ],
    ids=str,
)
def test_tokens_are_drawn_with_the_right_frequencies(sampling, weights):
    draws, logits = 20_000, np.log(np.float32([0.1, 0.4, 0.2, 0.3]))
    choose = jax.jit(jax.vmap(sampling.choose, (None, 0)))
    chosen = choose(jnp.asarray(logits), jax.random.split(jax.random.key(0), draws))
    found, expected = np.bincount(chosen, minlength=4) / draws, np.array(weights) / sum(weights)
    assert (np.abs(found - expected) <= 4 * np.sqrt(expected * (1 - expected) / draws)).all()


@pytest.mark.parametrize("share", [1e-50, 0.2, 0.55, 0.9])
def test_top_p_draws_from_the_tokens_that_sorting_keeps_even_among_ties(share):
    logits = np.random.default_rng(0).integers(4, size=40).astype(np.float32) / 2
    order = np.argsort(-logits, kind="stable")
    chances = np.exp(logits[order].astype(float)) / np.exp(logits.astype(float)).sum()
    choose = jax.jit(jax.vmap(Sampling(1.0, top_p=share).choose, (None, 0)))
    chosen = choose(jnp.asarray(logits), jax.random.split(jax.random.key(0), 3000))
    assert set(chosen.tolist()) == set(order[np.cumsum(chances) - chances < share])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1.0}, "0 or more"),
        ({"temperature": np.nan}, "0 or more"),
        ({"temperature": 1.0, "top_k": 0}, "above 0"),
        ({"temperature": 1.0, "top_p": 1.5}, "at most 1"),
        ({"top_k": 5}, "do nothing at temperature 0"),
    ],
)
def test_sampling_that_cannot_work_is_refused(options, message):
    with pytest.raises(posemb.UsageError, match=message):
        Sampling(**options)


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({METHOD: "learned_absolute"}, {"max_new_tokens": 8}, "up to 8 tokens, but a prompt has 2"),
        ({METHOD: "learned_absolute"} | SEQ2SEQ, {"sources": [[1] * 99]}, "a source has 99"),
        ({"model.architecture": "encoder"}, {}, "cannot generate"),
        (SEQ2SEQ, {}, "needs `sources`"),
        (SEQ2SEQ, {"sources": [[1], [2]]}, "for each prompt"),
        (PREFIX, {"prefixes": [3]}, "that prompt's length"),
        ({}, {"sources": [[1]]}, "Only an encoder-decoder"),
        ({}, {"prefixes": [1]}, "Only a model trained as a prefix LM"),
        ({}, {"prompts": []}, "no prompt"),
        ({}, {"prompts": [[1], []]}, "prompt 1 is empty"),
        ({}, {"prompts": np.array([1, 2])}, "even for one"),
        ({}, {"prompts": [[256]]}, "from 0 to 255"),
        ({}, {"max_new_tokens": 0}, "above 0"),
        ({}, {"stop": [7], "allowed": 7}, "never be chosen"),
        ({}, {"allowed": 257}, "from 1 to 256"),
        ({}, {"seed": -1}, "seed must be"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(config, arguments, message):
    request = {"prompts": [[1, 2]], "max_new_tokens": 2} | arguments
    with pytest.raises(posemb.UsageError, match=message):
        stream(posemb.build(SMALL | config), **request)
