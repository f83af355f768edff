"""What holds for every method found in the package."""

import functools

import jax
import numpy as np
import optax
import pytest

import posemb
from posemb.cli.main import split_overrides
from posemb.config.method_options import declared_options, find_method, wraps
from posemb.config.resolve import resolve
from posemb.models.parameters import named, parameters, rebuilder
from tests.helpers import (
    EACH_METHOD,
    METHODS,
    OPTION,
    SMALL,
    flags,
    method_config,
    perturbed,
    required_options,
    tokens,
)

# For each option: a value other than its default, and any options that it needs beside it.
ROTARY = {"base": (50, {}), "pairing": ("adjacent", {}), "rotary_percentage": (0.5, {})}
SCALED = ROTARY | {"factor": (7, {}), "original_length": (4, {"factor": "auto"})}
RAMPED = SCALED | {
    "attention_factor": (2, {}),
    "beta_fast": (1, {"original_length": 128, "factor": 4}),
    "beta_slow": (0.01, {}),
    "truncate": (False, {"beta_slow": 0.05}),
}
WRAPPER = {"inner": ("alibi", {}), "inner_options.base": (50, {"inner": "rope"})}
OTHER_VALUES = {
    "rerope": ROTARY | {"original_length": (32, {}), "window": (4, {}), "leak": (2, {})},
    "self_extend": ROTARY
    | {
        "original_length": (16, {}),
        "window": (4, {}),
        "group_size": (8, {"original_length": 16, "window": 8}),
    },
    "streaming": ROTARY,
    "randomized": WRAPPER | {"max_position": (50, {})},
    "pose": WRAPPER | {"target_length": (500, {})},
    "logn": WRAPPER | {"original_length": (4, {})},
    "scalable_softmax": WRAPPER | {"initial_scale": (0.2, {})},
    "interleave": WRAPPER | {"other": ("alibi", {}), "every": (1, {})},
    "dape": WRAPPER | {"mlp_width": (4, {})},
    "fire": {"threshold": (12, {}), "mlp_width": (4, {})},
    "cope": {"max_positions": (4, {})},
    "path": {"rank": (4, {}), "convolution_width": (1, {})},
    "selective_rope": {"base": (50, {}), "rank": (4, {}), "convolution_width": (1, {})},
    "fope": {
        "base": (50, {"original_length": 64}),
        "gain": (1, {}),
        "original_length": (64, {}),
    },
    "scale_invariant": WRAPPER | {"tau": (2, {})},
    "asentmax": WRAPPER,
    "fox": {
        "initial_offset": (5, {}),
        "ungated_heads": (1, {}),
        "first_ungated_layer": (1, {"ungated_heads": 1}),
    },
    "stick_breaking": {"attend_current": (True, {})},
    "pope": {"base": (50, {}), "initial_phase": ("uniform", {})},
    "ntk": SCALED,
    "dynamic_ntk": SCALED,
    "p_rope": SCALED | {"proportion": (0.25, {})},
    "yarn": RAMPED,
    "mrrope": RAMPED | {"ramp": ("uniform", {"beta_slow": 0.01})},
    "dual_chunk": ROTARY
    | {
        "original_length": (16, {}),
        "chunk_size": (4, {}),
        "local_window": (3, {}),
        "sharpen": (True, {}),
    },
    "length_temperature": WRAPPER
    | {"growth": ("smooth", {}), "strength": (1, {}), "original_length": (4, {})},
    "llama3": SCALED | {"low_freq_factor": (0.01, {}), "high_freq_factor": (2, {})},
    "longrope": SCALED
    | {
        "short_factor": ((1, 2, 3, 4), {"original_length": 32}),
        "long_factor": ((1, 2, 3, 4), {}),
        "attention_factor": (2, {}),
    },
    "learned_absolute": {
        "max_position_embeddings": (12, {"overflow": "clamp"}),
        "overflow": ("wrap", {"overflow": "clamp"}),
    },
    "axial": {
        "shape": ((4, 2), {"overflow": "clamp"}),
        "combine": ("concat", {"overflow": "clamp"}),
        "widths": ((8, 8), {"overflow": "clamp", "combine": "concat"}),
        "overflow": ("interpolate", {"overflow": "clamp"}),
    },
    "sinusoidal": {"base": (50, {}), "convention": ("halves", {}), "scale_tokens": (False, {})},
    "rope": {
        "base": (50, {}),
        "pairing": ("adjacent", {}),
        "rotary_percentage": (0.5, {}),
        "seq_len_interpolation_factor": (2, {}),
        "dynamic_linear": (True, {}),
        "original_length": (4, {"dynamic_linear": True}),
    },
    "xpos": {"scale_base": (8, {}), "base": (50, {}), "pairing": ("half", {})},
    "alibi": {"asymmetric": (True, {})},
    "hard_alibi": {"masked_heads": (2, {})},
    "nape": {"alibi_heads": (1, {}), "slopes": ("geometric", {"alibi_heads": 3})},
    "shaw": {"max_distance": (3, {}), "value_term": (False, {})},
    "transformer_xl": {"clamp_len": (7, {})},
    "deberta": {
        "position_buckets": (0, {}),
        "max_relative_positions": (20, {"position_buckets": 8}),
        "share_att_key": (False, {}),
    },
    "kerple": {"variant": ("power", {})},
    "sandwich": {"width": (8, {}), "first_frequency": (1, {})},
    "relative": {"num_buckets": (4, {}), "max_distance": (20, {}), "gain": (1, {})},
}
# Where the smallest model would not show an option.
LARGER = {"interleave": {"model.layers": 2}, "nape": {"model.heads": 4}}
LARGER["fox"] = {"model.layers": 2}


def options_of(cls):
    return [*declared_options(cls), *["inner_options.base"] * wraps(cls)]


OPTIONS = [
    pytest.param(name, option, marks=method.marks)
    for name, method in zip(METHODS, EACH_METHOD, strict=True)
    for option in options_of(find_method(name).factory)
]


@pytest.mark.parametrize("name", EACH_METHOD)
def test_method_passes_the_public_check(name):
    posemb.testing.check(name, **required_options(name, layers=2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("learned_absolute", {"overflow": "interpolate"}),
        ("axial", {"combine": "concat", "overflow": "wrap"}),
        ("rope", {"pairing": "adjacent", "rotary_percentage": 0.5, "dynamic_linear": True}),
        ("xpos", {"scale_base": 2}),
        ("alibi", {"asymmetric": True}),
        ("transformer_xl", {"clamp_len": 5}),
        ("deberta", {"position_buckets": 0, "share_att_key": False}),
        ("kerple", {"variant": "power"}),
        ("kerple", {"variant": "nemo"}),
        ("rerope", {"leak": 4, "rotary_percentage": 0.5}),
        ("self_extend", {"group_size": 4}),
        ("pose", {"inner": "kerple"}),
        ("interleave", {"other": "length_temperature"}),
        ("logn", {"inner": "dape", "inner_options.inner": "fire"}),
    ],
)
def test_variant_passes_the_public_check(name, options):
    posemb.testing.check(name, **options)


@functools.cache
def losses(*words):
    """With a key, as in training, since some options act only there."""
    model = perturbed(resolve({}, split_overrides(list(words))[1]).build())
    return jax.jit(
        lambda: model.score(tokens(1, 24), tokens(1, 24, seed=1), jax.random.key(0)).nats
    )()


@pytest.mark.parametrize(("name", "option"), OPTIONS)
def test_every_option_changes_the_losses_from_the_command_line(name, option):
    value, beside = OTHER_VALUES[name][option]
    config = SMALL | LARGER.get(name, {})
    config |= method_config(name, config["model.layers"])
    before, after = (
        losses(*flags(config | {OPTION + key: v for key, v in options.items()}))
        for options in (beside, beside | {option: value})
    )
    assert np.abs(before - after).max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_method_trains(name):
    model, ids = posemb.build(SMALL | method_config(name)), tokens(4, 9)
    rebuild, optimiser = rebuilder(model), optax.adam(0.02)

    @jax.value_and_grad
    def loss(values, key):
        return rebuild(values).score(ids[:, :-1], ids[:, 1:], key).nats.mean()

    def step(carry, key):
        value, gradients = loss(carry[0], key)
        updates, moments = optimiser.update(gradients, carry[1])
        updated = rebuild(optax.apply_updates(carry[0], updates))
        updated.constrain()
        return (parameters(updated), moments), value

    start, keys = parameters(model), jax.random.split(jax.random.key(0), 40)
    (end, _), history = jax.lax.scan(step, (start, optimiser.init(start)), keys)
    assert history[-1] < history[0] / 4
    unmoved = [key for key, x in named(end).items() if np.all(x == named(start)[key])]
    assert unmoved == ["decoder.position.mixture"] * (name == "fope")
