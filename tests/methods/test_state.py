"""State along the sequence, logged values and auxiliary losses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import posemb
from posemb.attention.hooks import take
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask
from posemb.config.method_options import find_method
from posemb.models.generation import generate
from posemb.models.parameters import parameters, rebuilder
from posemb.runs.metrics import Metrics
from posemb.sequence import sum_of_turns
from tests.helpers import METHOD, OPTION, ROOT, SMALL, backend_of, close, make, normal, small_model

SUMMED = f"{ROOT}/examples/summed_rope.py:SummedRoPE"


@jax.jit
def in_two_parts(x, segments):
    at = lay_out(make("nope"), posemb.Mask(True), x.shape, segments).at
    found = []
    for operation in (posemb.shift, posemb.cumsum):
        first, state = operation(*take((x, at), 0, 4), None)
        found.append(jnp.concatenate([first, operation(*take((x, at), 4, 5), state)[0]], 1))
    return found


@settings(max_examples=20)
@given(st.lists(st.booleans(), min_size=9, max_size=9), st.integers(0, 3))
def test_shift_and_cumsum_are_a_loop_within_each_document(starts, padding):
    segments = np.where(np.arange(9) < padding, 0, 1 + np.cumsum(starts))[None]
    x, expected = normal(1, 9, 2), np.zeros((2, 1, 9, 2))
    for n in range(9):
        goes_on = n > 0 and segments[0, n] == segments[0, n - 1] != 0
        expected[0, 0, n] = x[0, n - 1] * goes_on
        expected[1, 0, n] = expected[1, 0, n - 1] * goes_on + x[0, n]
    close(in_two_parts(x, segments), list(expected))


def test_the_example_starts_as_rope():
    q, k, v = normal(3, 2, 20, 4, 8)
    x = jnp.asarray(normal(2, 20, 32))
    close(*(posemb.attend(make(name), q, k, v, x) for name in (SUMMED, "rope")))


@pytest.mark.slow
def test_the_example_passes_the_checks_also_inside_a_wrapper():
    class Sharp(posemb.methods.LogN):
        def __init__(self, dims, rngs):
            super().__init__(dims, rngs, inner=find_method(SUMMED).factory)

    assert {"mix_tokens", "aux_outputs"} <= make(Sharp).hooks(0)
    for method in (SUMMED, Sharp):
        posemb.testing.check(method)


def test_the_example_generates_as_a_full_pass_does():
    model, prompts = small_model(SUMMED, **{"model.layers": 2}), [[5, 6, 7, 8], [9, 10]]
    for prompt, written in zip(prompts, generate(model, prompts, 12), strict=True):
        logits = jax.jit(model.__call__)(np.array([[*prompt, *written[:-1]]]))
        assert logits[0, len(prompt) - 1 :].argmax(-1).tolist() == list(written)


@pytest.mark.slow
def test_the_example_stays_on_tiles_in_about_rope_s_memory():
    def scratch(name):
        sizes = {"model.width": 128, "model.heads": 4, "model.layers": 2}
        model, ids = posemb.build(SMALL | sizes | {METHOD: name}), np.zeros((1, 8192), np.int32)
        score = jax.jit(lambda values: rebuilder(model)(values).score(ids, ids).nats)
        return score.lower(parameters(model)).compile().memory_analysis().temp_size_in_bytes

    assert backend_of(make(SUMMED)) == "tiles"
    assert scratch(SUMMED) <= 1.5 * scratch("rope")


def test_auxiliary_outputs_are_means_over_real_tokens_and_layers():
    class Counting(posemb.Position):
        def aux_outputs(self, q, k, x, at):
            value = jnp.broadcast_to(at.index + 10.0 * at.layer, q.shape[:2])
            return {"index": jnp.where(at.segment == 0, jnp.nan, value), "loss": 2 * value}

    model = posemb.build(SMALL | {"model.layers": 2, "model.remat": True})
    model.decoder.position = make(Counting, 2, layers=2)
    ids, segments = np.ones((2, 5), np.int32), np.array([[1] * 5, [0, 0, 1, 1, 1]])
    scored = jax.jit(lambda: model.score(ids, ids[:, -1:], segments=segments))()
    close((scored.aux["index"], scored.penalty), (np.array([7, 6]), np.array([14, 12])))


@pytest.mark.slow
def test_an_auxiliary_loss_is_logged_and_trained_on_and_no_part_of_the_loss(tiny, tmp_path):
    def logged(name, changes):
        posemb.train(tiny | {METHOD: SUMMED, "train.log_every": 1} | changes, tmp_path / name)
        return Metrics(tmp_path / name).read()

    free = logged("free", {OPTION + "penalty": 1e-6})
    held = logged("held", {OPTION + "penalty": 100.0, "train.micro_batches": 2})
    assert free[0]["aux/gate"] == held[0]["aux/gate"] == 1
    # The first step has no penalty to follow, so the second scores the same weights.
    assert held[1]["aux/loss"] > 1e-3
    assert held[1]["loss"] == pytest.approx(free[1]["loss"], abs=1e-5)
    assert held[-1]["aux/loss"] / 100 < free[-1]["aux/loss"] / 1e-6 / 2  # the gates' mean squares


class Forgets(posemb.Position):
    def mix_tokens(self, q, k, v, x, at, state):
        return q, k + posemb.shift(k, at, None)[0], v, None


class Grows(posemb.Position):
    def mix_tokens(self, q, k, v, x, at, state):
        return q, k, v, k


class ThreeOnly(posemb.Position):
    def mix_tokens(self, q, k, v, x, at, state):
        return q, k, v


class PerHead(posemb.Position):
    def aux_outputs(self, q, k, x, at):
        return {"norm": (q * q).sum(-1)}


class NotFinite(posemb.Position):
    def aux_outputs(self, q, k, x, at):
        return {"loss": jnp.log(x[..., 0])}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (Forgets, "cached decoding differs"),
        (Grows, r"Grows.mix_tokens \(.*test_state.py, line \d+\) must return a state of one shape"),
        (ThreeOnly, "then its state"),
        (PerHead, r"\[batch, tokens\] arrays"),
        (NotFinite, "`aux_outputs` are not finite"),
    ],
)
def test_the_checks_find_a_mistake_in_these_hooks(cls, message):
    with pytest.raises((AssertionError, posemb.UsageError), match=message):
        posemb.testing.check(cls)


@pytest.mark.parametrize("hook", posemb.position.HOOKS)
def test_no_attribute_may_hide_a_hook(hook):
    with pytest.raises(posemb.UsageError, match=hook):
        setattr(make("nope"), hook, nnx.Param(jnp.ones(())))


@pytest.mark.slow
def test_a_running_angle_stays_exact_after_100_000_tokens():
    x = 0.3 + 0.1 * normal(1, 100_000)
    at = lay_out(make("nope"), Mask(True), x.shape).at
    error = jax.jit(sum_of_turns)(x, at, None)[0] - np.cumsum(np.float64(x), 1) % 1
    assert np.abs(error - np.round(error)).max() < 1e-4  # a plain sum is off by 30 times that


def test_sums_carry_across_blocks_but_not_across_documents(monkeypatch):
    monkeypatch.setattr(posemb.sequence, "SUMMED_AT_ONCE", 4)
    x, segments = normal(1, 11, 2), np.repeat([1, 2], [5, 6])[None]
    at = lay_out(make("nope"), Mask(True), x.shape, segments).at
    expected = np.concatenate([x[:, :5].cumsum(1), x[:, 5:].cumsum(1)], 1)
    close(jax.jit(lambda: posemb.cumsum(x, at, None))(), (expected, expected[:, -1:]))
