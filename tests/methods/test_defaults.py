"""What a method does when no option is set."""

import jax
import numpy as np
import pytest

import posemb
from posemb.attention.masks import Mask
from posemb.config.resolve import resolve
from posemb.experiment.request import Request
from tests.helpers import METHOD, OPTION, SMALL, close, make, normal

T5 = {"num_buckets": 32, "max_distance": 128, "gain": 1}


def options_of(config, overrides=None):
    return resolve(config, overrides).settings.model.position_options


@pytest.mark.parametrize(
    ("method", "length", "expected"),
    [
        ("relative", 16, {"num_buckets": 14, "max_distance": 8, "gain": 32**0.5}),
        ("relative", 64, {"num_buckets": 32, "max_distance": 32, "gain": 32**0.5}),
        ("relative", 1024, {"num_buckets": 32, "max_distance": 128, "gain": 32**0.5}),
        ("cope", 64, {"max_positions": 16}),
        ("cope", 1024, {"max_positions": 64}),
        ("shaw", 16, {"max_distance": 8, "value_term": True}),
        ("shaw", 1024, {"max_distance": 16, "value_term": True}),
    ],
)
def test_a_range_follows_the_training_length_and_is_recorded(method, length, expected):
    trained = resolve({METHOD: method, "train.length": length})
    assert trained.settings.model.position_options == expected
    assert options_of(trained.settings.flat, {"train.length": 4096}) == expected


@pytest.mark.slow
def test_fine_tuning_at_another_length_keeps_the_parent_s_buckets(tiny, tmp_path):
    posemb.train(tiny | {METHOD: "relative", "train.steps": 1, "eval.lengths": 8}, tmp_path / "run")
    child = {"train.init_from": str(tmp_path / "run"), "train.length": 64}
    options = Request.of(child, None, None).experiment.settings.model.position_options
    assert options == options_of(SMALL | {METHOD: "relative"})


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({}, T5),
        ({OPTION + "gain": 2}, T5 | {"gain": 2}),
        ({METHOD: "logn"}, {f"inner_options.{name}": value for name, value in T5.items()}),
        ({METHOD: "shaw"}, {"max_distance": 16}),
        ({METHOD: "fope"}, {"gain": 0.3}),
    ],
    ids=str,
)
def test_the_t5_preset_has_t5_s_bias_and_lends_it_to_no_other_method(chosen, expected):
    preset = {"model.preset": "t5-tiny", "train.length": 64}
    for experiment in (resolve(preset | chosen), resolve(preset, chosen)):
        assert expected.items() <= experiment.settings.model.decoder.position_options.items()


@pytest.mark.parametrize("length", [17, 37, 256])
def test_self_extend_shows_no_distance_that_training_did_not(length):
    """With one slow pair and equal tokens, a key's logit is a known function of its distance."""
    method, speed = make("self_extend", heads=1, head_width=4, train_length=16, base=1e4), 0.01
    q, k = (np.tile(np.float32(x), (1, length, 1, 1)) for x in ([0, 20, 0, 0], [0, 0, 0, 1]))
    eye = np.eye(length, dtype=np.float32)[None, :, None]
    weights = np.float64(jax.jit(lambda: posemb.attend(method, q, k, eye))())[0, -1, 0]
    distances = np.arcsin(np.log(weights / weights[-1]) / 10) / speed
    assert 8 < distances.max() < 15.01
    close(distances[-4:], np.array([3, 2, 1, 0]), 1e-3)


def test_self_extend_with_a_fixed_group_size_stops_at_its_reach():
    model = posemb.build({METHOD: "self_extend", OPTION + "group_size": 8})
    assert model.supports(400)  # 48 groups of 8, and a window of 16
    assert not model.supports(401)


def test_streaming_brings_its_sinks_unless_told_to_have_none():
    def mask(changes):
        return resolve({METHOD: "streaming"} | changes).abstract_model().stack.mask

    assert mask({}) == Mask(True, window=60, sinks=4)
    assert mask({"model.window": 20}) == Mask(True, window=20, sinks=4)
    assert mask({"model.sinks": 0}) == Mask(True)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({METHOD: "scale_invariant"}, True),
        ({METHOD: "logn", OPTION + "inner": "scale_invariant"}, True),
        ({METHOD: "interleave", OPTION + "other": "scale_invariant"}, True),
        ({METHOD: "scale_invariant", "model.qk_norm": False}, False),
        ({METHOD: "p_rope"}, False),
    ],
    ids=str,
)
def test_scale_invariant_attention_brings_qk_norm(config, expected):
    assert resolve(config).settings.model.qk_norm is expected


def test_longrope_with_linear_factors_is_linear_interpolation():
    q, k, v = normal(3, 1, 32, 4, 8)
    linear = make("longrope", long_factor="linear", attention_factor=1)
    interpolated = make("rope", seq_len_interpolation_factor=2)
    close(posemb.attend(linear, q, k, v), posemb.attend(interpolated, q, k, v))


@pytest.mark.parametrize(
    ("method", "remedy"), [("longrope", "posemb search"), ("interleave", "model.layers")]
)
def test_a_method_that_would_be_another_one_is_refused(method, remedy):
    with pytest.raises(posemb.UsageError, match=remedy):
        posemb.build(SMALL | {METHOD: method})
